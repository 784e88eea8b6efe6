"""Builds prompts of text and seeded images."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from vllm_conformance.core.traffic import Images, Request
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.engine.http.calls import Call
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.reference.protocol import Picture
from vllm_conformance.workloads.builder import Workloads

# Width and height: square, wide, tall, tiny, and multiples of no patch size.
SIZES = ((112, 112), (224, 56), (56, 168), (30, 30), (150, 97), (201, 215))


class Illustrating(Protocol):
    @property
    def vocabulary(self) -> Vocabulary: ...
    def picture(self, seed: int, width: int, height: int, upper_half: tuple[int, ...] = ()) -> Picture: ...
    def tokenize_with_images(self, pngs: Sequence[bytes], text: str) -> tuple[int, ...]: ...


class Pictures:
    def __init__(self, workloads: Workloads, reference: Illustrating) -> None:
        self._workloads, self._reference = workloads, reference

    def new(self, size: tuple[int, int] = SIZES[0]) -> Picture:
        return self._reference.picture(self._workloads.between(0, 2**31 - 1), *size)

    def text(self, count: int) -> tuple[int, ...]:
        """No special token, as some of those would announce an image."""
        pool = self._reference.vocabulary.whole_characters
        return tuple(pool[index] for index in self._workloads.random.integers(len(pool), size=count))

    def request(self, *parts: int | tuple[int, ...] | Picture, max_tokens: int = 12, **settings: Any) -> Request:
        """A part is a picture, some tokens, or the length of a new text."""
        prompt: tuple[int, ...] = ()
        marked: tuple[int, ...] = ()
        for part in (self.text(part) if isinstance(part, int) else part for part in parts):
            prompt += part.tokens if isinstance(part, Picture) else part
            marked += part.marker if isinstance(part, Picture) else part
        if len(prompt) + max_tokens > self._workloads.reach:
            raise ruled_out(Reason.SIZE, f"the check's images, which take {len(prompt)} tokens")
        pngs = tuple(part.png for part in parts if isinstance(part, Picture))
        images = Images(pngs, marked) if pngs else None
        return Request(prompt, max_tokens, images=images, **self._workloads.logprobs() | settings)

    def call(self, *shown: Picture, stream: bool = False) -> Call:
        pngs, text = tuple(picture.png for picture in shown), str(self._workloads.between(0, 10**9))
        urls = (f"data:image/png;base64,{base64.b64encode(png).decode()}" for png in pngs)
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
        prompt = self._reference.tokenize_with_images(pngs, text)
        request = Request(prompt, 12, images=Images(pngs, ()), **self._workloads.logprobs())
        return Call(request, "chat", stream, [{"role": "user", "content": content}])

    def on_backgrounds(self, *colours: tuple[int, int, int]) -> list[Call]:
        """One half-transparent image under one text, to be put on each colour. The reference gets it so."""
        seed = self._workloads.between(0, 2**31 - 1)
        sent, calls = self.call(self._reference.picture(seed, *SIZES[0], (128, 128, 128, 0))), []
        for colour in colours:
            seen = Images((self._reference.picture(seed, *SIZES[0], colour).png,), ())
            call = replace(sent, request=replace(sent.request, images=seen))
            calls.append(call.with_options(media_io_kwargs={"image": {"rgba_background_color": colour}}))
        return calls
