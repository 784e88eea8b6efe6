"""A tokenizer as plain data, so that text can be judged where Transformers is not imported."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Vocabulary:
    # The bytes that each token adds to a text. A model may have more rows than its tokenizer has tokens.
    pieces: tuple[bytes, ...]
    specials: frozenset[int]
    eos: int | None
    has_chat_template: bool
    # SentencePiece's tokens for single bytes, which spell what its other tokens cannot.
    fallback: frozenset[int] = frozenset()

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """The token of each piece, special tokens apart."""
        return {piece: token for token, piece in enumerate(self.pieces) if piece and token not in self.specials}

    @cached_property
    def by_first_byte(self) -> dict[bytes, list[int]]:
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if piece and token not in self.specials:
                tokens.setdefault(piece[:1], []).append(token)
        return tokens

    @cached_property
    def whole_characters(self) -> tuple[int, ...]:
        """The tokens that are printable text by themselves."""
        texts = ((piece.decode(errors="replace"), token) for piece, token in self.ids.items())
        return tuple(token for text, token in texts if text.isprintable() and "\ufffd" not in text)

    @property
    def spells_any_text(self) -> bool:
        """Real tokenizers may lack the bytes past 0xF0, which begin no letter, digit or emoji."""
        return all(bytes([byte]) in self.ids for byte in (*b"\t\n", *range(0x20, 0xC0), *range(0xC2, 0xF1)))

    def spelling(self, text: str) -> tuple[int, ...]:
        """A token for each byte."""
        return tuple(self.ids[bytes([byte])] for byte in text.encode())

    def raw(self, tokens: Iterable[int], skip_specials: bool = True) -> bytes:
        return b"".join(self.pieces[token] for token in tokens if not (skip_specials and token in self.specials))

    def text(self, tokens: Iterable[int], skip_specials: bool = True) -> str:
        return self.raw(tokens, skip_specials).decode(errors="replace")
