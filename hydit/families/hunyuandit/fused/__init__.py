"""The block and the skip merge with every element-wise operation inside a larger kernel. See `stages`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.backends.fused.matmul import quantized_matmul
from hydit.families.hunyuandit.fused.norms import layer_norm, norm_and_rope_, quantize_output
from hydit.families.hunyuandit.stages.layers import Epilogue, HeadNorm, NormedAttention, input_format
from hydit.host.private_torch import linear_with_gelu
from hydit.stages.layers import Weights, attend, linear
from hydit.stages.quantization import FORMATS, OutputQuantization
from hydit.stages.stage import Outputs

_CLOSING = ("attn1.out_proj", "attn2.out_proj", "mlp.fc2")
_BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def quantized_linear(x: Tensor, w: Weights, name: str, output: OutputQuantization, **epilogue: Any) -> Tensor:
    """Do what `block_linear` does, for an x that is already in the layer's format."""
    scale, bias = Epilogue.of(w, name)
    return quantized_matmul(x, w[f"{name}.weight"], output, channel_scale=scale, bias=bias, **epilogue)


class _Branch:
    """One residual branch: a norm, an opening linear layer, some work of the caller's, and a closing one.

    In 16 bits the matmuls are cuBLAS's, which is faster there than Triton, and the closing one adds itself to the
    residual in place. So the first branch copies the residual, with all the block's closing biases in it.
    """

    def __init__(
        self, x: Tensor, w: Weights, norm: str, opening: str, closing: str, shift: Tensor | None = None
    ) -> None:
        self.w = w
        self.opening = opening
        self.closing = closing
        self.is_quantized = w[f"{opening}.weight"].dtype in FORMATS
        self.quantization = input_format(w, closing)
        to_come = _CLOSING[_CLOSING.index(closing) :]
        biases = [w[f"{layer}.bias"] for layer in to_come if w[f"{layer}.weight"].dtype not in FORMATS]
        added, ahead = (biases, []) if to_come == _CLOSING else ([], biases)
        into = input_format(w, opening)
        self.normed, self.residual = layer_norm(x, w, norm, into, shift=shift, added=added, ahead=ahead)

    def open(self) -> Tensor:
        if self.is_quantized:
            return quantized_linear(self.normed, self.w, self.opening, OutputQuantization(self.residual.dtype))
        return linear(self.normed, self.w, self.opening)

    def open_with_gelu(self) -> Tensor:
        if self.is_quantized:
            return quantized_linear(self.normed, self.w, self.opening, self.quantization, with_gelu=True)
        weight = self.w[f"{self.opening}.weight"]
        bias = self.w[f"{self.opening}.bias"]
        hidden = linear_with_gelu(self.normed.flatten(0, 1), weight, bias)
        return hidden.unflatten(0, self.normed.shape[:2])

    def close(self, hidden: Tensor) -> Tensor:
        if self.is_quantized:
            hidden = quantize_output(hidden, self.quantization)
            return quantized_linear(
                hidden, self.w, self.closing, OutputQuantization(self.residual.dtype), residual=self.residual
            )
        self.residual.flatten(0, 1).addmm_(hidden.flatten(0, 1), self.w[f"{self.closing}.weight"].T)
        return self.residual


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(_BY_SPEED, set_priority=True):
        return attend(q, k, v)


def fused_block(attention: NormedAttention | None, w: Weights, *inputs: Tensor) -> Outputs:
    """Run `block`. Given `attention`, one kernel does each attention with its norms and its quantisation."""
    x, c, cos, sin, text_k, text_v, *ip_kv = inputs
    heads = text_k.shape[2:]
    shift = linear(c, w, "default_modulation.1")
    branch = _Branch(x, w, "norm1", "attn1.Wqkv", "attn1.out_proj", shift)
    q, k, v = branch.open().unflatten(-1, (3, *heads)).unbind(2)
    if attention:
        query_norm = HeadNorm.of(w, "attn1.q_norm", cos, sin)
        key_norm = HeadNorm.of(w, "attn1.k_norm", cos, sin)
        x = branch.close(attention(q, k, v, query_norm, key_norm, branch.quantization))
    else:
        norm_and_rope_(q, w, "attn1.q_norm", cos, sin)
        norm_and_rope_(k, w, "attn1.k_norm", cos, sin)
        x = branch.close(_attend(q, k, v))

    branch = _Branch(x, w, "norm3", "attn2.q_proj", "attn2.out_proj")
    q = branch.open().unflatten(-1, heads)
    attend_to: Callable[..., Tensor] = partial(_attend, q)
    if attention:
        attend_to = partial(attention, q, query_norm=HeadNorm.of(w, "attn2.q_norm", cos, sin))
    else:
        norm_and_rope_(q, w, "attn2.q_norm", cos, sin)
    if ip_kv:
        attended = attend_to(text_k, text_v) + attend_to(*ip_kv)
    elif attention:
        attended = attend_to(text_k, text_v, quantization=branch.quantization)
    else:
        attended = attend_to(text_k, text_v)

    branch = _Branch(branch.close(attended), w, "norm2", "mlp.fc1", "mlp.fc2")
    return (branch.close(branch.open_with_gelu()),)


def fused_merge(_attention: NormedAttention | None, w: Weights, x: Tensor, skip: Tensor) -> Outputs:
    normed, _ = layer_norm(x, w, "skip_norm", OutputQuantization(x.dtype), right=skip)
    return (linear(normed, w, "skip_linear"),)
