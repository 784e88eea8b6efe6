"""Says what a long wait is for, on a line of its own among pytest's output."""

from __future__ import annotations

from typing import Any

import pytest

# xdist forwards no message of a plugin's own, so a worker's notice travels as the end of a test of this name.
NOTICE = "vllm-conformance notice"
LOG = "vllm-conformance log"


class Notices:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def say(self, text: str) -> None:
        self._config.hook.pytest_runtest_logfinish(nodeid=NOTICE, location=("", None, text))

    def log(self, name: str, text: str) -> None:
        """The recorder hears this, and appends the text to that log."""
        self._config.hook.pytest_runtest_logfinish(nodeid=LOG, location=(name, None, text))

    def pytest_runtest_logfinish(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        # Only the process that writes the dots knows where its line stands.
        if nodeid != NOTICE or hasattr(self._config, "workerinput"):
            return
        capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
        terminal = self._config.get_terminal_writer()
        with capture.global_and_fixture_disabled():
            if terminal.width_of_current_line:
                terminal.line()
            terminal.line(f"[{location[2]}]")
            terminal.flush()
