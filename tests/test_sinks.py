"""A later token that becomes an attention sink loosens the bound where it reaches, and nowhere else."""

import pytest

torch = pytest.importorskip("torch")

from vllm_conformance.reference.child.passes import Passes  # noqa: E402


@pytest.mark.parametrize(("position", "is_trained", "moved"), [(2, True, [2]), (0, True, None), (2, False, None)])
def test_only_a_later_sink_of_a_trained_model_gets_another_pass(position, is_trained, moved):
    layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Threshold(-1e9, 0)])

    def compute(model):
        states = torch.ones(1, 6, 4)
        states[0, position] = torch.tensor([1, 500, -3, 1])
        return {0: model[1](model[0](states))[0].numpy()}

    score = Passes(layers, layers, 1.0, False, {}, is_trained=is_trained).score(compute)[0]
    assert (None if score.swapped is None else (score.swapped != score.exact).any(1).nonzero()[0].tolist()) == moved
