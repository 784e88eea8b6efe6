"""What a check gets as `engine`. It boots when first asked something, and again after a crash."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.engine.protocol import BootAgain
from vllm_conformance.handles.handle import Handle
from vllm_conformance.handles.inside import Inside
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.specs.spec import SIBLING


class Engine:
    def __init__(self, handle: Handle) -> None:
        # For the suite's own code.
        self.handle = handle
        self.backend, self.mode, self.model, self.dtype = handle.backend, handle.mode, handle.model, handle.dtype
        # Serve requests, for tokens or for vectors.
        self.generate, self.pool = handle.generate, handle.pool
        # Share work between the cases of this engine.
        self.once = handle.once
        # Fail, or rule the case out, unless chunked prefill or prefix caching is on.
        self.require_enabled = handle.require_enabled
        # Its compilers, layers and operators; and this engine booted anew or otherwise.
        self.inside, self.boot = Inside(handle), Boots(handle)
        # Its HTTP side, if its set-up is `served`.
        self.server = handle.server

    @property
    def facts(self) -> EngineFacts:
        """What the booted engine says of itself."""
        return self.handle.facts

    @property
    def checkpoint(self) -> Checkpoint:
        return self.handle.checkpoint

    @property
    def reference(self) -> Reference:
        return self.handle.reference

    @property
    def length(self) -> int:
        """The longest sequence to send."""
        return self.handle.length

    @property
    def traits(self) -> frozenset[str]:
        """The model's, with those that only the booted engine shows."""
        return self.handle.served_traits


@dataclass(frozen=True)
class Boots:
    """Asking another engine for something new stops this one."""

    _handle: Handle

    def stop(self) -> None:
        """For a check that has changed the engine for good. The next question boots it again."""
        self._handle.engines.stop()

    def untouched(self) -> None:
        """Make sure that the engine has served nothing since its warmup."""
        if self._handle.engines.is_used(self._handle.spec):
            self.stop()

    def plain(self) -> Engine:
        """The same cell without any feature."""
        return Engine(self._handle.plain)

    def baseline(self) -> Engine:
        """The same model in the backend's eager mode."""
        handle, backend = self._handle, self._handle.backend
        handle.require_inside()
        assert backend.baseline
        return Engine(Handle(handle.engines, replace(handle.spec, mode=backend.mode(backend.baseline))))

    def again(self, variables: Mapping[str, str] = {}, /, **engine_args: Any) -> Engine:
        self._handle.require_inside()
        self._handle.engines.retire()
        return Engine(
            Handle(
                self._handle.engines, replace(self._handle.spec, variables=variables), engine_args, self._handle.runs
            )
        )

    def in_its_process(self) -> None:
        """Shut the engine down, and boot another like it in the same process."""
        self._handle.census()
        self._handle.ask(BootAgain())

    @contextmanager
    def beside(self, **engine_args: Any) -> Iterator[Engine]:
        """A second engine, while this one stays up."""
        handle = self._handle
        setup = replace(handle.spec.setup, name=f"{handle.spec.setup.name}{SIBLING}second")
        with handle.engines.keeping_engine():
            yield Engine(Handle(handle.engines, replace(handle.spec, setup=setup), engine_args, handle.runs))
