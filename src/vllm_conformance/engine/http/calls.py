"""One HTTP request to a route that generates, and what came back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.traffic import Request
from vllm_conformance.core.unsupported import Reason, ruled_out

Json = dict[str, Any]
Messages = list[dict[str, Any]]
# Not every release or gateway has the other routes.
REQUIRED_ROUTES = ("completions", "chat")
OF_AN_ABSENT_ROUTE = (403, 404, 405)


def turned_down(status: int) -> str:
    """The headline for a valid request that got this status."""
    return f"The server {'failed on' if status >= 500 else 'refused'} a valid request."


@dataclass(frozen=True)
class Call:
    request: Request
    route: str = "completions"
    stream: bool = False
    # What the routes that take a conversation get in place of the request's prompt.
    messages: Messages | None = None
    # Further prompts that go in the same call, with the same settings.
    more_prompts: tuple[tuple[int, ...], ...] = ()
    # Fields that are sent as they are, over those made from the request. None leaves one out.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Sent in place of the whole body.
    raw: bytes | None = None

    @property
    def most_events(self) -> int:
        """A stream that goes on past this many will never end. Some routes have several events for each token."""
        return 8 * (self.request.max_tokens + 8) * self.request.n * (1 + len(self.more_prompts))

    def with_options(self, **options: Any) -> Call:
        return replace(self, options={**self.options, **options})

    def __str__(self) -> str:
        options = "".join(f", {name}={value!r:.80}" for name, value in self.options.items())
        return f"{'a stream from' if self.stream else 'the answer of'} the {self.route} route ({self.request}{options})"


@dataclass
class Reply:
    call: Call
    # The HTTP status, or that of the error which a stream ended on.
    status: int = 0
    # The answer, or the error. A stream's events are joined into the shape of a whole answer.
    body: Json = field(default_factory=dict)
    events: list[Json] = field(default_factory=list)
    seconds: float = 0.0
    # The client hung up, as the request's `abort_after` asks.
    cut: bool = False
    # The places, among all that the client sent and received, of the sending and of each part of the answer.
    moments: list[int] = field(default_factory=list)

    @property
    def is_refused_for_speculation(self) -> bool:
        request = self.call.request
        return bool(request.logit_bias or request.min_p) and self.status == 400 and "speculative" in str(self.body)

    @property
    def answer(self) -> Json:
        """The body of an answer to a valid request."""
        if self.status == 200:
            return self.body
        said = f"{self.status}: {json.dumps(self.body.get('error', self.body)):.600}"
        if self.is_refused_for_speculation:
            raise ruled_out(Reason.REFUSED, "logit_bias and min_p under speculation", f"It answered {said}")
        if self.status in OF_AN_ABSENT_ROUTE and self.call.route not in REQUIRED_ROUTES:
            raise ruled_out(Reason.REFUSED, f"the {self.call.route} route", f"It answered {said}")
        raise Nonconformance(turned_down(self.status), f"For {self.call}, it gave {said}", culprits=(self.complaint,))

    @property
    def complaint(self) -> str:
        """The server's words for an error."""
        error = self.body.get("error", self.body)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            error = json.loads(error)["error"]["message"]
        return f"{error!s:.200}"


@dataclass
class Exchange:
    call: Call
    body: bytes
    # None if the server gave none.
    reply: Reply | None = None
