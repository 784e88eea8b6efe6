"""Prints the rows that fixtures/combinations.toml lacks.

The search is greedy. Libraries for covering arrays do not fit, as they neither keep old rows nor leave pairs of
features that are off unmet, which takes several times the boots.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from vllm_conformance.planning.combinations import COMBINED, DEPENDS_ON, Array, Lineup, array

SPECULATION = frozenset({"draft", "eagle", "ngram"})
# Two stages of two ranks take four devices, and `parallel` has them.
EXCLUSIVE = (SPECULATION, frozenset({"tp2", "pp2"}))
# A larger row is more often refused, and costs more boots to take apart.
MOST_FEATURES = {2: 5, 3: 6}
# Speculation rules some request fields out, so each feature also meets its absence.
NO_SPECULATION = "no-speculation"
Meeting = frozenset[str]


def possible_rows(planned: Array, strength: int) -> Iterator[Lineup]:
    for model, ruled_out in planned.models.items():
        names = [name for name in COMBINED if name not in ruled_out]
        for size in range(1, MOST_FEATURES[strength] + 1):
            for chosen in map(frozenset, combinations(names, size)):
                whole = all(DEPENDS_ON.get(name, name) in chosen for name in chosen)
                if whole and all(len(chosen & group) <= 1 for group in EXCLUSIVE):
                    yield Lineup(model, chosen)


def meetings_in(row: Lineup, strength: int) -> set[Meeting]:
    met = {
        frozenset(parts) for size in range(2, strength + 1) for parts in combinations({row.model, *row.features}, size)
    }
    return met | {frozenset({name, NO_SPECULATION}) for name in row.features if SPECULATION.isdisjoint(row.features)}


def missing_rows(planned: Array, rows: Sequence[Lineup], strength: int) -> list[Lineup]:
    met = {meeting for row in rows for meeting in meetings_in(row, strength)}
    gains = {row: meetings_in(row, strength) - met for row in possible_rows(planned, strength)}
    added = []
    while gains := {row: gain for row, gain in gains.items() if gain}:
        best = max(gains, key=lambda row: (len(gains[row]), -len(row.features)))
        added.append(best)
        gains = {row: gain - gains[best] for row, gain in gains.items()}
    return added


def addition(planned):
    pairs = missing_rows(planned, planned.rows, 2)
    return "".join(f'  "{row}",\n' for row in (*pairs, *missing_rows(planned, [*planned.rows, *pairs], 3)))


if __name__ == "__main__":
    print(addition(array()), end="")
