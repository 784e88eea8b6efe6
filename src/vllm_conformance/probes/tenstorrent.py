"""Tenstorrent: tt-metal's program cache and its traces."""

from __future__ import annotations

from itertools import count
from typing import Any

from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.intercept import Intercepted

TILE = 32


class Programs(Probe):
    """Signals "tt-trace" for each trace replayed, "tt-untraced" for a forward pass in a step with none."""

    name = "tt-metal"

    def __init__(self, worker: Any) -> None:
        import ttnn

        super().__init__(worker)
        model = worker.model_runner.model
        self._forwards = [Intercepted(model, "prefill_forward"), Intercepted(model, "decode_forward")]
        self._captures = Intercepted(ttnn, "begin_trace_capture")
        self._replays = Intercepted(ttnn, "execute_trace")
        self._canary_tiles = count(1)
        self._reported = self._entries()

    def _entries(self) -> int:
        mesh = self.worker.mesh_device
        return sum(device.num_program_cache_entries() for device in (mesh, *mesh.get_submeshes()))

    def compilations(self) -> list[Compilation]:
        before, self._reported = self._reported, self._entries()
        if self._reported < before:
            raise RuntimeError("the program cache was cleared while serving, so compilations went uncounted")
        programs = [Compilation("ttnn program", "missed the program cache")] * (self._reported - before)
        return programs + [Compilation("ttnn trace", "a trace was captured")] * self._captures.drain()

    def provoke(self) -> None:
        import torch
        import ttnn

        mesh = self.worker.mesh_device
        operand = ttnn.from_torch(
            torch.ones(1, 1, TILE, TILE * next(self._canary_tiles)),
            dtype=ttnn.bfloat16,
            layout=ttnn.TILE_LAYOUT,
            device=mesh,
            mesh_mapper=ttnn.ReplicateTensorToMesh(mesh),
        )
        # An operation that no language model uses: a replay may overwrite a program built after its capture.
        result = ttnn.atan(operand)
        ttnn.synchronize_device(mesh)
        ttnn.deallocate(result)
        ttnn.deallocate(operand)

    def signals(self, calls: Calls) -> dict[str, int]:
        replays = self._replays.drain()
        forwards = sum(forward.drain() for forward in self._forwards)
        return {"tt-trace": replays, "tt-untraced": 0 if replays else forwards}
