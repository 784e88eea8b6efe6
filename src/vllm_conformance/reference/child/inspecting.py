"""Finds the first module whose output is not what its input calls for, by the noise of the dtype."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from vllm_conformance.core.traffic import Floats
from vllm_conformance.reference.child.captured import Call, Captured, Point, layer_of
from vllm_conformance.reference.child.forcing import Checked
from vllm_conformance.reference.protocol import Inspection, Score, WrongModule

# Multiples of the noise: over all rows of a point, and in one row.
POINT_LIMIT, ROW_LIMIT = 3.0, 6.0


def _rms(values: Any) -> Floats:
    result: Floats = np.sqrt(np.square(values).mean(-1))
    return result


@dataclass(frozen=True)
class Compared:
    sequence: int
    point: Point
    checked: Checked
    expected: Floats
    # By row.
    noise: Floats

    @classmethod
    def of(cls, sequence: int, point: Point, checked: Checked, score: Score, rounding: float) -> Compared:
        """`rounding` is the least noise, as a share of the values, for a point where the reference has none."""
        noise = _rms(score.rounded - score.exact)
        noise = np.maximum(noise, np.maximum(_rms(noise), rounding * _rms(score.exact))).clip(1e-20)
        swaps = 0 if score.swapped is None else _rms(score.swapped - score.exact)
        return cls(sequence, point, checked, score.exact, noise + swaps)

    @property
    def differences(self) -> Floats:
        """In units of the noise."""
        actual = self.checked.rows.values.numpy()
        result: Floats = np.nan_to_num((actual - self.expected) / self.noise[:, None], nan=1e9).clip(-1e9, 1e9)
        return result

    @property
    def excess(self) -> float:
        errors = _rms(self.differences)
        return max(float(_rms(errors)) / POINT_LIMIT, float(errors.max()) / ROW_LIMIT)

    @property
    def is_reordered(self) -> bool:
        apart = np.sort(self.checked.rows.values.numpy()) - np.sort(self.expected)
        return not self.checked.is_forced and bool((_rms(apart) / self.noise).max() < ROW_LIMIT)


def _trusted(points: Sequence[Compared]) -> Iterator[Compared]:
    """A point that was not forced may be laid out otherwise. It counts only if the next firm one is wrong too."""
    for index, each in enumerate(points):
        following = next((later for later in points[index:] if later.checked.is_firm), each)
        if each.checked.is_forced or each.checked.is_firm or (following.excess > 1 and not each.is_reordered):
            yield each


def inspection(
    captured: Captured, sequences: Sequence[Sequence[Compared]], head_size: int | None, file: str
) -> Inspection:
    trusted = [list(_trusted(points)) for points in sequences]
    by_layer: dict[int, float] = {}
    for each in (each for points in trusted for each in points if layer_of(each.point[1]).isdigit()):
        layer = int(layer_of(each.point[1]))
        by_layer[layer] = max(by_layer.get(layer, 0), each.excess)
    wrong = [(index, each) for points in trusted for index, each in enumerate(points) if each.excess > 1]
    worst = max((each.excess for points in trusted for each in points), default=0)
    result = Inspection(
        max(map(len, trusted)),
        worst,
        [by_layer.get(at, 0) for at in range(max(by_layer, default=-1) + 1)],
        captured.fed,
    )
    if not wrong:
        return result
    index, first = min(wrong, key=lambda pair: (pair[0], -pair[1].excess))
    right = {
        captured.maker(each.point, each.checked.rows.origins[0][0])["name"]
        for each in trusted[first.sequence][:index]
        if each.point[0] == "out"
    }
    result.module = _accused(captured, first, right, head_size, file)
    return result


def _accused(
    captured: Captured, first: Compared, right: set[str], head_size: int | None, file: str
) -> WrongModule | None:
    rows, errors = first.checked.rows, _rms(first.differences)
    bad = np.flatnonzero(errors > min(POINT_LIMIT, errors.max() / 2))
    bad = bad[np.argsort([rows.origins[at][0] for at in bad], kind="stable")]
    call = rows.origins[bad[0]][0]
    maker = captured.maker(first.point, call)
    if captured.calls[call]["after"] < 0 and first.point[0] != "out":
        return None
    if not maker["in_step"] and first.point[0] == "in":  # The model was handed these rows ready made.
        if not (tower := _wrong_tower(captured, first, bad)):
            return None
        maker = tower
    elif first.point[0] != "out" and maker["name"] in right:  # What changed its right output is the code around it.
        maker = _enclosing(captured, call)
    heads: list[int] = []
    if (
        head_size
        and first.expected.shape[1] % head_size == 0
        and any(word in maker["class"] for word in ("Attention", "Rotary"))
    ):
        by_head = _rms(first.differences[bad].reshape(len(bad), -1, head_size)).max(0)
        heads = np.flatnonzero(by_head > min(POINT_LIMIT, by_head.max() / 2)).tolist()
    tensors = {f"input.{at}": each for at, each in enumerate(maker["inputs"])}
    tensors |= {"expected": torch.from_numpy(first.expected), "actual": rows.values, "positions": rows.positions}
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file)
    return WrongModule(
        name=maker["name"],
        class_name=maker["class"],
        operator=maker["operator"],
        request=first.sequence,
        step=captured.calls[call]["step"],
        rows=[rows.origins[at][1] for at in bad if rows.origins[at][0] == call],
        positions=sorted(rows.positions[bad].tolist()),
        heads=heads,
        times_noise=float(errors.max()),
    )


def _enclosing(captured: Captured, call: int) -> Call:
    parent = captured.calls[call]["parent"]
    return next((each for each in captured.calls[call:] if each["name"] == parent), captured.calls[call])


def _wrong_tower(captured: Captured, first: Compared, bad: Any) -> Call | None:
    """If the rows that were due are among those that the images were turned into, they were only misplaced."""
    towers = [call for call in captured.calls if not (call["of_language"] or call["in_step"] or call["parent"])]
    width = first.expected.shape[1]
    made = [out.reshape(-1, width).float() for call in towers for out in call["outputs"] if out.shape[-1] == width]
    if not made:
        return None
    nearest = torch.cdist(torch.from_numpy(first.expected[bad]), torch.cat(made)).amin(1).numpy() / width**0.5
    return towers[0] if (nearest / first.noise[bad]).min() > POINT_LIMIT else None


def compared(
    sequence: int, checked: Mapping[Point, Checked], scores: Mapping[Point, Score], rounding: float
) -> list[Compared]:
    return [Compared.of(sequence, point, each, scores[point], rounding) for point, each in checked.items()]
