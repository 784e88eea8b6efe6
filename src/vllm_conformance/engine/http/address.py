"""Where a server is, and the key that opens it."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from vllm_conformance.core.errors import UsageError

# The second is the one that vLLM's own clients read.
KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")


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
            f"an endpoint's URL goes into the report, so it takes no password or query; set {KEY_VARIABLES[0]}"
        )
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def api_key() -> str:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{name} holds a character that cannot be sent in a header")
            return key
    return ""
