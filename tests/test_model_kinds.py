"""A checkpoint's kind decides its cases, and the oracle allows for routers and vectors no more than it must."""

import json

import numpy as np
import pytest

from vllm_conformance.core.errors import Nonconformance, UsageError
from vllm_conformance.core.pooling import Pooled, PoolingRequest
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.oracle.vectors import assert_vectors_match
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.reference.protocol import Score


def checkpoint(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(str(folder))


@pytest.mark.parametrize(
    ("config", "has", "lacks"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "parity.decode", "pooling.batch"),
        ({"architectures": ["LlamaForCausalLM"]}, "multimodal.embeddings", "multimodal.single"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization.parity", "pooling.batch"),
        (
            {"architectures": ["LlavaForConditionalGeneration"], "vision_config": {"a": 1}},
            "mode.images",
            "pooling.mode",
        ),
        ({"architectures": ["BertModel"]}, "pooling.batch", "parity.decode"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "pooling.chunked", "sampling.independence"),
    ],
)
def test_a_real_checkpoint_gets_the_cases_of_its_kind(tmp_path, config, has, lacks):
    planned = {case.requirement.id for case in plan(Selection("standard", ("cpu",), (checkpoint(tmp_path, **config),)))}
    assert (has in planned, lacks in planned) == (True, False)


def test_a_decoder_that_sentence_transformers_saved_is_a_pooling_model(tmp_path):
    (tmp_path / "modules.json").write_text("[]")
    assert checkpoint(tmp_path, architectures=["Qwen3ForCausalLM"]).kinds == {"pooling"}


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [("t5", "T5ForConditionalGeneration"), ("vit", "ViTForImageClassification"), ("bert", "BertForQuestionAnswering")],
)
def test_a_kind_that_the_suite_cannot_judge_gets_one_sentence(tmp_path, model_type, architecture):
    describing = pytest.importorskip("vllm_conformance.models.child.describing")
    model = checkpoint(tmp_path, model_type=model_type, architectures=[architecture])
    config = describing.transformers.AutoConfig.from_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"^the suite cannot judge .*, which is a {architecture}: it judges [^\\n]*$"):
        describing.describe(tmp_path, config, model)


@pytest.mark.parametrize(("head_size", "unaligned"), [(64, False), (80, True), (96, False), (112, True)])
def test_a_head_size_that_32_does_not_divide_is_a_trait(tmp_path, head_size, unaligned):
    describing = pytest.importorskip("vllm_conformance.models.child.describing")
    model = checkpoint(tmp_path, model_type="llama", architectures=["LlamaForCausalLM"], head_dim=head_size)
    config = describing.transformers.AutoConfig.from_pretrained(tmp_path)
    assert ("unaligned-heads" in describing.describe(tmp_path, config, model).traits) is unaligned


@pytest.mark.parametrize("size", [1, 128])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row, values: values, None),
        (lambda row, values: values * 1.05, "vectors differ"),
        (lambda row, values: values + 0.2 * (row == 7), "over request 7"),
        (lambda row, values: values * np.nan if row == 3 else values, "request 3 .* is not finite"),
        (lambda row, values: values[None], "has the shape"),
    ],
)
def test_vectors_may_have_the_noise_and_no_more(size, spoil, message):
    exact, noise, own = np.random.default_rng(0).standard_normal((3, 48, size))
    results = (Pooled(PoolingRequest((3,)), row, spoil(row, values)) for row, values in enumerate(exact + own / 100))
    judged = list(zip(results, map(Score, exact, exact + noise / 100), strict=True))
    if message:
        with pytest.raises(Nonconformance, match=message):
            assert_vectors_match(judged)
    else:
        assert assert_vectors_match(judged) is None


def test_only_a_near_tie_is_swapped_and_a_swap_is_no_rounding():
    torch = pytest.importorskip("torch")
    from vllm_conformance.reference.child.routing import AMONG_MORE, BETWEEN_TWO, Routing

    scores, routing = torch.tensor([[3.0, 1.0, 0.999, 0.0], [3.0, 1.0, 0.0, -1.0]]), Routing(share=1)
    with routing.exact():
        assert scores.topk(2).indices.tolist() == [[0, 1], [0, 1]]
    turned = scores + torch.tensor([0, 0, 0.002, 0])
    with routing.rounded():
        assert torch.topk(turned, 2).indices.tolist() == [[0, 1], [0, 1]]
    assert routing.nearly_ties(BETWEEN_TWO) and not routing.nearly_ties(AMONG_MORE)
    with routing.swapped(BETWEEN_TWO):
        assert scores.topk(2).indices.tolist() == [[0, 2], [0, 1]]


@pytest.mark.parametrize(
    ("scores", "count", "weighty"),
    [([3, 1, 0.999, 0.998, 0], 2, 3), ([1.001, 1, 0.999, 0], 2, 0), ([1, 0.999, 0.998], 1, 2)],
)
def test_where_three_experts_tie_the_allowance_is_that_of_the_weightiest(scores, count, weighty):
    torch = pytest.importorskip("torch")
    from vllm_conformance.reference.child.passes import Passes

    experts = torch.ones(len(scores), 1).index_fill(0, torch.tensor(weighty), 9)
    passes = Passes(None, None, 1.0, True, {})
    [score] = passes.score(lambda _: {0: experts[torch.tensor([scores]).topk(count).indices].sum(1).numpy()}).values()
    assert abs(score.swapped - score.exact).item() == 8
