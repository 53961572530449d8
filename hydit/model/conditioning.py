"""The part of the DiT that depends on the prompt alone, and so runs once for each picture."""

from typing import NamedTuple

import torch
from torch import Tensor

from hydit.model.architecture import POOLER_HEADS
from hydit.model.dit import Conditioning, DiT
from hydit.model.layers import Weights, attend, linear, norm, perceptron, sinusoid


class Text(NamedTuple):
    """The encoders' last hidden states, and masks that are false at padding."""

    bert: Tensor
    bert_mask: Tensor
    t5: Tensor
    t5_mask: Tensor


def pool(w: Weights, t5: Tensor) -> Tensor:
    """The mean row attends over itself and all rows. Padding is not masked, as in training."""
    rows = torch.cat([t5.mean(dim=1, keepdim=True), t5], dim=1) + w["pooler.positional_embedding"]
    q, k, v = (
        linear(source, w, f"pooler.{name}_proj").unflatten(-1, (POOLER_HEADS, -1))
        for name, source in (("q", rows[:, :1]), ("k", rows), ("v", rows))
    )
    return linear(attend(q, k, v)[:, 0], w, "pooler.c_proj")


def condition(dit: DiT, text: Text, sizes: Tensor | None = None) -> Conditioning:
    """`sizes`, [batch, 6], is the size condition of v1.0 and v1.1. v1.2 ignores it."""
    w, arch = dit.weights, dit.arch
    bert, t5 = text.bert.to(dit.dtype), text.t5.to(dit.dtype)

    extra = pool(w, t5)
    if arch.style and sizes is not None:
        style = w["style_embedder.weight"].expand(len(extra), -1)
        extra = torch.cat([extra, sinusoid(sizes).flatten(1).to(extra.dtype), style], dim=1)

    mask = torch.cat([text.bert_mask, text.t5_mask], dim=1).bool()[..., None]
    rows = torch.where(mask, torch.cat([bert, perceptron(t5, w, "mlp_t5")], dim=1), w["text_embedding_padding"])
    keys, values = (rows.new_empty(arch.depth, *rows.shape[:2], arch.heads, arch.head_size) for _ in range(2))
    for index, block in enumerate(dit.blocks):
        k, v = linear(rows, block, "attn2.kv_proj").unflatten(-1, (2, arch.heads, arch.head_size)).unbind(2)
        keys[index], values[index] = norm(k, block, "attn2.k_norm"), v
    return Conditioning(perceptron(extra, w, "extra_embedder"), keys, values)
