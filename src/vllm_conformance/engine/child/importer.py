"""The launcher that imports vLLM once, so that the engines forked from it need not."""

from __future__ import annotations

from vllm_conformance.engine.child.stack import inspect_stack
from vllm_conformance.engine.protocol import ImporterQuestion, InspectStack, ProbeToolchain
from vllm_conformance.internals.toolchain import probe_toolchain
from vllm_conformance.process.launcher import LauncherService, importing
from vllm_conformance.process.protocol import LauncherQuestion


class Importer(LauncherService):
    questions = LauncherQuestion | ImporterQuestion

    def answer(self, question: LauncherQuestion | ImporterQuestion) -> object:
        match question:
            case InspectStack():
                with importing():
                    return inspect_stack()
            case ProbeToolchain(cache):
                probe_toolchain(cache)
                return None
        return super().answer(question)
