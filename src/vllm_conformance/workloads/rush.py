"""One busy workload that mixes every request field and every shape of prompt. Each kind of traffic can be left out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.meetings import ADAPTERS, CONSTRAINTS, EMBEDDED, FIELDS, OF_SAMPLING, SHARED
from vllm_conformance.core.traffic import Adapter, Constraint, Request
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.pictures import Illustrating, Pictures

# A one-token prompt looks like a decode, so it overtakes the long prompt before it, and their rows change places.
SHAPES = (SHARED, "", "long-prompts", "one-token-prompts", "", "images", "")
OVERTAKEN = (
    ("allowed-token-ids", "frequency-penalty"),
    ("temperature", "top-k", "seed", "repetition-penalty"),
    ("logit-bias", "bad-words", "prompt-logprobs"),
    ("allowed-token-ids", "temperature", "top-p", "min-p"),
    ("min-tokens", "presence-penalty"),
)
ROWS, DECODE = len(SHAPES) * len(OVERTAKEN), 16
LETTERS = Constraint.regex("[a-t]{4,}")


class Supplying(Illustrating, Protocol):
    @property
    def checkpoint(self) -> Checkpoint: ...
    def adapter(self, name: str, id: int, seed: int) -> Adapter: ...
    def embedded(self, request: Request) -> Request: ...


def kinds_in(requests: Collection[Request], chunk: int) -> set[str]:
    """Prompts count as long if some step may have to split one."""
    lengths = [len(request.prompt) for request in requests for _ in range(request.n)]
    kinds = {kind for each in requests for kind in each.kinds()}
    shapes = {"one-token-prompts": 1 in lengths, "long-prompts": sum(lengths) > chunk}
    return kinds.union(shape for shape, holds in shapes.items() if holds)


class Rush:
    """It draws the same whichever kinds are kept, so that leaving one out changes nothing else."""

    def __init__(self, workloads: Workloads, reference: Supplying, facts: EngineFacts, kinds: Collection[str]) -> None:
        self._workloads, self._reference, self._facts = workloads, reference, facts
        self._sees, self._reads = "vision" in reference.checkpoint.traits, reference.vocabulary.spells_any_text
        self._pictures = Pictures(workloads, reference)
        ruled_out = {
            "seed": not workloads.allows("seeds"),
            "allowed-token-ids": not workloads.allows("allowed-token-ids"),
            # Only the word tokenizer gives the same tokens back from text.
            **dict.fromkeys(("bad-words", "stop"), self._reads),
            "prompt-logprobs": not workloads.allows("prompt-logprobs"),
            "images": not self._sees,
        }
        self._kinds = {kind for kind in kinds if not ruled_out.get(kind) and workloads.takes(kind.replace("-", "_"))}
        self._kinds -= set() if "temperature" in kinds else set(OF_SAMPLING)

    def batches(self) -> list[list[Request]]:
        """Requests that come and go; those with a shared prefix again, once it is forgotten; and a crowd."""
        facts, room = self._facts, self._workloads.reach - DECODE
        prefix = self._tokens(min(max(facts.block_size, 64), room - 12))
        lengths = {"long-prompts": min((facts.prefill_chunk or 192) + 17, room), "one-token-prompts": 1}
        adapters = self._adapters()
        busy = []
        for row in range(ROWS):
            shape = SHAPES[row % len(SHAPES)]
            own, special = self._tokens(4 + row % 8), self._tokens(lengths.get(shape, 1))
            prompt = (
                own
                if shape not in self._kinds
                else special
                if shape in lengths
                else prefix + own
                if shape == SHARED
                else own
            )
            request = Request(prompt, DECODE, arrives=row, adapter=adapters[row % len(adapters)], **self._settings(row))
            busy.append(self._in_form(request, row, shape))
        again = [replace(request, arrives=3 * row) for row, request in enumerate(busy[:: len(SHAPES)])]
        # Each enters a new block as it decodes, so a small cache runs out.
        edge = max(1, min(facts.block_size, room - DECODE) - 3)
        settings = {"adapter": adapters[-1], **(self._workloads.logprobs() if "logprobs" in self._kinds else {})}
        crowd = [Request(self._tokens(edge), DECODE + 8, **settings) for _ in range(14)]
        scarce = 0 < (facts.kv_cache_blocks or 0) < 2 * len(crowd)
        return [
            busy,
            *([again] if SHARED in self._kinds else []),
            *([crowd] if scarce and "crowd" in self._kinds else []),
        ]

    def _tokens(self, count: int) -> tuple[int, ...]:
        return self._pictures.text(count) if self._sees else self._workloads.tokens(count)

    def _adapters(self) -> list[Adapter | None]:
        count = max(0, self._facts.lora_slots - ("full-adapter-slots" not in self._kinds))
        count = count if ADAPTERS in self._kinds else 0
        return [None, *(self._reference.adapter(f"rush-{id}", id, seed=id) for id in range(91, 91 + count))]

    def _settings(self, row: int) -> dict[str, Any]:
        overtaken = SHAPES[row % len(SHAPES)] in ("long-prompts", "one-token-prompts")
        turn = row - 2 * ((row + 3) // len(SHAPES))
        own = (
            OVERTAKEN[row // len(SHAPES)]
            if overtaken
            else [FIELDS[(step * turn + step) % len(FIELDS)] for step in (1, 7)]
        )
        tokens = tuple(dict.fromkeys(self._workloads.tokens(120)))
        stops, banned, allowed, likeliest = (
            tokens[:48],
            tokens[48:96],
            tokens[96:101],
            self._workloads.logprobs()["logprobs"],
        )
        values: dict[str, dict[str, Any]] = {
            "temperature": {"temperature": 0.8 + 0.2 * (row % 3)},
            "top-k": {"top_k": 2 + row % 4},
            "top-p": {"top_p": 0.3 + 0.2 * (row % 3)},
            "min-p": {"min_p": 0.2 + 0.2 * (row % 3)},
            "seed": {"seed": row},
            "n": {"n": 2},
            "repetition-penalty": {"repetition_penalty": (0.7, 1.5)[row % 2]},
            # A negative penalty makes the output repeat itself, so that drafts are accepted.
            "presence-penalty": {"presence_penalty": -2.0},
            "frequency-penalty": {"frequency_penalty": (1.0, -1.0)[row % 2]},
            "logit-bias": {"logit_bias": tuple((token, 4.0) for token in allowed)},
            "allowed-token-ids": {"allowed_token_ids": allowed},
            "stop-token-ids": {"stop_token_ids": stops},
            "min-tokens": {"stop_token_ids": stops + banned, "min_tokens": 8},
            "bad-words": {"bad_words": tuple(zip(banned))},
            # vLLM takes at most four stop strings, so they are tokens that the bias favours.
            "stop": {"stop": tuple(zip(allowed[:4]))},
            "prompt-logprobs": {"prompt_logprobs": likeliest},
            "logprob-token-ids": {"logprob_token_ids": allowed[:likeliest], "logprobs": len(allowed[:likeliest])},
            "aborts": {"abort_after": 3},
        }
        settings = {"logprobs": likeliest} if row % 4 and "logprobs" in self._kinds else {}
        implied = {"temperature": {*own} & {*OF_SAMPLING}, "logit-bias": "stop" in own and "stop" in self._kinds}
        for kind in (*filter(implied.get, implied), *own):
            settings |= values[kind] if kind in self._kinds else {}
        return settings | ({"abort_after": None} if "n" in settings else {})

    def _in_form(self, request: Request, row: int, shape: str) -> Request:
        if shape == "images" and self._sees:
            shown = self._pictures.request(request.prompt, self._pictures.new())
            return replace(request, prompt=shown.prompt, images=shown.images) if shape in self._kinds else request
        restricted = request.allowed_token_ids or request.logprob_token_ids or request.stop_token_ids
        has_grammars = self._facts.grammar_engine != "auto" and self._reads and CONSTRAINTS in self._kinds
        if has_grammars and row % 3 == 1 and not restricted:
            return replace(request, structured_outputs=LETTERS, ignore_eos=False)
        if self._facts.takes_embeddings and EMBEDDED in self._kinds and row % 3 == 0 and shape != SHARED:
            # vLLM has no prompt logprobs for a prompt without tokens.
            return self._reference.embedded(replace(request, prompt_logprobs=None))
        return request
