"""A schedule of requests as a small file that can be replayed."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from vllm_conformance.core.documents import converted, typed_table
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import REPORTS
from vllm_conformance.core.traffic import Request

FORMAT = 1
MAX_FILE_BYTES = 16 << 20
_LARGEST = 2**31 - 1
_Whole = Annotated[int, Meta(ge=0, le=_LARGEST)]
_Count = Annotated[_Whole, Meta(description="a whole number, 0 or more")]
_Positive = Annotated[int, Meta(ge=1, le=_LARGEST)]
_Tokens = Annotated[tuple[_Whole, ...], Meta(description="a list of token ids")]
_Phrase = Annotated[tuple[_Whole, ...], Meta(min_length=1)]
_Phrases = Annotated[tuple[_Phrase, ...], Meta(description="a list of lists of token ids")]
_Penalty = Annotated[float, Meta(ge=-2, le=2, description="a number from -2 to 2")]
_Logprobs = Annotated[_Whole | None, Meta(description="null or a whole number, 0 or more")]


class ScheduledRequest(Struct):
    """The fields of Request that plain text and numbers can hold, within the ranges that vLLM accepts."""

    prompt: Annotated[_Phrase, Meta(description="a list of one token id or more")]
    max_tokens: Annotated[_Positive, Meta(description="a whole number, 1 or more")]
    min_tokens: _Count = 0
    ignore_eos: Annotated[bool | Literal[0, 1], Meta(description="true or false")] = True
    n: Annotated[int, Meta(ge=1, le=16384, description="a whole number from 1 to 16384")] = 1
    temperature: Annotated[float, Meta(ge=0, le=2, description="a number from 0 to 2")] = 0.0
    top_k: Annotated[int, Meta(ge=-1, le=_LARGEST, description="a whole number, or 0 for no limit")] = 0
    top_p: Annotated[float, Meta(gt=0, le=1, description="more than 0 and at most 1")] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] = 0.0
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None, Meta(description="null or a whole number")
    ] = None
    repetition_penalty: Annotated[float, Meta(gt=0, description="more than 0")] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logprobs: _Logprobs = None
    prompt_logprobs: _Logprobs = None
    logprob_token_ids: _Tokens = ()
    allowed_token_ids: _Tokens = ()
    logit_bias: Annotated[tuple[tuple[_Whole, float], ...], Meta(description="a list of [token id, bias] pairs")] = ()
    stop_token_ids: _Tokens = ()
    bad_words: _Phrases = ()
    stop: _Phrases = ()
    arrives: _Count = 0
    abort_after: Annotated[_Positive | None, Meta(description="null or a whole number, 1 or more")] = None

    def __post_init__(self) -> None:
        self.ignore_eos = bool(self.ignore_eos)
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens must be at most max_tokens")
        if self.n > 1 and not self.temperature:
            raise ValueError("n must be 1 unless there is a temperature")
        if self.logprob_token_ids and self.logprobs not in (None, len(self.logprob_token_ids)):
            raise ValueError("logprobs must be the number of logprob_token_ids")


class ScheduleFile(Struct):
    requests: Annotated[list[dict[str, Any]], Meta(min_length=1, description="a list of one request or more")]


def write_schedule(requests: Sequence[Request]) -> Path:
    rows = ",\n".join(json.dumps({"prompt": request.prompt, **request.settings()}) for request in requests)
    text = f'{{"format": {FORMAT}, "requests": [\n{rows}\n]}}\n'
    path = Path(REPORTS, "schedules").absolute() / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def read_schedule(path: str | Path) -> list[Request]:
    where = str(path)
    try:
        requests = []
        for index, row in enumerate(_rows(Path(path))):
            where = f"{path}: request {index}"
            requests.append(Request(**structs.asdict(typed_table(row, ScheduledRequest))))
        return requests
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{where}: {error}") from error


def _rows(path: Path) -> list[dict[str, Any]]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit for a schedule, {MAX_FILE_BYTES >> 20} MiB")
    document = json.loads(path.read_text(encoding="utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    schedule = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if schedule.get("format") != FORMAT:
        raise ValueError(f'this release reads schedules with "format": {FORMAT}')
    return converted(schedule, ScheduleFile).requests


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(f"{word} is not a number that a request can hold")
    # Some programs write every number with a point.
    return int(number) if number.is_integer() and abs(number) <= _LARGEST else number
