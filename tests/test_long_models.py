"""In a lengthened model distant tokens matter, and the reference scores it in chunks. The reference alone proves it."""

import copy

import numpy as np
import pytest

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.traffic import LOGPROBS
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.oracle.assertions import AVERAGE_LIMIT
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.reference.protocol import Passage

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from vllm_conformance.models.child import checkpoints, configs  # noqa: E402
from vllm_conformance.reference.child import rounding  # noqa: E402
from vllm_conformance.reference.child.chunking import Chunker  # noqa: E402

TEXT_MODELS = [name for name, model in built_in_models().items() if not (model.kinds or model.moves_settings)]
TEXT_MODELS.remove("qwen3_moe-real-sizes")  # It is never lengthened, and is slow to build.
MEANT_FOR = sorted({case.model.name for case in plan(Selection("release", ("cpu",), checks=("context.decode",)))})
TOKENS = tuple(np.random.default_rng(0).integers(3, 511, 8192 + 128).tolist())
BLOCK = 128


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def lengthened(name, far=True):
    config = configs.build_config(built_in_models()[name].recipe)
    configs.lengthen(config, 8448)
    config._attn_implementation = config._experts_implementation = "eager"
    return checkpoints.build(config, 0, far).eval()


def cache_after(model, tokens):
    *_, (_, _, cache) = Chunker(model, lambda: None)._chunks(tokens, None)
    return cache


def over_noise(model, length, spoil):
    """The error of a decode after `length` tokens whose cache was spoilt, as a multiple of the noise of bfloat16."""

    def logprobs(of, cache):
        return of(torch.tensor([TOKENS[-BLOCK:]]), past_key_values=cache).logits[0].float().log_softmax(-1)

    cache, in_bf16 = cache_after(model, TOKENS[:length]), rounding.rounded_copy(model, torch.bfloat16)
    exact = logprobs(model, copy.deepcopy(cache))
    with rounding.AccumulateInFp32():
        rounded = logprobs(in_bf16, cache_after(in_bf16, TOKENS[:length]))
    spoilt = logprobs(model, spoil(cache))
    error, noise = ((each - exact).gather(-1, exact.topk(LOGPROBS).indices).norm() for each in (spoilt, rounded))
    return error / noise


def lose_a_block(cache):
    for layer in (layer for layer in cache.layers if getattr(layer, "keys", None) is not None):
        start = layer.keys.shape[-2] // 4
        layer.keys[..., start : start + BLOCK, :] = layer.values[..., start : start + BLOCK, :] = 0
    return cache


@pytest.mark.parametrize("length", [2048, pytest.param(8192, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", MEANT_FOR)
def test_one_distant_block_moves_a_decode_past_the_bound(name, length):
    assert over_noise(lengthened(name), length, lose_a_block) > AVERAGE_LIMIT


@pytest.mark.parametrize(("far", "remembers"), [(True, True), (False, False)])
def test_a_recurrent_state_keeps_what_came_a_thousand_tokens_ago(far, remembers):
    model = lengthened("granitemoehybrid-uncached", far)

    def forget_the_first_half(cache):
        for layer, shorter in zip(cache.layers, cache_after(model, TOKENS[1024:2048]).layers, strict=True):
            if getattr(layer, "keys", None) is None:
                layer.recurrent_states = shorter.recurrent_states
        return cache

    assert bool(over_noise(model, 2048, forget_the_first_half) > AVERAGE_LIMIT) is remembers


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in TEXT_MODELS if name not in ("whisper", "jamba")])
def test_chunks_and_branches_give_what_one_pass_gives(name):
    model, ids = lengthened(name), np.arange(299 * 2).reshape(299, 2) % 512
    passages = {
        0: Passage(TOKENS[:270], (5, 6)),
        1: Passage(TOKENS[:300], (7, 8, 9), ids),
        2: Passage(TOKENS[1:280], (4,)),
    }
    scored = list(Chunker(model, lambda: None).score(passages))
    assert sorted(row for row, *_ in scored) == [0, 1, 2]
    for row, output, prompt in scored:
        passage = passages[row]
        whole = model(torch.tensor([passage.prompt + passage.output[:-1]]), use_cache=False).logits[0]
        np.testing.assert_allclose(output, whole[len(passage.prompt) - 1 :], atol=2e-3)
        if row == 1:
            np.testing.assert_allclose(
                prompt, np.take_along_axis(whole[:299].log_softmax(-1).numpy(), ids, 1), atol=2e-3
            )


def test_a_model_that_loses_its_state_between_chunks_is_not_used_as_a_reference():
    model = lengthened("llama")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"past_key_values": None}), with_kwargs=True
    )
    with pytest.raises(SuiteError, match="cannot score this model in chunks"):
        Chunker(model, lambda: None).require_exact(TOKENS)


def test_the_largest_tensor_grows_with_the_length_and_not_with_its_square():
    class Largest(torch.overrides.TorchFunctionMode):
        values = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
            return result

    def largest(length):
        with Largest() as watch:
            list(Chunker(lengthened("llama"), lambda: None).score({0: Passage(TOKENS[: length + 1], (5,))}))
        return watch.values

    assert largest(2048) == 2 * largest(1024)


@pytest.mark.parametrize("name", {built_in_models()[name].recipe.model_type: name for name in TEXT_MODELS}.values())
def test_a_tiny_models_tokenizer_still_reads_text_once_transformers_has_loaded_it(tmp_path, name):
    config = configs.build_config(built_in_models()[name].recipe)
    config.save_pretrained(tmp_path)
    checkpoints._save_tokenizer(config, False, "it", False, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = tokenizer.decode([60, 70, 80])
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text != ""
