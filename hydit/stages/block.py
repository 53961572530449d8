"""A block that is written once, over `Ops`, and the ports that such blocks share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hydit.stages.layers import MASKED, Weights, attend
from hydit.stages.ops import Linear, Ops
from hydit.stages.quantization import INT8
from hydit.stages.stage import Attention, Outputs, Port, Runner, Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(Stage):
    """Its `function` takes `Ops` in the place of the weights. Its first input is hidden states."""

    linears: tuple[Linear, ...]

    @classmethod
    def of_one_stream(cls, function: Callable[..., Outputs], linears: tuple[Linear, ...], *text_ports: Port) -> "Block":
        """It has two residual branches. `text_ports` are the further arguments of `attend`."""
        x, *others = stream_ports("seq_len", branches=2)
        return cls("block", function, inputs=(x, *others, *text_ports), outputs=(x,), linears=linears)

    def __call__(
        self,
        weights: Weights,
        /,
        *inputs: Tensor,
        ops: Callable[..., object] = Ops,
        attention: Attention | None = None,
        run: Runner | None = None,
    ) -> Outputs:
        is_quantized = weights[f"{self.linears[0].name}.weight"].dtype == INT8.dtype
        return self.function(ops(weights, inputs[0].dtype, is_quantized, attention or attend, run), *inputs)


def stream_ports(stream: str, branches: int) -> tuple[Port, ...]:
    """Return a stream's hidden states, its packed `Modulation` for so many branches, and its RoPE's tables."""
    return (
        Port("x", ("batch", stream, "dim")),
        Port("modulation", ("batch", 3 * branches, "dim"), torch.float32, from_noise=lambda noise: 0.5 + noise / 4),
        Port("cos", ("batch", stream, "rope_dim"), torch.float32, from_noise=torch.cos),
        Port("sin", ("batch", stream, "rope_dim"), torch.float32, from_noise=torch.sin),
    )


def mask_port(length: str) -> Port:
    return Port("attn_mask", ("batch", length), torch.float32, from_noise=lambda noise: MASKED * (noise > 0))
