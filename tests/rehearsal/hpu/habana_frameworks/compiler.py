"""Synapse compiles a recipe for each graph and each shape of its inputs. This counts them, and logs each."""

import contextlib

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

_recipes = set()


def hpu_backend(graph, example_inputs, **options):
    caller = InstructionTranslator.current_tx().f_code.co_qualname

    def run(*inputs):
        shapes = tuple(tuple(each.shape) for each in inputs if isinstance(each, torch.Tensor))
        if (graph, shapes) not in _recipes:
            _recipes.add((graph, shapes))
            print(f"New recipe for {caller}: {shapes}")
        return graph(*inputs)

    return run


class Metric:
    def __init__(self, start):
        self._start = start

    def stats(self):
        return [("TotalNumber", len(_recipes) - self._start), ("TotalTime", 0), ("AvgTime", 0)]


def metric_global(name):
    return Metric(start=0)


def metric_localcontext(name):
    return contextlib.nullcontext(Metric(start=len(_recipes)))
