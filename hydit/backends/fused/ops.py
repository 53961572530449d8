"""A block's operations in Triton kernels. In 16 bits its own matmuls are cuBLAS's."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from hydit.backends.fused.matmul import quantized_matmul, swiglu_matmul
from hydit.backends.fused.token_kernels import activation_kernel, qk_norm_rope_kernel, residual_norm_kernel
from hydit.stages.block import (
    BySet,
    Linear,
    LinearInput,
    LinearOutput,
    Modulation,
    Norm,
    Ops,
    Projection,
    QkvLinear,
    Vector,
    qkv_dims,
)
from hydit.stages.quantization import INT8, OutputQuantization, group_size
from hydit.stages.stage import Outputs

WARP_CHANNELS = 1024
WIDE_CHUNK = 2048
HEADS_AT_ONCE = 32

_ABSENT = LinearOutput(())


class FusedOps(Ops):
    """The kernels take contiguous tensors, but for a modulation's."""

    def linear_input(self, x: Tensor) -> LinearInput:
        return self._activate(LinearOutput((x.contiguous(),)), None) if self.is_quantized else LinearInput(x)

    def linear(self, x: LinearInput, layer: Linear) -> LinearOutput:
        if self.run or not self.is_quantized:
            return super().linear(x, layer)
        y = quantized_matmul(
            x.values,
            layer.tensor(self.weights),
            OutputQuantization(self.dtype),
            token_scale=x.token_scale,
            channel_scale=layer.tensor(self.weights, "channel_scale"),
            bias=self._bias(layer),
        )
        return LinearOutput((y,))

    def norm_modulate(self, x: Tensor, norm: Norm, modulation: Modulation) -> LinearInput:
        return self.add_gated_norm_modulate(x, norm=norm, modulation=modulation)[1]

    def project_qkv(self, x: LinearInput, layer: QkvLinear, cos: Tensor, sin: Tensor) -> Outputs:
        return self._project(Projection(x, layer, cos, sin))

    def project_joined_qkv(self, streams: Sequence[Projection]) -> Outputs:
        """Each stream's heads are written straight to their place."""
        lengths = [stream.cos.shape[1] for stream in streams]
        batch, _, half = streams[0].cos.shape
        dims = qkv_dims(streams[0].layer.tensor(self.weights).shape)
        joined = [streams[0].cos.new_empty(batch, sum(lengths), dim, dtype=self.dtype) for dim in dims]
        for stream, *places in zip(streams, *(whole.split(lengths, dim=1) for whole in joined), strict=True):
            self._project(stream, places)
        return tuple(whole.unflatten(-1, (-1, 2 * half)) for whole in joined)

    def sigmoid_gate(self, x: Tensor, gate: LinearOutput) -> LinearInput:
        return self._activate(LinearOutput((x.contiguous(),)), "sigmoid", gate)

    def swiglu(self, x: LinearInput, gate: Linear, up: Linear, leading: Tensor | None = None) -> LinearInput:
        if leading is not None:
            leading = leading.contiguous()
            dims = (leading.shape[-1], len(up.tensor(self.weights)))
            if self.is_quantized and math.gcd(*dims) % group_size(sum(dims)):  # The kernel rotates each by itself.
                return super().swiglu(x, gate, up, leading)
        if self.run or x.token_scale is None or gate.has_bias or up.has_bias:
            gated = self.linear(x, gate)
            return self._activate(self.linear(x, up), "silu", gated, leading)
        gate_scale, up_scale = (layer.tensor(self.weights, "channel_scale") for layer in (gate, up))
        gate_weight, up_weight = (layer.tensor(self.weights) for layer in (gate, up))
        activated = swiglu_matmul(x.values, x.token_scale, gate_weight, gate_scale, up_weight, up_scale, self.dtype)
        return self._activate(LinearOutput((activated,)), None, leading=leading)

    def gelu(self, x: LinearInput, up: Linear) -> LinearInput:
        return self._activate(self.linear(x, up), "gelu")

    def add_gated(self, x: Tensor, branch: LinearOutput, gate: Vector, branch_norm: Norm | None = None) -> Tensor:
        return self.add_gated_norm_modulate(x, branch, gate, branch_norm=branch_norm)[0]

    def add_gated_norm_modulate(
        self,
        x: Tensor,
        branch: LinearOutput = _ABSENT,
        gate: Vector | None = None,
        norm: Norm | None = None,
        modulation: Modulation | None = None,
        branch_norm: Norm | None = None,
    ) -> tuple[Tensor, LinearInput]:
        """With no branch the sum is x, and with no `norm` the second result is the sum too."""
        batch, seq_len, dim = x.shape
        total = torch.empty_like(x) if branch.slices else x
        out = self._empty_input(x, dim) if norm else LinearInput(total)
        block = triton.next_power_of_2(dim)
        may_spill = branch.slices and out.token_scale is not None
        vectors = (gate, *(modulation or (None, None))[:2])
        gate_table, scale, shift = (vector.table if isinstance(vector, BySet) else vector for vector in vectors)
        residual_norm_kernel[seq_len, batch](
            x=x,
            branch=branch.slices[0] if branch.slices else None,
            token_scale=branch.token_scale,
            channel_scale=branch.channel_scale,
            bias=branch.bias,
            branch_weight=self._rms_weight(branch_norm),
            gate=gate_table,
            total=total,
            weight=self._rms_weight(norm),
            scale=scale,
            shift=shift,
            sets=next((vector.sets for vector in vectors if isinstance(vector, BySet)), None),
            out=out.values,
            out_scale=out.token_scale,
            seq_len=seq_len,
            GATE_STRIDE=None if gate_table is None else gate_table.stride(0),
            SCALE_STRIDE=None if scale is None else scale.stride(0),
            BRANCH_EPS=branch_norm and branch_norm.eps,
            EPS=norm and norm.eps,
            DIM=dim,
            BLOCK=block,
            GROUP_SIZE=group_size(dim),
            num_warps=max(block // WARP_CHANNELS, 1),
            maxnreg=128 if may_spill else None,
        )
        return total, out

    def _empty_input(self, like: Tensor, dim: int) -> LinearInput:
        batch, seq_len, _ = like.shape
        values = like.new_empty(batch, seq_len, dim, dtype=INT8.dtype if self.is_quantized else self.dtype)
        token_scale = like.new_empty(batch, seq_len, 1, dtype=torch.float32) if self.is_quantized else None
        return LinearInput(values, token_scale)

    def _rms_weight(self, norm: Norm | None) -> Tensor | None:
        return self.weights[norm.rms_weight] if norm and norm.rms_weight else None

    def _activate(
        self, x: LinearOutput, activation: str | None, gate: LinearOutput = _ABSENT, leading: Tensor | None = None
    ) -> LinearInput:
        """Return the activation of x, or x times that of a `gate`. Where it can be, that is done in place."""
        first = x.slices[0]
        batch, seq_len, slice_dim = first.shape
        leading_dim = 0 if leading is None else leading.shape[-1]
        dim = leading_dim + len(x.slices) * slice_dim
        out = self._empty_input(first, dim) if self.is_quantized or dim > slice_dim else LinearInput(first)
        chunk = WIDE_CHUNK if slice_dim % WIDE_CHUNK == 0 else WIDE_CHUNK // 2
        activation_kernel[batch * seq_len,](
            leading=leading,
            slices=x.slices,
            token_scale=x.token_scale,
            channel_scale=x.channel_scale,
            bias=x.bias,
            gate_slices=gate.slices or None,
            gate_token_scale=gate.token_scale,
            gate_channel_scale=gate.channel_scale,
            gate_bias=gate.bias,
            out=out.values,
            out_scale=out.token_scale,
            DIM=dim,
            LEADING=leading_dim,
            SLICE=slice_dim,
            CHUNK=chunk,
            ACTIVATION=activation,
            GROUP_SIZE=group_size(dim),
            num_warps=chunk // 256,
        )
        return out

    def _project(self, stream: Projection, places: Sequence[Tensor] | None = None) -> Outputs:
        """Write q, k and v to their `places`, each [batch, seq_len, dim], or else finish them where they are."""
        x, layer, cos, sin = stream
        projected = self.linear(x, layer)
        dims = qkv_dims(layer.tensor(self.weights).shape)
        parts = projected.slices if self.run else projected.slices[0].split(dims, dim=-1)
        outs = places or [part.view(self.dtype) for part in parts]
        norms = (layer.q_norm, layer.k_norm, None)
        starts = (0, dims[0], dims[0] + dims[1])
        batch, seq_len, half = cos.shape
        for part, out, norm, start in zip(parts, outs, norms, starts, strict=True):
            heads = part.shape[-1] // (2 * half)
            if places or norm or projected.token_scale is not None or projected.bias is not None:
                qk_norm_rope_kernel[seq_len, triton.cdiv(heads, HEADS_AT_ONCE), batch](
                    x=part,
                    token_scale=projected.token_scale,
                    channel_scale=projected.channel_scale,
                    bias=projected.bias,
                    weight=self._rms_weight(norm),
                    cos=cos,
                    sin=sin,
                    out=out,
                    start=start,
                    out_seq_len=out.stride(0) // out.stride(1),
                    TOKEN_STRIDE=part.stride(1),
                    OUT_STRIDE=out.stride(1),
                    HEADS=heads,
                    BLOCK=HEADS_AT_ONCE,
                    HALF=half,
                    EPS=norm and norm.eps,
                )
        return tuple(out.unflatten(-1, (-1, 2 * half)) for out in outs)
