"""Where a server is, and the key that opens it."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from vllm_conformance.core.errors import UsageError

# Not OPENAI_API_KEY, which is usually a key for another party.
KEY_VARIABLE = "VLLM_API_KEY"


def server_url(text: str) -> str:
    """The server's root, whether it was typed as that or as an OpenAI client's base URL."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    # The text is not repeated, as it may hold a key.
    if not valid:
        raise UsageError("an endpoint is a URL such as http://127.0.0.1:8000")
    if "@" in url.netloc or url.query:
        raise UsageError(
            f"an endpoint's URL goes into the report, so it takes no password or query; set {KEY_VARIABLE}"
        )
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds a character that cannot be sent in a header")
    return key
