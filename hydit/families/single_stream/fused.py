"""The block as products, with Triton kernels between them. In 16 bits its own products are cuBLAS's."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from hydit.backends.fused.matmul import project
from hydit.backends.fused.modulated import (
    Gate,
    ModulatedNorm,
    Product,
    Rows,
    add_branch,
    add_branch_and_norm,
    finished_heads,
    gated_rows,
    normed_rows,
)
from hydit.families.single_stream.stages import DOWN, GATE, OUT, QKV, SIGMOID, UP, epsilon_of, slices, split_qkv
from hydit.stages.eight_bit import ROTATION, OutputQuantization
from hydit.stages.layers import Weights, attend
from hydit.stages.stage import PRODUCT, WEIGHT, Outputs, Runner


def _linear(run_product: Runner | None, w: Weights, rows: Rows, name: str) -> Product:
    if run_product:
        parts = (run_product(PRODUCT, {WEIGHT: matrix}, rows.values)[0] for matrix in slices(w, name))
        return Product(tuple(parts), rows.token_scale, w.get(f"{name}.output_scale"))
    if rows.token_scale is not None:
        plain = OutputQuantization(w[ROTATION].dtype)
        return Product((project(rows.values, w, name, plain, token_scale=rows.token_scale),))
    return Product((F.linear(rows.values, w[f"{name}.weight"]),))


def _queries_keys_values(projected: Product, w: Weights, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    width = x.shape[-1]
    parts = split_qkv(projected.slices[0], width) if len(projected.slices) == 1 else projected.slices
    scales = [None] * 3 if projected.channel_scale is None else split_qkv(projected.channel_scale, width)
    norms = (w["attention.q_norm.weight"], w["attention.k_norm.weight"], None)
    return [
        finished_heads(Product((part,), projected.token_scale, scale), x.dtype, norm, cos, sin, epsilon_of(w))
        for part, scale, norm in zip(parts, scales, norms, strict=True)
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

    rows = normed_rows(x, first_norm, epsilon, rounded)
    attended = (attention or attend)(*_queries_keys_values(linear(rows, QKV), w, x, cos, sin), *others)
    gates = linear(rows, SIGMOID) if f"{SIGMOID}.weight" in w else None
    rows = gated_rows(Product((attended.contiguous(),)), gates, silu=False, rounded=rounded)
    del attended, gates

    x, rows = add_branch_and_norm(x, linear(rows, OUT), first_gate, second_norm, epsilon, rounded)
    rows = gated_rows(linear(rows, UP), linear(rows, GATE), silu=True, rounded=rounded)
    return (add_branch(x, linear(rows, DOWN), second_gate, epsilon),)
