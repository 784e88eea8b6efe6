"""Reads what an engine's modules got and gave, and sorts the rows of its steps by request and position."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Call = dict[str, Any]
# A side ("in", "out", "query", "key" or "value") and a module, named from its layer's number on.
Point = tuple[str, str]
QKV = ("query", "key", "value")
LOGITS = ("out", "logits")
# In a large batch, so many rows may fit a sequence that is not theirs, and after that nobody knows which is due.
ROWS_MATCHED_BY_CHANCE = 2
USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def local_name(name: str) -> str:
    """vLLM and Transformers wrap the same layers in modules of other names."""
    found = re.search(r"\b\d+(\..*)?$", name)
    return found[0] if found else name.rpartition(".")[2]


def layer_of(name: str) -> str:
    return local_name(name).partition(".")[0]


@dataclass(frozen=True)
class Rows:
    """The engine's values at one point for one sequence. A position may be missing, as a cached one is."""

    positions: Any
    values: Any
    # For each position, the call that the value was taken from and its row there.
    origins: list[tuple[int, int]]


class Captured:
    def __init__(self, file: str, sequences: Sequence[Sequence[int]]) -> None:
        saved = torch.load(file, weights_only=True)
        self.calls: list[Call] = saved["calls"]
        self.fusions: dict[str, list[str]] = USUAL_FUSIONS | saved["fused"]
        self._owners = list(_owners(saved["steps"], sequences))
        self.fed = [
            token
            for step in saved["steps"]
            if step["input_ids"] is not None
            for token in step["input_ids"].flatten().tolist()
        ]
        self._found: dict[tuple[int, Point], dict[int, tuple[Any, int, int]]] = defaultdict(dict)
        last_states: dict[bytes, tuple[int, int]] = {}
        for index, call in enumerate(self.calls):
            if call["class"].startswith("LogitsProcessor") and call["inputs"] and call["outputs"]:
                owners = [last_states.get(_identity(state)) for state in call["inputs"][0]]
                self._take(LOGITS, call["outputs"][0], owners, index)
            elif call["in_step"] and call["of_language"] and call["name"]:
                for point, tensor in _points(call):
                    self._take(point, tensor, self._owners[call["step"]], index)
            elif not call["name"] and call["outputs"]:
                states = zip(call["outputs"][0].flatten(0, -2), self._owners[call["step"]], strict=False)
                last_states = {_identity(state): owner for state, owner in states if owner}

    def _take(self, point: Point, tensor: Any, owners: Sequence[tuple[int, int] | None], call: int) -> None:
        if len(owners) in (len(tensor), tensor.shape[:2].numel()) and tensor.ndim > 1 and owners:
            for row, (owner, values) in enumerate(zip(owners, tensor.reshape(len(owners), -1), strict=True)):
                if owner:
                    self._found[owner[0], point].setdefault(owner[1], (values, call, row))

    def rows(self, sequence: int, point: Point) -> Rows | None:
        # Some of vLLM's models, such as GPT-OSS, shorten the name of their attention.
        shortened = point[0], point[1].replace(".self_attn.", ".attn.")
        if not (found := self._found.get((sequence, point)) or self._found.get((sequence, shortened))):
            return None
        values = torch.stack([values for values, _, _ in found.values()]).float()
        return Rows(torch.tensor(list(found)), values, [(call, row) for _, call, row in found.values()])

    def maker(self, point: Point, call: int) -> Call:
        """The innermost call that gave the values at the point. For an input, that is the call before."""
        index = call if point[0] == "out" else self.calls[call]["after"]
        while index > 0 and self.calls[index - 1]["parent"] == self.calls[index]["name"]:
            inner, outer = (self.calls[at]["outputs"][:1] for at in (index - 1, index))
            if not (inner and outer and inner[0].numel() == outer[0].numel() and _same(inner[0], outer[0])):
                break
            index -= 1
        return self.calls[index]


def _same(one: Any, other: Any) -> bool:
    return bool(torch.equal(one.flatten().nan_to_num(), other.flatten().nan_to_num()))


def _identity(row: Any) -> bytes:
    return bytes(row.float().numpy().tobytes())


def _points(call: Call) -> Iterator[tuple[Point, Any]]:
    inputs, outputs = call["inputs"], call["outputs"]
    if call["class"].endswith("Attention") and len(inputs) >= 3:
        # Latent attention gets its keys and values compressed.
        sides = QKV[:1] if "MLA" in call["class"] else QKV
        yield from (((side, layer_of(call["name"])), tensor) for side, tensor in zip(sides, inputs, strict=False))
    if not (inputs and outputs):
        return
    given, made = inputs[0], outputs[0]
    if len(outputs) == 2 and outputs[1].ndim == 1:  # A bias that is left for the caller to add.
        made = made + outputs[1]
    elif len(outputs) == 2 and "Norm" in call["class"]:  # It adds the residual first, and gives that sum too.
        given = outputs[1]
    for name in map(local_name, call["aliases"]):
        yield from ((("in", name), given), (("out", name), made))


def _owners(steps: Sequence[Call], sequences: Sequence[Sequence[int]]) -> Iterator[list[tuple[int, int] | None]]:
    """For each row of each step, its sequence and position. A row that pads the batch has none."""
    reached = [0] * len(sequences)
    for step in steps:
        positions, ids = step["positions"], step["input_ids"]
        if positions is None:
            yield []
            continue
        # M-RoPE's positions are not places in the sequence, so only a lone request can be followed.
        if positions.ndim == 2 and len(positions) == 3 and (ids is None or ids.numel() != positions.numel()):
            positions = reached[0] + torch.arange(positions.shape[1]) - (len(sequences) > 1) * 2**30
        places = positions.flatten().tolist()
        tokens = [None] * len(places) if ids is None else ids.flatten().tolist()
        # A lone request's tokens show its places even if the runner has given the model wrong positions.
        begin = reached[0] or places[0]
        if len(sequences) == 1 and list(sequences[0][begin : begin + len(tokens)]) == tokens:
            places = list(range(begin, begin + len(tokens)))
        owners: list[tuple[int, int] | None] = []
        due, taken = reached.copy(), set[int]()
        while (start := len(owners)) < len(places):
            # The longest stretch of rows that one sequence explains. One that was due there is preferred.
            fits = [
                (_stretch(places, tokens, start, each), due[at] == places[start]) for at, each in enumerate(sequences)
            ]
            best = max((at for at in range(len(fits)) if at not in taken), key=fits.__getitem__, default=None)
            if best is None or not (count := fits[best][0]):
                owners.append(None)
                continue
            taken.add(best)
            reached[best] = end = places[start] + count
            for row, place in enumerate(range(places[start], end), start):
                # A sequence with another past may have the same token here. A swap would accuse attention.
                may_be_chance = ids is not None and row - start < ROWS_MATCHED_BY_CHANCE
                rivals = (
                    each
                    for at, each in enumerate(sequences)
                    if (may_be_chance or due[at] == place) and _stretch(places, tokens, row, each)
                )
                is_sure = all(each[:place] == sequences[best][:place] for each in rivals)
                owners.append((best, place) if is_sure else None)
        yield owners


def _stretch(places: Sequence[int], tokens: Sequence[int | None], start: int, sequence: Sequence[int]) -> int:
    for count, (place, token) in enumerate(zip(places[start:], tokens[start:], strict=True)):
        if place != places[start] + count or not 0 <= place < len(sequence) or token not in (None, sequence[place]):
            return count
    return len(places) - start
