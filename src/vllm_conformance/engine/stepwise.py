"""The driver that holds vLLM's offline engine in a child process and steps it by hand."""

from __future__ import annotations

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.traffic import Run
from vllm_conformance.engine.driver import Driver, Launch
from vllm_conformance.engine.protocol import Boot, Generate
from vllm_conformance.process.wire import Question, Value

SERVICE = "vllm_conformance.engine.child.service:EngineService"


class StepwiseDriver(Driver):
    """Its schedules are exact, and it can `ask` the probes inside each rank."""

    name = "stepwise"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._child = launch.launcher.fork(SERVICE, launch.environment, launch.log)

    def boot(self, boot: Boot) -> EngineFacts:
        with self.launch.progress.during("boot", f"booting {self.launch.name}") as waiting:
            facts = self._child.ask(boot, self.launch.boot_timeout, waiting)
        self._child.exit_status()  # The launcher then notes its shared memory, which a crash would hide.
        return facts

    def generate(self, workload: Generate) -> Run:
        return self.ask(workload)

    def ask(self, question: Question[Value]) -> Value:
        with self.launch.progress.during("serving", f"waiting for {self.launch.name}") as waiting:
            return self._child.ask(question, self.launch.step_timeout, waiting, self.launch.boot_timeout)

    def end(self, gently: bool) -> None:
        self._child.end(gently)
