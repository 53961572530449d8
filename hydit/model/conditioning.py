"""The part of the DiT that depends on the request alone, and so runs once for each picture."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import PICTURE_TOKENS, POOLER_HEADS
from hydit.model.dit import Conditioning, ControlNet, Network, patches_of
from hydit.model.layers import Weights, attend, linear, norm, perceptron, sinusoid

PROMPT_MATRICES = ("attn2.kv_proj.weight", "mlp_t5.0.weight", "mlp_t5.2.weight")
"""How the names end of the large weights that no step reads: 0.3 GB in all."""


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


def condition(dit: Network, text: Text, sizes: Tensor | None = None) -> Conditioning:
    """`sizes`, [batch, 6], is the size condition of v1.0 and v1.1. v1.2 ignores it."""
    w, arch = dit.weights, dit.arch
    bert, t5 = text.bert.to(dit.dtype), text.t5.to(dit.dtype)

    extra = pool(w, t5)
    if arch.style and sizes is not None:
        style = w["style_embedder.weight"].expand(len(extra), -1)
        extra = torch.cat([extra, sinusoid(sizes).flatten(1).to(extra.dtype), style], dim=1)

    mask = torch.cat([text.bert_mask, text.t5_mask], dim=1).bool()[..., None]
    rows = torch.where(mask, torch.cat([bert, perceptron(t5, w, "mlp_t5")], dim=1), w["text_embedding_padding"])
    return Conditioning(perceptron(extra, w, "extra_embedder"), *_keys_and_values(dit, rows))


def _keys_and_values(network: Network, rows: Tensor, suffix: str = "") -> tuple[Tensor, Tensor]:
    heads = (network.arch.heads, network.arch.head_size)
    keys, values = (rows.new_empty(len(network.blocks), *rows.shape[:2], *heads) for _ in range(2))
    for index, block in enumerate(network.blocks):
        k, v = linear(rows, block, f"attn2.kv_proj{suffix}").unflatten(-1, (2, *heads)).unbind(2)
        keys[index], values[index] = norm(k, block, f"attn2.k_norm{suffix}"), v
    return keys, values


def embed_hint(controlnet: ControlNet, latents: Tensor) -> Tensor:
    w, patches = controlnet.weights, patches_of(latents.to(controlnet.dtype))
    return linear(
        F.linear(patches, w["x_embedder.proj.weight"].flatten(1), w["x_embedder.proj.bias"]), w, "before_proj"
    )


def picture_context(adapter: Network, embeddings: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Keys and values for an IP-Adapter's attention. That is linear in its values, so they carry `scale`."""
    w, name = adapter.weights, "ip_adapter_img_norm_cond"
    spread = linear(embeddings.to(adapter.dtype), w, "ip_adapter_clip_len_trans_block")
    tokens = spread.unflatten(-1, (-1, PICTURE_TOKENS)).transpose(1, 2)
    rows = F.layer_norm(tokens, tokens.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], eps=1e-5)
    keys, values = _keys_and_values(adapter, rows, "_ip_adapter")
    return keys, values * scale
