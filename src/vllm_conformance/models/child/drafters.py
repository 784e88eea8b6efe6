"""Drafting heads for a tiny model, as EAGLE, EAGLE-3 and MTP define them.

Each passes the last token's embedding on to the output layer, and so often guesses a predictable model's next token.
The rest of it is random and strong enough to turn many guesses, so that a wrong input shows.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2

from vllm_conformance.models.child.weights import QUERY, QUERY_GAIN, WRITES_RESIDUAL, noise

HEAD_SIZE = 64
# The share of the output that comes from the model's hidden state, and from the head's own layer.
HIDDEN_GAIN, LAYER_GAIN = 0.25, 0.4
# The logit of a token that a head cannot draft. It is exact in every dtype.
NEVER = -64.0
# The inputs of these layers are what EAGLE-3 reads.
TAPPED_LAYERS = (0, 1, 2)


class DraftingHead(nn.Module):
    """`forward` gives the state for the next draft and the logits of this one."""

    def __init__(self, target: Any, config_class: Any, layer_class: Any, **settings: Any) -> None:
        super().__init__()
        theirs = target.config.get_text_config()
        self.width, heads = theirs.hidden_size, theirs.hidden_size // HEAD_SIZE
        shape = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": HEAD_SIZE}
        if not getattr(theirs, "kv_lora_rank", None):  # vLLM keeps both caches in blocks of one size.
            shape = {name: getattr(theirs, name, None) or usual for name, usual in shape.items()}
        self.config = config_class(
            vocab_size=theirs.vocab_size,
            hidden_size=self.width,
            intermediate_size=256,
            num_hidden_layers=1,
            max_position_embeddings=getattr(theirs, "max_position_embeddings", 1024),
            attn_implementation="eager",
            **shape | settings,
        )
        self.layer = layer_class(self.config, 0)
        self.rotary = modeling_llama.LlamaRotaryEmbedding(self.config)

    def norm(self) -> Any:
        return modeling_llama.LlamaRMSNorm(self.width, self.config.rms_norm_eps)

    def attended(self, residual: Any, inputs: Any, positions: Any, mask: Any) -> Any:
        angles = self.rotary(inputs, positions)
        state = residual + self.layer.self_attn(inputs, position_embeddings=angles, attention_mask=mask)[0]
        return state + self.layer.mlp(self.layer.post_attention_layernorm(state))

    def stored(self, layer_name: str) -> dict[str, Any]:
        return {name.replace("layer.", layer_name, 1): each.detach() for name, each in self.named_parameters()}

    def save(self, model_folder: Path, folder: Path) -> None:
        self.config.architectures = ["LlamaForCausalLM"]
        self.config.save_pretrained(folder)
        save_file(self.stored("layers.0."), folder / "model.safetensors", {"format": "pt"})


class Eagle(DraftingHead):
    def __init__(self, target: Any) -> None:
        super().__init__(target, transformers.LlamaConfig, modeling_llama.LlamaDecoderLayer)
        del self.layer.input_layernorm
        self.fc = nn.Linear(2 * self.width, self.width, bias=False)

    def aim(self, target: Any) -> None:
        size = target.get_input_embeddings().weight.square().mean().sqrt()
        self.fc.weight[:, : self.width] = torch.diag(_last_gains(target) / size)
        self.fc.weight[:, self.width :] *= HIDDEN_GAIN

    def first_state(self, layer_inputs: Any, before_norm: Any, after_norm: Any) -> Any:
        return after_norm

    def forward(self, embeddings: Any, state: Any, positions: Any, mask: Any, output_layer: Any) -> tuple[Any, Any]:
        joined = self.fc(torch.cat([embeddings, state], -1))
        state = self.attended(joined, joined, positions, mask)
        return state, output_layer(state)


class Eagle3(DraftingHead):
    """As real ones do, it drafts from a part of the vocabulary. It needs a key and a value for each head."""

    def __init__(self, target: Any) -> None:
        size = target.config.vocab_size
        self.tokens = [token for token in range(size) if token % 8 != 5]
        settings = {"draft_vocab_size": len(self.tokens), "eagle_aux_hidden_state_layer_ids": list(TAPPED_LAYERS)}
        # Without this, each draft's state would keep the one before it whole, and later drafts would seldom be right.
        settings["norm_before_residual"] = True
        super().__init__(target, transformers.LlamaConfig, modeling_llama.LlamaDecoderLayer, **settings)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(self.layer.self_attn, name, nn.Linear(2 * self.width, self.width, bias=False))
        self.layer.hidden_norm, self.last_norm = self.norm(), self.norm()
        self.fc = nn.Linear(len(TAPPED_LAYERS) * self.width, self.width, bias=False)
        self.lm_head = nn.Linear(self.width, len(self.tokens), bias=False)

    def aim(self, target: Any) -> None:
        """The embedding reaches the output through attention alone, so each token attends mostly to itself."""
        attention, same = self.layer.self_attn, torch.eye(self.width)
        for projection, gain in ((attention.q_proj, 1.1), (attention.k_proj, 1.1), (attention.v_proj, 1)):
            projection.weight /= 2
            projection.weight[:, : self.width] = gain * same / self.layer.input_layernorm.weight
        attention.o_proj.weight.copy_(same)
        self.layer.hidden_norm.weight *= HIDDEN_GAIN
        self.last_norm.weight.copy_(_last_gains(target))
        self.lm_head.weight.copy_(target.get_output_embeddings().weight[self.tokens])

    def first_state(self, layer_inputs: Any, before_norm: Any, after_norm: Any) -> Any:
        return self.fc(torch.cat([layer_inputs[index] for index in TAPPED_LAYERS], -1))

    def forward(self, embeddings: Any, state: Any, positions: Any, mask: Any, output_layer: Any) -> tuple[Any, Any]:
        state = self.layer.hidden_norm(state)
        inputs = torch.cat([self.layer.input_layernorm(embeddings), state], -1)
        state = self.attended(state, inputs, positions, mask)
        logits = state.new_full((*state.shape[:-1], self.config.vocab_size), NEVER)
        logits[..., self.tokens] = self.lm_head(self.last_norm(state))
        return state, logits

    def stored(self, layer_name: str) -> dict[str, Any]:
        tensors = {name.replace("last_norm", "norm"): each for name, each in super().stored("midlayer.").items()}
        return tensors | {"d2t": torch.tensor(self.tokens) - torch.arange(len(self.tokens))}


class Mtp(DraftingHead):
    """MiMo's, which is one more layer in the checkpoint of a Qwen2."""

    def __init__(self, target: Any) -> None:
        shared = {name: getattr(target.config, name) for name in ("rope_parameters", "rms_norm_eps")}
        super().__init__(target, transformers.Qwen2Config, modeling_qwen2.Qwen2DecoderLayer, **shared)
        self.layer.mlp = modeling_qwen2.Qwen2MLP(target.config)
        self.layer.token_layernorm, self.layer.hidden_layernorm = self.norm(), self.norm()
        self.layer.input_proj = nn.Linear(2 * self.width, self.width, bias=False)
        self.layer.final_layernorm = self.norm()

    def aim(self, target: Any) -> None:
        self.layer.input_proj.weight[:, : self.width] *= HIDDEN_GAIN
        self.layer.input_proj.weight[:, self.width :] = torch.diag(1 / self.layer.token_layernorm.weight)
        self.layer.final_layernorm.weight.copy_(_last_gains(target))

    def first_state(self, layer_inputs: Any, before_norm: Any, after_norm: Any) -> Any:
        return before_norm

    def forward(self, embeddings: Any, state: Any, positions: Any, mask: Any, output_layer: Any) -> tuple[Any, Any]:
        layer, embeddings = self.layer, embeddings * (positions > 0).unsqueeze(-1)
        joined = layer.input_proj(torch.cat([layer.hidden_layernorm(state), layer.token_layernorm(embeddings)], -1))
        state = layer.final_layernorm(self.attended(joined, layer.input_layernorm(joined), positions, mask))
        return state, output_layer(state)

    def save(self, model_folder: Path, folder: Path) -> None:
        shutil.copytree(model_folder, folder, dirs_exist_ok=True)
        tensors = load_file(model_folder / "model.safetensors") | self.stored("model.mtp_layers.0.")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        stated = json.loads((folder / "config.json").read_text())
        stated |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        (folder / "config.json").write_text(json.dumps(stated))


def last_norm(target: Any) -> Any:
    return [module for module in target.get_decoder().children() if "Norm" in type(module).__name__][-1]


def _last_gains(target: Any) -> Any:
    """What the model's last norm multiplies by, however it stores that."""
    width = target.get_input_embeddings().weight.shape[1]
    signs = (-1.0) ** torch.arange(width)
    return (last_norm(target)(signs) - last_norm(target)(-signs)) * signs / 2


@torch.no_grad()  # type: ignore[untyped-decorator]
def build_head(method: str, target: Any) -> Any:
    head = {"eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp}[method](target).eval()
    for name, weight in head.named_parameters():
        values = noise(0, f"{method} {name}", weight.shape)
        if weight.ndim == 1:
            weight.copy_(values / 8 + name.endswith(".weight"))
        else:
            gain = QUERY_GAIN if QUERY.search(name) else LAYER_GAIN if WRITES_RESIDUAL.search(name) else 1
            weight.copy_(values * gain / weight.shape[1] ** 0.5)
    head.aim(target)
    for weight in head.parameters():
        weight.copy_(weight.bfloat16())
    return head
