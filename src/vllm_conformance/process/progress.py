"""Says what long work is waiting for, and adds up where the time goes."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_conformance.core.errors import OutOfTime

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 30.0


class Progress:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.seconds: dict[str, float] = defaultdict(float)
        # Called whenever anything is waited for.
        self.meanwhile: Callable[[], None] = lambda: None
        # Past it, waiting for anything but the import raises OutOfTime.
        self.deadline = math.inf
        self.begin("")

    def begin(self, case: str) -> None:
        self._case = case
        self._case_began = self._last_word = time.monotonic()

    @contextmanager
    def during(self, account: str, activity: str) -> Iterator[Callable[[], None]]:
        """Gives a function to call while waiting."""
        began = time.monotonic()
        due = FIRST_NOTICE_SECONDS

        def waiting() -> None:
            nonlocal due
            self.meanwhile()
            now = time.monotonic()
            if now > self.deadline and account != "import":
                raise OutOfTime
            if (elapsed := now - began) > due:
                due, self._last_word = elapsed + NOTICE_SECONDS, now
                self._say(f"{self._case}: {activity} ({elapsed:.0f} s)".removeprefix(": "))
            elif self._case and now - self._last_word > 2 * NOTICE_SECONDS:  # A long case of short waits.
                self._last_word = now
                self._say(f"{self._case}: running ({now - self._case_began:.0f} s)")

        try:
            yield waiting
        finally:
            self.seconds[account] += time.monotonic() - began
