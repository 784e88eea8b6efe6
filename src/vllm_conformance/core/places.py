"""What an engine raised, and where in its code a crash or a hang took place."""

from __future__ import annotations

import re
import traceback
from itertools import pairwise

import msgspec

FRAME = re.compile(r'File "(.+?)", line (\d+),? in (\S+)')
_NATIVE_FUNCTION = r"(?:(?:[\w ]|\(anonymous namespace\))+::)*([^\W\d]\w*)"
# In the stack that a worker writes of its native code. A frame with no source has line 0, and whether a header's
# inlined function has a frame depends on the build.
NATIVE_FRAME = re.compile(rf'File "([^"]+)(?<!\.h)(?<!\.hpp)", line ([1-9]\d*), in {_NATIVE_FUNCTION}')
# A build without debug information names only its functions, and the next frame with a source is the interpreter's.
BARE_FRAME = re.compile(rf'File "<unknown>", line 0, in {_NATIVE_FUNCTION}')
INTERPRETER_FRAME = re.compile(r'File "[^"]*\b(?:Objects|Python|Modules)/\w+\.c"')
NATIVE_CODE = "native code"
PLUMBING = re.compile(
    r"/(vllm_conformance|torch|numpy|safetensors|prometheus_client|multiprocessing|concurrent|asyncio)/|contextlib|^<"
    r"|/vllm/(v1/executor|v1/engine|entrypoints|compilation|tracing|utils|distributed/device_communicators)/"
    r"|/vllm/(v1/serial_utils|v1/worker/worker_base|_custom_ops|_cpu_ops|model_executor/custom_op)\.py"
)
# A tensor's class only passes an operator's call on.
PASSES_ON = ("__torch_function__", "__torch_dispatch__")
INTRODUCTION = "The innermost frame outside vLLM's plumbing is"
_DUMP = re.compile(r"Fatal Python error.*|Current thread 0x.*")
# What vLLM puts before each line of a process or of a logged stack.
_PREFIX = re.compile(r"^(?:\x1b\[[\d;]*m|\(\w+ pid=\d+\) ?|ERROR [\d :-]+ \[\S+\] ?)+", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception))\b:? ?(.*(?:\n(?:\w+\n)?  .*)*)", re.MULTILINE)
# How the engine passes on the error of one of its workers.
_OF_A_WORKER = re.compile(r"Worker failed with error '(.+?)(?:', please check|$)", re.MULTILINE)
_RAISE = re.compile(r"\s*raise\b")


class CodeLine(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]} in {self.function}"

    def __str__(self) -> str:
        file = re.split(r"/(?:site|dist)-packages/", self.file)[-1]
        return f"{file}:{self.line} in {self.function}" if self.line else f"{file} in {self.function}"


class Thrown(msgspec.Struct, frozen=True):
    """An exception, as it crosses from one process to another."""

    kind: str
    words: str
    origin: CodeLine
    # A statement of the code raised it, and not an operation that went wrong.
    on_purpose: bool

    @classmethod
    def of(cls, error: BaseException) -> Thrown:
        at = traceback.extract_tb(error.__traceback__)[-1]
        file, words = (text.encode(errors="backslashreplace").decode() for text in (at.filename, str(error)))
        return cls._new(type(error).__name__, words, CodeLine(file, at.lineno or 0, at.name), at.line or "")

    @classmethod
    def _new(cls, kind: str, words: str, origin: CodeLine, source: str) -> Thrown:
        # pydantic raises what a configuration's validators have raised.
        return cls(kind, words, origin, kind in ("ValidationError", "AssertionError") or bool(_RAISE.match(source)))

    def __str__(self) -> str:
        at = self.origin
        # It is cut at a space, as half of a secret would not be recognised.
        words = self.words if len(self.words) <= 2000 else self.words[:2000].rpartition(" ")[0]
        return f"{self.kind}: {words}\nRaised at {at.file}:{at.line} in {at.function}."


def innermost_frame(log: str) -> CodeLine | None:
    """A worker's own stack comes first in the log, and those that pass the failure on follow it."""
    native_stack = INTERPRETER_FRAME.split(log.partition("Segfault encountered")[2], 1)[0]
    if native := NATIVE_FRAME.search(native_stack):
        frames = [native.groups()]
    elif bare := BARE_FRAME.search(native_stack):
        frames = [(NATIVE_CODE, "0", bare[1])]
    elif dump := dumped_stack(log):
        frames = FRAME.findall("\n".join(dump))
    else:
        frames = [frame for chain in _chains(log) for stack in chain for frame in FRAME.findall(stack)[::-1]]
    own = (frame for frame in frames if not PLUMBING.search(frame[0]) and frame[2] not in PASSES_ON)
    return next((CodeLine(file, int(line), function) for file, line, function in own), None)


def thrown_in(log: str) -> list[Thrown]:
    """The exception that ended the engine, with those that it was raised from. A worker's shows only in the log."""
    found = []
    for stack in (_PREFIX.sub("", stack) for chain in _chains(log)[:1] for stack in chain):
        error = _EXCEPTION.search(stack)
        if error and (frames := list(FRAME.finditer(stack, 0, error.start()))):
            file, line, function = frames[-1].groups()
            source = stack[frames[-1].end() : error.start()]
            found.append(Thrown._new(error[1], error[2], CodeLine(file, int(line), function), source))
    return found


def dumped_stack(log: str) -> list[str]:
    """What Python wrote on a fatal signal or in a hang: a heading, and then the calls from the innermost outward."""
    if not (start := _DUMP.search(log)):
        return []
    dump = log[start.start() :]
    return [start[0], *dump[max(0, dump.find("Current thread")) :].splitlines()[1:]]


def _chains(log: str) -> list[list[str]]:
    """The log's stacks, each together with those that were raised from it. The likeliest cause comes first."""
    # What was logged as a warning was survived.
    lines = [line for line in log.splitlines() if "WARNING" not in line[:80]]
    # A server's front end also logs a stack for each request that it refuses.
    of_engine = [line for line in lines if "(APIServer" not in line[:20]]
    chains: list[list[str]] = []
    for some in (of_engine, lines):
        for before, stack in pairwise("\n".join(some).split("Traceback (most recent call last)")):
            if not (chains and "the above exception" in before.lower()):
                chains.append([])
            chains[-1].append(stack)
        if chains:
            break
    # Ranks that fail in different ways race to the log, and the engine always passes on the same one's error.
    quoted = _OF_A_WORKER.search(log)
    reported = [chain for chain in chains if quoted and quoted[1] in chain[-1] and quoted[0] not in chain[-1]]
    return sorted(chains, key=lambda chain: (_was_handled(chain), chain not in reported))


def _was_handled(chain: list[str]) -> bool:
    """A stack begins where its error was caught. One that ended the engine got as far as the plumbing."""
    outermost = FRAME.search(chain[-1])
    return bool(outermost and not PLUMBING.search(outermost[1]))
