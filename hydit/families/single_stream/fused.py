"""The block as products, with Triton kernels between them. In 16 bits its own products are cuBLAS's."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from hydit.backends.fused.matmul import project
from hydit.backends.fused.modulated import (
    Gate,
    ModulatedNorm,
    Rows,
    add_branch,
    add_branch_and_norm,
    finished_heads,
    gated_rows,
    normed_rows,
)
from hydit.families.single_stream.stages import DOWN, GATE, OUT, PRODUCTS, QKV, SIGMOID, UP, epsilon_of, split_qkv
from hydit.stages.eight_bit import OutputQuantization
from hydit.stages.layers import Weights, attend
from hydit.stages.rotated import ROTATION
from hydit.stages.stage import Outputs, Runner


def _linear(run_product: Runner | None, w: Weights, rows: Rows, name: str) -> Rows:
    if run_product:
        (bare,) = run_product(PRODUCTS[name], w, rows.values)
        return Rows(bare, rows.token_scale, w.get(f"{name}.output_scale"))
    if rows.token_scale is not None:
        plain = OutputQuantization(w[ROTATION].dtype)
        return Rows(project(rows.values, w, name, plain, token_scale=rows.token_scale))
    return Rows(F.linear(rows.values, w[f"{name}.weight"]))


def _queries_keys_values(projected: Rows, w: Weights, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    values, token_scale, channel_scale = projected
    width = x.shape[-1]
    channel_scales = [None] * 3 if channel_scale is None else split_qkv(channel_scale, width)
    norms = (w["attention.q_norm.weight"], w["attention.k_norm.weight"], None)
    return [
        finished_heads(Rows(part, token_scale, scale), x.dtype, norm, cos, sin, epsilon_of(w))
        for part, scale, norm in zip(split_qkv(values, width), channel_scales, norms, strict=True)
    ]


def block(
    attention: Callable[..., Tensor] | None, w: Weights, *inputs: Tensor, run_product: Runner | None = None
) -> Outputs:
    """`attention` does what `attend` does."""
    x, modulation, cos, sin, *others = inputs
    linear = partial(_linear, run_product, w)
    rounded = ROTATION in w
    epsilon = epsilon_of(w)
    first_norm = ModulatedNorm(w.get("attention_norm1.weight"), modulation[:, 0], modulation[:, 1])
    first_gate = Gate(w.get("attention_norm2.weight"), modulation[:, 2])
    second_norm = ModulatedNorm(w.get("ffn_norm1.weight"), modulation[:, 3], modulation[:, 4])
    second_gate = Gate(w.get("ffn_norm2.weight"), modulation[:, 5])

    # Each step's result takes the name of the one before, which frees that.
    rows = normed_rows(x, first_norm, epsilon, rounded)
    attended = (attention or attend)(*_queries_keys_values(linear(rows, QKV), w, x, cos, sin), *others)
    gates = linear(rows, SIGMOID) if f"{SIGMOID}.weight" in w else None
    rows = linear(gated_rows(Rows(attended.contiguous()), gates, silu=False, rounded=rounded), OUT)
    del attended, gates

    x, rows = add_branch_and_norm(x, rows, first_gate, second_norm, epsilon, rounded)
    rows = gated_rows(linear(rows, UP), linear(rows, GATE), silu=True, rounded=rounded)
    return (add_branch(x, linear(rows, DOWN), second_gate, epsilon),)
