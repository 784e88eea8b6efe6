"""Where in the engine's code a crash or a hang took place."""

from __future__ import annotations

import re
from itertools import pairwise

Stack = list[tuple[str, str, str]]

FRAME = re.compile(r'File "(.+?)", line (\d+),? in (\S+)')
# In the stack that a worker writes of its native code. A frame with no source has line 0, and whether a header's
# inlined function has a frame depends on the build.
NATIVE_FRAME = re.compile(r'File "([^"]+)(?<!\.h)(?<!\.hpp)", line ([1-9]\d*), in (?:[\w ()]+::)*(\w+)')
PLUMBING = re.compile(
    r"/(vllm_conformance|torch|numpy|safetensors|prometheus_client|multiprocessing|concurrent|asyncio)/|contextlib|^<"
    r"|/vllm/(v1/executor|v1/engine|entrypoints|compilation|tracing|utils|distributed/device_communicators)/"
    r"|/vllm/(v1/serial_utils|v1/worker/worker_base|_custom_ops|_cpu_ops|model_executor/custom_op)\.py"
)
# A tensor's class only passes an operator's call on.
PASSES_ON = ("__torch_function__", "__torch_dispatch__")
INTRODUCTION = "The innermost frame outside vLLM's plumbing is"
_DUMP = re.compile(r"Fatal Python error.*|Current thread 0x.*")
_PLACES = [re.compile(rf"^{lead} (.+):\d+ in (\S+)\.$", re.MULTILINE) for lead in (INTRODUCTION, "Raised at")]


def innermost_frame(log: str) -> str:
    """A worker's own stack comes first in the log, and those that pass the failure on follow it."""
    if native := NATIVE_FRAME.search(log.partition("Segfault encountered")[2]):
        frames = [native.groups()]
    elif dump := dumped_stack(log):
        frames = FRAME.findall("\n".join(dump))
    else:
        # What was logged as a warning was survived.
        lines = [line for line in log.splitlines() if "WARNING" not in line[:80]]
        # A server's front end also logs a stack for each request that it refuses.
        of_engine = [line for line in lines if "(APIServer" not in line[:20]]
        chains = sorted(_chains("\n".join(of_engine)) or _chains("\n".join(lines)), key=_was_handled)
        frames = [frame for chain in chains for stack in chain for frame in stack[::-1]]
    own = (frame for frame in frames if not PLUMBING.search(frame[0]) and frame[2] not in PASSES_ON)
    file, line, function = next(own, ("", "", ""))
    return f"{re.split(r'/(?:site|dist)-packages/', file)[-1]}:{line} in {function}" if file else ""


def dumped_stack(log: str) -> list[str]:
    """What Python wrote on a fatal signal or in a hang: a heading, and then the calls from the innermost outward."""
    if not (start := _DUMP.search(log)):
        return []
    dump = log[start.start() :]
    return [start[0], *dump[max(0, dump.find("Current thread")) :].splitlines()[1:]]


def _chains(log: str) -> list[list[Stack]]:
    """The log's stacks, each together with those that were raised from it."""
    chains: list[list[Stack]] = []
    for before, text in pairwise(log.split("Traceback (most recent call last)")):
        if not (chains and "the above exception" in before.lower()):
            chains.append([])
        chains[-1].append(FRAME.findall(text))
    return chains


def _was_handled(chain: list[Stack]) -> bool:
    """A stack begins where its error was caught. One that ended the engine got as far as the plumbing."""
    return bool(chain[-1]) and not PLUMBING.search(chain[-1][0][0])


def place_in(message: str) -> str:
    """The file's name and the function, which stay the same from one machine and release to the next."""
    found = next(filter(None, (pattern.search(message) for pattern in _PLACES)), None)
    return f"{found[1].rpartition('/')[2]} in {found[2]}" if found else ""
