"""The two tokenizers of tiny models, and the reading of any tokenizer into a Vocabulary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, count, islice, product
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from vllm_conformance.models.vocabulary import Vocabulary

BYTE_AS_LETTER: dict[int, str] = bytes_to_unicode()
SPECIALS = ("<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>")
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Tokens that straddle the parts of a JSON document, and that end inside a character, as real ones do.
STRADDLING = ('{"', '":', '":"', '",', '","', '"}', '"]', '["', "},", "],", "10", "25", "99", ".5", "é", "€")
LETTERS = " etaoinshrdlcb"
FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


def word_tokenizer(size: int) -> Any:
    """Any sequence of tokens survives being written as text and read again."""
    words = {f"t{token:03}": token for token in range(size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="t000"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="t002")


def text_tokenizer(size: int, identity: str, adds_start: bool = False) -> Any:
    """Byte-level BPE with a chat template. Token 0 names the checkpoint, so that a server can say which it has."""
    specials = [f"<|{identity}|>", *SPECIALS]
    single = [*specials, *BYTE_AS_LETTER.values()]
    if size < len(single):
        return word_tokenizer(size)
    merges = [(word[:-1], word[-1]) for word in islice(_words(), size - len(single))]
    tokens = [*single, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    if adds_start:  # As many real ones do, though their template has that token too.
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", specials.index("<s>"))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def _words() -> Iterator[str]:
    """Each is an earlier one, or a byte, with one more byte."""
    stems = dict.fromkeys(word[:end] for word in map(str.encode, STRADDLING) for end in range(2, len(word) + 1))
    runs = (bytes(letters) for length in count(2) for letters in product(LETTERS.encode(), repeat=length))
    return ("".join(BYTE_AS_LETTER[byte] for byte in word) for word in chain(stems, runs))


def read_vocabulary(tokenizer: Any, size: int) -> Vocabulary:
    added = tokenizer.added_tokens_decoder
    byte_of = {letter: byte for byte, letter in BYTE_AS_LETTER.items()}
    byte_level = tokenizer.convert_tokens_to_string([BYTE_AS_LETTER[ord("\n")]]) == "\n"
    # Other tokenizers write a token's leading space only when some token comes before it.
    anchor = tokenizer.tokenize("a")[-1]
    lead = len(tokenizer.convert_tokens_to_string([anchor]))

    def piece(token: int, name: str | None) -> bytes:
        if name is None:
            return b""
        if byte_level:
            return name.encode() if token in added else bytes(byte_of[letter] for letter in name if letter in byte_of)
        if FALLBACK.fullmatch(name):
            return bytes.fromhex(name[3:5])
        return str(tokenizer.convert_tokens_to_string([anchor, name]))[lead:].encode()

    names = tokenizer.convert_ids_to_tokens(list(range(size)))
    return Vocabulary(
        tuple(piece(token, name) for token, name in enumerate(names)),
        frozenset(token for token, entry in added.items() if entry.special and token < size),
        tokenizer.eos_token_id,
        bool(tokenizer.chat_template),
        frozenset(token for token, name in enumerate(names) if not byte_level and FALLBACK.fullmatch(name or "")),
    )
