"""Says how a drafting head would have guessed each token of a passage, as its first draft and as each later one."""

from __future__ import annotations

from typing import Any

import torch

from vllm_conformance.core.traffic import Floats
from vllm_conformance.models.child.drafters import last_norm
from vllm_conformance.reference.protocol import Passage


def leads(target: Any, head: Any, passage: Passage, drafts: int) -> Floats:
    """By output token and draft: how far its logit lies above every other. A draft counts only after right ones."""
    tokens = torch.tensor([passage.prompt + passage.output + (0,) * (drafts + 1)])
    count = len(passage.prompt) + len(passage.output)
    embeddings, slots = target.get_input_embeddings()(tokens), torch.arange(count)
    states, by_draft = [head.first_state(*_hidden_states(target, tokens[:, :count]))], []
    for draft in range(drafts):
        # One row of slots for each draft so far. Slot t of a row reads the token after position t + draft.
        rows = range(draft + 1)
        inputs = torch.cat([embeddings[:, row + 1 : row + 1 + count] for row in rows], 1)
        positions = torch.cat([slots + row for row in rows])[None]
        mask = _mask(count, draft + 1).to(inputs.dtype)
        state, logits = head(inputs, torch.cat(states, 1), positions, mask, target.get_output_embeddings())
        states.append(state[:, -count:])
        lead = _lead(logits[0, -count:].float(), tokens[0, draft + 2 : draft + 2 + count])
        # A draft that would start before the prompt's first token is never made.
        by_draft.append(lead[(torch.arange(len(passage.prompt), count) - 2 - draft).clamp_min(0)])
    result: Floats = torch.stack(by_draft, 1).numpy()
    return result


def _hidden_states(target: Any, tokens: Any) -> tuple[Any, Any, Any]:
    around_norm: list[Any] = []
    with last_norm(target).register_forward_hook(lambda _, inputs, output: around_norm.extend([inputs[0], output])):
        layer_inputs = target(tokens, use_cache=False, output_hidden_states=True).hidden_states
    return layer_inputs, around_norm[0], around_norm[1]


def _mask(count: int, rows: int) -> Any:
    """A slot sees the first row up to its own place, and that place alone in the later rows up to its own."""
    row, slot = torch.arange(rows).repeat_interleave(count), torch.arange(count).repeat(rows)
    sees = torch.where(row == 0, slot <= slot[:, None], (slot == slot[:, None]) & (row <= row[:, None]))
    return torch.where(sees, 0.0, -torch.inf)[None, None]


def _lead(logits: Any, tokens: Any) -> Any:
    own = logits.gather(1, tokens[:, None])[:, 0]
    return own - logits.scatter(1, tokens[:, None], -torch.inf).amax(1)
