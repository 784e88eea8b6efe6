"""Scores long passages a chunk at a time, through Transformers' own cache, so that memory grows linearly."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.traffic import Floats
from vllm_conformance.reference.protocol import Passage

CHUNK = 256
# Shorter prompts are scored whole, several at a time.
LONG_PROMPT = 1024
SAME_LOGITS = 1e-3


@dataclass(frozen=True)
class Chunker:
    model: Any
    beat: Callable[[], None]
    # Transformers picks LongRoPE's table anew for each chunk, so the first must reach past the switch.
    first_chunk: int = CHUNK

    def score(self, passages: Mapping[int, Passage]) -> Iterator[tuple[int, Floats, Floats | None]]:
        """Each row's output logits and prompt logprobs. A prompt that begins a longer one branches off its cache."""
        waiting = sorted(passages, key=lambda row: len(passages[row].prompt))
        while waiting:
            row = waiting.pop()
            trunk = passages[row]
            branches = [other for other in waiting if _branches_off(passages[other], trunk)]
            waiting = [other for other in waiting if other not in branches]
            forks = {other: len(passages[other].prompt) - 1 for other in (*branches, row)}
            picked = []
            for start, logits, cache in self._chunks(trunk.prompt[:-1], None, sorted(forks.values())):
                end = start + len(logits)
                if trunk.prompt_ids is not None:
                    ids = torch.from_numpy(trunk.prompt_ids[start:end]).clamp_min(0)
                    picked.append(logits.log_softmax(-1).gather(-1, ids))
                for other in (other for other, fork in forks.items() if fork == end):
                    prompt = torch.cat(picked).numpy() if picked and other == row else None
                    yield other, self._output_logits(passages[other], copy.deepcopy(cache)), prompt

    def require_exact(self, tokens: Sequence[int]) -> None:
        """Some of Transformers' recurrent models lose their state when a chunk follows a chunk."""
        sample = tokens[: self.first_chunk + CHUNK // 2]
        whole = self.model(torch.tensor([sample]), use_cache=False).logits[0]
        chunked = torch.cat([logits for _, logits, _ in self._chunks(sample, None)])
        if not (gap := float((whole - chunked).abs().max())) <= SAME_LOGITS * float(whole.abs().max()):
            raise SuiteError(
                "The host reference cannot score this model in chunks.", f"Its logits move by {gap:.3g} when it does."
            )

    def _output_logits(self, passage: Passage, cache: Any) -> Floats:
        tokens = (passage.prompt[-1], *passage.output[:-1])
        logits: Floats = torch.cat([logits for _, logits, _ in self._chunks(tokens, cache)]).numpy()
        return logits

    def _chunks(self, tokens: Sequence[int], cache: Any, cuts: Sequence[int] = ()) -> Iterator[tuple[int, Any, Any]]:
        start = 0
        for end in sorted(
            {*range(self.first_chunk if cache is None else CHUNK, len(tokens), CHUNK), *cuts, len(tokens)}
        ):
            result = self.model(torch.tensor([tokens[start:end]]), past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            yield start, result.logits[0].float(), cache
            start = end
            self.beat()


def _branches_off(branch: Passage, trunk: Passage) -> bool:
    return branch.prompt_ids is None and trunk.prompt[: len(branch.prompt)] == branch.prompt
