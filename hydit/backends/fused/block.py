"""The block and the skip merge with every element-wise operation inside a larger kernel. See `model.stages`."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.backends.fused.attention import attend_to_text, suits
from hydit.backends.fused.matmul import project
from hydit.backends.fused.norms import norm_heads_, norm_rows
from hydit.backends.fused.outlet import Outlet, to_outlet
from hydit.model.eight_bit import FORMATS
from hydit.model.layers import Weights, attend, linear
from hydit.model.stages import Outputs

_BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class _Branch:
    """One residual branch: a norm, an opening linear layer, some work of the caller's, and a closing one.

    In 16 bits the products are cuBLAS's, which is faster there than Triton.
    """

    def __init__(
        self, x: Tensor, w: Weights, norm: str, opening: str, closing: str, shift: Tensor | None = None
    ) -> None:
        self.w, self.opening, self.closing = w, opening, closing
        self.eight_bit = w[f"{opening}.weight"].dtype in FORMATS
        self.outlet = Outlet.into(w, closing)
        carry = None if self.eight_bit else w[f"{closing}.bias"]
        self.normed, self.stream = norm_rows(x, w, norm, Outlet.into(w, opening), shift=shift, carry=carry)

    def open(self) -> Tensor:
        if self.eight_bit:
            return project(self.normed, self.w, self.opening, Outlet(self.stream.dtype))
        return linear(self.normed, self.w, self.opening)

    def open_with_gelu(self) -> Tensor:
        if self.eight_bit:
            return project(self.normed, self.w, self.opening, self.outlet, gelu=True)
        weight, bias = self.w[f"{self.opening}.weight"], self.w[f"{self.opening}.bias"]
        hidden = torch._addmm_activation(bias, self.normed.flatten(0, 1), weight.T, use_gelu=True)
        return hidden.unflatten(0, self.normed.shape[:2])

    def close(self, hidden: Tensor) -> Tensor:
        if self.eight_bit:
            hidden = to_outlet(hidden, self.outlet)
            return project(hidden, self.w, self.closing, Outlet(self.stream.dtype), residual=self.stream)
        self.stream.flatten(0, 1).addmm_(hidden.flatten(0, 1), self.w[f"{self.closing}.weight"].T)
        return self.stream


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(_BY_SPEED, set_priority=True):
        return attend(q, k, v)


def block(
    w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor, text_k: Tensor, text_v: Tensor, *picture: Tensor
) -> Outputs:
    heads = text_k.shape[2:]
    branch = _Branch(x, w, "norm1", "attn1.Wqkv", "attn1.out_proj", shift=linear(c, w, "default_modulation.1"))
    q, k, v = branch.open().unflatten(-1, (3, *heads)).unbind(2)
    x = branch.close(
        _attend(norm_heads_(q, w, "attn1.q_norm", cos, sin), norm_heads_(k, w, "attn1.k_norm", cos, sin), v)
    )

    branch = _Branch(x, w, "norm3", "attn2.q_proj", "attn2.out_proj")
    q = norm_heads_(branch.open().unflatten(-1, heads), w, "attn2.q_norm", cos, sin)
    if picture:
        mixed = _attend(q, text_k, text_v) + _attend(q, *picture)
    else:
        mixed = attend_to_text(q, text_k, text_v, branch.outlet) if suits(q) else _attend(q, text_k, text_v)
    x = branch.close(mixed)

    branch = _Branch(x, w, "norm2", "mlp.fc1", "mlp.fc2")
    return (branch.close(branch.open_with_gelu()),)


def merge(w: Weights, x: Tensor, skip: Tensor) -> Outputs:
    normed, _ = norm_rows(x, w, "skip_norm", Outlet(x.dtype), right=skip)
    return (linear(normed, w, "skip_linear"),)
