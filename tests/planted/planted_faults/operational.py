"""Engines that do not boot, die or hang, for tests of the harness."""

import math
import os
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

from planted_faults.catalogue import harness_plant
from planted_faults.patching import RUNNER, after, after_loading, around, before


def on_frequency_penalty(act):
    @around("vllm.v1.sample.sampler:Sampler.apply_penalties")
    def _(original, logits, metadata, outputs):
        if not metadata.no_penalties and metadata.frequency_penalties.any() and any(outputs):
            act()
        return original(logits, metadata, outputs)


@harness_plant("boot-raises")
def boot_raises():
    """Loading the model raises."""

    @around("vllm.v1.worker.cpu_model_runner:CPUModelRunner.load_model")
    def _(original, *args, **kwargs):
        raise RuntimeError("planted: the model does not load")


@harness_plant("decode-segfaults")
def decode_segfaults():
    """A decode step with a frequency penalty ends in a segmentation fault."""
    on_frequency_penalty(lambda: signal.raise_signal(signal.SIGSEGV))


@harness_plant("prompt-logprobs-exhaust-memory")
def prompt_logprobs_exhaust_memory():
    """A step with prompt logprobs ends as one does that takes all the host's memory."""

    @after("vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict")
    def _(result, *args):
        if result:
            signal.raise_signal(signal.SIGKILL)


def hang(*args):
    """Start a child, write both ids to PLANTED_PID_FILE, and never return."""
    child = subprocess.Popen(["sleep", "600"])
    if path := os.environ.get("PLANTED_PID_FILE"):
        Path(path).write_text(f"{os.getpid()}\n{child.pid}\n")
    threading.Event().wait()


@harness_plant("decode-hangs")
def decode_hangs():
    """A decode with a frequency penalty hangs."""
    on_frequency_penalty(hang)


@harness_plant("boot-hangs")
def boot_hangs():
    """The boot hangs once the model is loaded."""
    after_loading(hang)


@harness_plant("native-call-raises")
def native_call_raises():
    """A decode with a frequency penalty calls a native function that a probe intercepts, and that raises."""
    from vllm_conformance.probes.intercept import Intercepted

    runtime = SimpleNamespace(replay=math.sqrt)
    Intercepted(runtime, "replay")
    on_frequency_penalty(lambda: runtime.replay(-1))


@harness_plant("model-out-of-reach")
def model_out_of_reach():
    """Neither the worker nor its runner hands the model out."""

    @after("vllm.v1.engine.llm_engine:LLMEngine.__init__")
    def _(_, engine, *args):
        def refuse():
            raise RuntimeError("planted: the model is elsewhere")

        engine.model_executor.driver_worker.worker.get_model = refuse


@harness_plant("one-prefill-between-decodes")
def one_prefill_between_decodes():
    """The scheduler admits one request in every other step, as some plugins' do."""

    @around("vllm.v1.core.sched.scheduler:Scheduler.schedule")
    def _(original, scheduler, *args, **kwargs):
        scheduler.admits = not getattr(scheduler, "admits", False)
        scheduler.max_num_active_reqs = min(scheduler.max_num_running_reqs, len(scheduler.running) + scheduler.admits)
        return original(scheduler, *args, **kwargs)


@harness_plant("boot-has-an-accident")
def boot_has_an_accident():
    """Loading the model raises the kind of exception that a refusal has."""

    @after_loading
    def _(model):
        raise ValueError("planted: expected 4 heads and got 2")


@harness_plant("odd-requests-refused")
def odd_requests_refused():
    """The engine refuses every schema but the plainest, and an adapter whose names have another prefix."""

    @before("vllm.v1.engine.llm_engine:LLMEngine.add_request")
    def _(engine, name, prompt, settings):
        if "tags" not in str(settings.structured_outputs or "tags"):
            raise ValueError("planted: no such schemas here")

    @before("vllm.lora.worker_manager:WorkerLoRAManager._load_adapter")
    def _(manager, request):
        if request.lora_name == "wrapped":
            raise ValueError("planted: no such adapters here")


def has_named_grammar(runner):
    return runner.vllm_config.structured_outputs_config.backend != "auto"


@harness_plant("grammars-do-not-boot")
def grammars_do_not_boot():
    """An engine with a named grammar engine does not boot."""

    @before(f"{RUNNER}.load_model")
    def _(runner, *args):
        if has_named_grammar(runner):
            raise KeyError("planted")


@harness_plant("lora-beside-a-grammar-crashes")
def lora_beside_a_grammar_crashes():
    """A step raises if the engine has both LoRA and a named grammar engine."""

    @before(f"{RUNNER}.execute_model")
    def _(runner, *args):
        if has_named_grammar(runner) and runner.lora_config:
            raise KeyError("planted")
