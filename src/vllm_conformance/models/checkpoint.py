"""What is known of a checkpoint once the reference has read it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

TEXT_ONLY = "generation without towers"
# In a checkpoint's folder, the plain weights that its quantised ones stand for.
DEQUANTIZED = "dequantized"


def files_of(folder: Path) -> list[Path]:
    return [*folder.iterdir(), *folder.glob(f"{DEQUANTIZED}/*")]


@dataclass(frozen=True)
class Checkpoint:
    path: str
    vocabulary: int
    eos: tuple[int, ...]
    max_length: int | None
    head_size: int | None
    window: int | None
    layer_types: tuple[str, ...]
    traits: frozenset[str]
    # Differs whenever the reference could score otherwise: by the files, the code or the CPU.
    scorer: str = ""
    # The name of its Task.
    task: str = "generation"
    # The length past which LongRoPE takes its long table; None for any other kind of position.
    rope_switch: int | None = None
    # Keys and values over all layers, as an estimate for sizing the cache.
    cache_values_per_token: int = 0
    heads: int = 0
    model_type: str = ""
    # How many tokens a recurrent layer takes at a time, if the configuration says.
    state_chunk: int = 1
    # Its `quant_method` or its compressed-tensors `format`, if it is quantised.
    quantization: str = ""
    has_dequantized: bool = False
    # One of POOLINGS, if it gives vectors.
    pooling: str = ""
    # Each token attends to later ones too, so a prompt can be neither split nor cached.
    bidirectional: bool = False
    # It tells a query from a document by an embedding of the segment.
    has_segments: bool = False
    padding: int | None = None
    # Its configuration names what a classifier's scores go through.
    own_activation: bool = False
    # The positions that its encoder computes for every request, however short the sound.
    encoder_length: int = 0
    has_soft_cap: bool = False

    @property
    def designs(self) -> list[str]:
        """What a fault may be confined to. A backend's declaration knows only the traits."""
        more = {"sliding-window": self.window, "soft-cap": self.has_soft_cap, self.quantization: self.quantization}
        return sorted(self.traits | {name for name, has in more.items() if has})
