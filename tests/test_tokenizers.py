"""The suite reads each kind of tokenizer as its own decoder does."""

import string

import numpy as np
import pytest
from running import cases, checks, suite

from vllm_conformance.oracle.text import is_text_of

transformers = pytest.importorskip("transformers")

from vllm_conformance.models.child import tokenizing  # noqa: E402


def sentencepiece_tokenizer():
    """Of the kind that Llama 2, Mistral and Gemma have: it falls back to bytes, and begins a text with a token."""
    letters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation]
    merges = [("▁", letter) for letter in string.ascii_letters] + [("e", "a")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *letters]
    return transformers.LlamaTokenizer(
        {name: token for token, name in enumerate(names)},
        merges,
        add_bos_token=True,
        chat_template="<s>{% for message in messages %}[INST] {{ message.content }} [/INST]{% endfor %}",
    )


@pytest.mark.parametrize(
    "tokenizer", [tokenizing.text_tokenizer(512, "it"), tokenizing.word_tokenizer(512)], ids=["text", "words"]
)
def test_a_vocabulary_spells_what_its_tokenizer_decodes(tokenizer):
    tokens = np.random.default_rng(0).integers(3, 511, 400).tolist()
    vocabulary = tokenizing.read_vocabulary(tokenizer, 512)
    assert vocabulary.text(tokens).strip() == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert len(set(vocabulary.pieces)) == 512
    assert not vocabulary.fallback


def test_whatever_byte_fallback_decodes_is_the_text_of_its_tokens():
    tokenizer = sentencepiece_tokenizer()
    vocabulary, first = tokenizing.read_vocabulary(tokenizer, len(tokenizer)), tokenizer.convert_tokens_to_ids("a")
    for drawn in np.random.default_rng(0).integers(len(tokenizer), size=(500, 5)).tolist():
        text = tokenizer.decode([first, *drawn], skip_special_tokens=True)
        assert is_text_of(text, [first, *drawn], vocabulary)
        assert not is_text_of(text[1:], [first, *drawn], vocabulary)


@pytest.mark.parametrize(
    ("names", "text", "right"),
    [
        ("a <0x0A> <0xE2>", "a\ufffd\ufffd", True),
        ("a <0x0A> <0xE2>", "a\n", True),
        ("a <0x0A> <0xE2>", "a", False),
        ("<0x4F> <0xFF> <0x71> b", "Ob", True),
        ("<0x4F> <0xFF> <0x71> b", "Oq", False),
        ("<0x4F> b <0xFF>", "b", False),
        ("<0xE2> <0x82> <0xAC>", "\ufffd\ufffd\ufffd", False),
    ],
)
def test_only_a_run_with_a_bad_byte_may_be_lost(names, text, right):
    tokenizer = sentencepiece_tokenizer()
    vocabulary = tokenizing.read_vocabulary(tokenizer, len(tokenizer))
    assert is_text_of(text, tokenizer.convert_tokens_to_ids(names.split()), vocabulary) is right


@pytest.mark.long
def test_a_server_with_byte_fallback_passes_but_for_its_doubled_first_token(tmp_path):
    tokenizer, model, report = sentencepiece_tokenizer(), tmp_path / "model", tmp_path / "report"
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    tokenizer.save_pretrained(model)
    chosen = checks("server.concurrent-chat", "server.beam-search-completions", "server.route-responses")
    result = suite("run", f"--model={model}", "--mode=eager", "--dtype=float32", *chosen, f"--report={report}")
    assert result.returncode == 0, result.stdout
    [failure] = (case for case in cases(report).values() if case["status"] != "pass")
    assert failure["message"].startswith("The route adds the tokenizer's special tokens")
