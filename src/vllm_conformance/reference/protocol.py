"""What the host reference is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.spelling import require_known
from vllm_conformance.core.traffic import Floats, Ints
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.process.wire import Question

DraftingMethod = Literal["eagle", "eagle3", "mtp"]
# A draft model is the model itself with this adapter merged into it.
DISTURBING_SEED = 0
Fp8Format = Literal["e4m3", "e5m2"]


@dataclass(frozen=True)
class RoundKeysAndValues:
    """The reference rounds keys and values to this 8-bit format at scale 1, as an uncalibrated cache does."""

    format: Fp8Format

    def __post_init__(self) -> None:
        require_known("format", [self.format], get_args(Fp8Format))


@dataclass(frozen=True)
class Conditions:
    """What the reference must do as the engine does."""

    dtype: str
    rounding: RoundKeysAndValues | None = None
    # vLLM picks one LongRoPE table for all requests, by its length limit.
    long_rope: bool = False
    # Layers whose scheme quantises only weights also round their inputs to 8 bits.
    rounds_inputs: bool = False


@dataclass(frozen=True)
class Passage:
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    # For each prompt position after the first, the tokens to score there. Whole rows would not fit in memory.
    prompt_ids: Ints | None = None
    adapter_seed: int | None = None
    pngs: tuple[bytes, ...] = ()
    adapts_head: bool = False


@dataclass(frozen=True)
class Score:
    """`exact` is from fp32. `rounded` differs from it by as much as the cell's dtype honestly would."""

    exact: Floats
    rounded: Floats
    # From fp32 with the other expert at each near tie of a router; None where there is no such tie.
    swapped: Floats | None = None


@dataclass(frozen=True)
class Scores:
    # Logits over the vocabulary, a row for each output token.
    output: Score
    # Logprobs of `prompt_ids`.
    prompt: Score | None


class Prepare(Question[Checkpoint]):
    """Build or fetch the model and load it. The other questions are about the model prepared last."""

    model: Model
    seed: int
    trust_remote_code: bool


class ScorePassages(Question[list[Scores]]):
    passages: list[Passage]
    conditions: Conditions


class ScorePooling(Question[list[Score]]):
    requests: list[PoolingRequest]
    dtype: str


@dataclass(frozen=True)
class Picture:
    png: bytes
    # What a user writes for it, and the tokens that the model's processor makes of that.
    marker: tuple[int, ...]
    tokens: tuple[int, ...]


class DrawPicture(Question[Picture]):
    seed: int
    width: int
    height: int
    upper_half: tuple[int, ...] = ()


class TokenizeWithImages(Question[tuple[int, ...]]):
    """A user's turn of these images and then this text, through the chat template."""

    pngs: tuple[bytes, ...]
    text: str


class Embed(Question[bytes]):
    tokens: tuple[int, ...]


class WriteAdapter(Question[None]):
    seed: int
    folder: str
    adapts_head: bool = False
    # Goes before the name of each module.
    prefix: str = ""


class ReadVocabulary(Question[Vocabulary]):
    pass


class Tokenize(Question[tuple[int, ...]]):
    """A text, or a conversation through the chat template."""

    prompt: str | list[dict[str, str]]


class WriteDraft(Question[None]):
    folder: str


class WriteDraftingHead(Question[None]):
    method: DraftingMethod
    folder: str


class ScoreDrafts(Question[list[Score]]):
    """By output token and draft, how far the head puts that token's logit above every other."""

    method: DraftingMethod
    passages: list[Passage]
    drafts: int
    dtype: str


@dataclass(frozen=True)
class WrongModule:
    name: str
    class_name: str
    operator: str
    request: int
    # The first step that it is wrong in, and its wrong rows there.
    step: int
    rows: list[int]
    positions: list[int]
    heads: list[int]
    times_noise: float


@dataclass
class Inspection:
    # How many points of the forward pass were compared, and the largest error over its limit: in all, and by layer.
    points: int
    worst: float
    by_layer: list[float]
    # The tokens that the rank's model was given, step after step.
    fed: list[int]
    module: WrongModule | None = None


class Inspect(Question[Inspection]):
    """Judge the modules of one rank. The first wrong one's tensors go into `evidence_file`."""

    capture_file: str
    sequences: list[Passage] | None
    pooled: list[PoolingRequest] | None
    conditions: Conditions
    evidence_file: str


ReferenceQuestion = (
    Prepare
    | ScorePassages
    | ReadVocabulary
    | ScorePooling
    | Tokenize
    | TokenizeWithImages
    | DrawPicture
    | Embed
    | WriteAdapter
    | WriteDraft
    | WriteDraftingHead
    | ScoreDrafts
    | Inspect
)
