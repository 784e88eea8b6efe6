"""Says what long work is waiting for, adds up where the time goes, and ends the waiting with the time budget."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from vllm_conformance.core.errors import OutOfTime

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 30.0
# When the run ends, an engine counts as hung if it has been silent this long, and this many times as long as ever.
LEAST_HANG_SECONDS, TIMES_THE_LONGEST = 20.0, 3
# A silence of this length is waited out past the time budget, for so long at most, to see whether it is a hang.
SUSPECT_SECONDS, OVERTIME_SECONDS = 1.0, 30.0


class Waiting(Protocol):
    def __call__(self, silence: float = 0.0) -> bool:
        """Takes the seconds since the engine's last sign of life. True if the run is over and the engine has hung."""


def patiently(silence: float = 0.0) -> bool:
    return False


class Progress:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.seconds: dict[str, float] = defaultdict(float)
        # Called whenever anything is waited for.
        self.meanwhile: Callable[[], None] = lambda: None
        # Past it, waiting for anything but the import raises OutOfTime.
        self.deadline = math.inf
        # By account, the longest silence that came to an end.
        self._longest: dict[str, float] = defaultdict(float)
        # The length of the silence in the last step, if it was far longer than its like.
        self.hung_for = 0.0
        self.begin("")

    def begin(self, case: str) -> None:
        self._case, self.hung_for = case, 0.0
        self._case_began = self._last_word = time.monotonic()

    @contextmanager
    def during(self, account: str, activity: str) -> Iterator[Waiting]:
        """Gives a function to call while waiting."""
        began = time.monotonic()
        due, last_silence = FIRST_NOTICE_SECONDS, 0.0

        def waiting(silence: float = 0.0) -> bool:
            nonlocal due, last_silence
            self.meanwhile()
            if silence < last_silence:
                self._longest[account] = max(self._longest[account], last_silence)
            last_silence, now = silence, time.monotonic()
            is_hung = account in ("boot", "serving") and silence > self._patience(account)
            self.hung_for = silence if is_hung and account == "serving" else 0.0
            if now > self.deadline and account != "import":
                if is_hung:
                    return True
                if account != "serving" or silence < SUSPECT_SECONDS or now > self.deadline + OVERTIME_SECONDS:
                    raise OutOfTime
            if (elapsed := now - began) > due:
                due, self._last_word = elapsed + NOTICE_SECONDS, now
                self._say(f"{self._case}: {activity} ({elapsed:.0f} s)".removeprefix(": "))
            elif self._case and now - self._last_word > 2 * NOTICE_SECONDS:  # A long case of short waits.
                self._last_word = now
                self._say(f"{self._case}: running ({now - self._case_began:.0f} s)")
            return False

        try:
            yield waiting
            self._longest[account], self.hung_for = max(self._longest[account], last_silence), 0.0
        finally:
            self.seconds[account] += time.monotonic() - began

    def _patience(self, account: str) -> float:
        """A step that compiles may take as long as a boot."""
        return max(LEAST_HANG_SECONDS, TIMES_THE_LONGEST * self._longest[account], self._longest["boot"])
