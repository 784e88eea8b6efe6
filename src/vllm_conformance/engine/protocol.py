"""What an engine's process, its ranks and the process that imports vLLM can be asked."""

from __future__ import annotations

from typing import Any

from vllm_conformance.core.census import Census
from vllm_conformance.core.facts import (
    ArgumentsInForce,
    Compilation,
    Compiled,
    EngineFacts,
    GivenArguments,
    Keep,
    Rank,
    Sampled,
    ServedLayer,
    Stack,
    WrappingTrial,
)
from vllm_conformance.core.pooling import PoolingRequest, PoolingRun
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.models.architectures import Architecture
from vllm_conformance.process.wire import Question, Value

IMPORTER = "vllm_conformance.engine.child.importer:Importer"
IMPORT_SECONDS = 300.0


class Survey(Question[list[Architecture]]):
    """Import vLLM and its plugins, and list what they register."""


class InspectStack(Question[Stack]):
    """Import vLLM, and say what is installed."""


class ImportForForks(Question[bool]):
    """Import vLLM, and say whether that left nothing which a fork would lose: no open device, and no thread."""


class HoldDevice(Question[int]):
    """Compute on the device, keep it open, and give its free bytes."""


class ProbeToolchain(Question[None]):
    cache: str


class Boot(Question[EngineFacts]):
    # Pickled, as a declaration may pass vLLM any Python object.
    arguments: bytes
    task: str
    probes: tuple[str, ...]
    sees_layers: bool
    # Where the suite compiles the layers one by one, the batches that warm them up.
    regional_warmup: list[list[Request]]
    # How many of its ranks start from a fork that has imported vLLM.
    forked_ranks: int = 0


class Generate(Question[Run]):
    requests: list[Request]
    # Seeds the requests that have no seed of their own.
    draw: int = 0
    # Record what ran on each rank in each step.
    watch: bool = False
    keep_prefixes: bool = False
    # Before each of these steps, the prefix cache is reset, which sends every running request back to wait.
    resets: tuple[int, ...] = ()


class Sleep(Question[bool]):
    """Sleep and wake again. The answer is whether the engine said in between that it slept."""

    level: int


class ReloadWeights(Question[None]):
    folder: str


class Pool(Question[PoolingRun]):
    requests: list[PoolingRequest]
    watch: bool = False
    keep_prefixes: bool = False
    resets: tuple[int, ...] = ()


class RenderChat(Question[tuple[int, ...]]):
    """The prompt that `LLM.chat` makes of a conversation."""

    messages: list[dict[str, Any]]


class BootAgain(Question[None]):
    """In the same process."""


class Holdings(Question[dict[str, int]]):
    """What the engine's process and its ranks hold together, by kind."""


class SortArguments(Question[GivenArguments]):
    """Refuse what vLLM would refuse, and read the rest as `vllm serve` does."""

    entries: list[tuple[str, Any]]


class CompareArguments(Question[list[ArgumentsInForce]]):
    """The answer of the engine's own process, then that of each rank."""

    arguments: dict[str, Any]


class RemoveAdapter(Question[None]):
    adapter_id: int


class TryWrapping(Question[WrappingTrial]):
    request: Request


class TakeCensus(Question[Census]):
    sees_layers: bool


class RankQuestion(Question[list[Value]]):
    """Every rank answers a `RankQuestion[V]` with a V."""

    @classmethod
    def rank_value_type(cls) -> Any:
        return super().value_type()

    @classmethod
    def value_type(cls) -> Any:
        return list[cls.rank_value_type()]  # type: ignore[misc]


class Compilations(RankQuestion[list[Compiled]]):
    """What has compiled since warmup, or since this was last asked."""


class BlindProbes(RankQuestion[list[str]]):
    """The probes that miss a compilation made for them to see."""


class CacheLimitHits(RankQuestion[list[str]]):
    pass


class ProvokeCacheLimit(RankQuestion[bool]):
    pass


class Layers(RankQuestion[list[ServedLayer]]):
    pass


class LoseLoads(RankQuestion[None]):
    """From now on, every other load of the example connector fails."""

    block_size: int


class StartCapture(RankQuestion[None]):
    pass


class EndCapture(RankQuestion[str]):
    """Write what was captured into the folder, and name the file."""

    folder: str


class TryOperator(RankQuestion[list[Sampled]]):
    name: str
    seed: int
    keep: Keep | None = None


class FeedAttention(RankQuestion[None]):
    # For each request: the token that its prompt repeats, its prompt's length and its output's.
    requests: list[tuple[int, int, int]]


class JudgeAttention(RankQuestion[list[Sampled]]):
    keep: Keep | None = None


class Attach(RankQuestion[Rank]):
    """Warmup has ended: build the probes."""

    probes: tuple[str, ...]
    sees_layers: bool


class CompareOnRank(RankQuestion[ArgumentsInForce]):
    arguments: dict[str, Any]


class AppliedChanges(RankQuestion[dict[str, str]]):
    pass


class Reseed(RankQuestion[None]):
    seed: int


class CompileRegions(RankQuestion[None]):
    warmup_shapes: int


class StartWatching(RankQuestion[None]):
    pass


class StopWatching(RankQuestion[dict[str, int]]):
    """How often each signal showed since watching began."""


class BeginCensus(RankQuestion[None]):
    """From now on, watching a step also counts it."""

    sees_layers: bool
    is_uncompiled: bool


class EndCensus(RankQuestion[Census]):
    # Of each step that was counted.
    phases: list[str]


class GraphBreaks(RankQuestion[list[Compilation]]):
    """Where Dynamo has broken a graph, and why."""


class RoundsInputs(RankQuestion[bool]):
    pass


class HoldingsOnRank(RankQuestion[tuple[int, dict[str, int]]]):
    """With the id of the rank's process, which may be the engine's own."""


class StartTrialPass(RankQuestion[None]):
    wrapped: bool


class EndTrial(RankQuestion[WrappingTrial]):
    pass


ImporterQuestion = ImportForForks | HoldDevice | InspectStack | Survey | ProbeToolchain
# The pytest process asks these of the ranks. The engine's own process asks the rest.
ProbeQuestion = (
    Compilations
    | BlindProbes
    | CacheLimitHits
    | ProvokeCacheLimit
    | Layers
    | GraphBreaks
    | RoundsInputs
    | LoseLoads
    | StartCapture
    | EndCapture
    | TryOperator
    | FeedAttention
    | JudgeAttention
)
EngineQuestion = (
    Boot
    | Generate
    | Pool
    | Sleep
    | ReloadWeights
    | CompareArguments
    | RemoveAdapter
    | TryWrapping
    | TakeCensus
    | BootAgain
    | RenderChat
    | Holdings
    | ProbeQuestion
)
WorkerQuestion = (
    ProbeQuestion
    | Attach
    | CompareOnRank
    | AppliedChanges
    | Reseed
    | CompileRegions
    | StartWatching
    | StopWatching
    | StartTrialPass
    | EndTrial
    | BeginCensus
    | EndCensus
    | HoldingsOnRank
)
