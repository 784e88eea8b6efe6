"""What a speech model hears with a request. It follows from the prompt, so no check knows of it."""

from __future__ import annotations

import io
import wave
from collections.abc import Sequence

import numpy as np

from vllm_conformance.core.traffic import Floats

SAMPLING_RATE = 16000
NOTES = 10


def clip(prompt: Sequence[int]) -> Floats:
    """One second of random notes over faint noise."""
    random = np.random.default_rng(list(prompt))
    pitches = np.repeat(random.uniform(100, 7000, NOTES), SAMPLING_RATE // NOTES)
    notes = np.sin(2 * np.pi * pitches * np.arange(SAMPLING_RATE) / SAMPLING_RATE)
    samples: Floats = (notes / 2 + random.standard_normal(SAMPLING_RATE) / 100).astype(np.float32)
    return samples


def wav(prompt: Sequence[int]) -> bytes:
    """The clip as a file, in so many bits that it stays the same."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 4, SAMPLING_RATE, 0, "NONE", ""))
        sound.writeframes((clip(prompt).astype(np.float64) * 2**31).astype("<i4").tobytes())
    return file.getvalue()
