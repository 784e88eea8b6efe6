"""Middleware for vLLM's server that plants the fault which a file names, and takes the last one out."""

import os
from pathlib import Path

from planted_faults import FAULTS, patching


class Replanting:
    def __init__(self, app):
        self._app, self._file, self._planted = app, Path(os.environ["PLANTED_FAULT_FILE"]), ""

    async def __call__(self, scope, receive, send):
        if (wanted := self._file.read_text()) != self._planted:
            patching.undo()
            self._planted = wanted
            if wanted:
                FAULTS[wanted].plant()
        await self._app(scope, receive, send)
