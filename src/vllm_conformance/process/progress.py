"""Says what long work is waiting for, and adds up where the time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 30.0


class Progress:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def during(self, account: str, activity: str) -> Iterator[Callable[[], None]]:
        """Gives a function to call while waiting."""
        began = time.monotonic()
        due = FIRST_NOTICE_SECONDS

        def waiting() -> None:
            nonlocal due
            if (elapsed := time.monotonic() - began) > due:
                due = elapsed + NOTICE_SECONDS
                self._say(f"{activity} ({elapsed:.0f} s)")

        try:
            yield waiting
        finally:
            self.seconds[account] += time.monotonic() - began
