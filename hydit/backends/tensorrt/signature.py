"""The inputs and outputs of one engine."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from hydit.components.vae import PLAIN, VaeDecoder
from hydit.request.sizes import Size
from hydit.stages.block import Block
from hydit.stages.layers import Weights
from hydit.stages.stage import MATMUL, WEIGHT, DiT, Port, Sizes, Stage, weight_ports


@dataclass(frozen=True)
class Signature:
    """A stage with definite types and sizes."""

    stage: Stage
    inputs: tuple[Port, ...]
    weights: tuple[Port, ...]
    outputs: tuple[Port, ...]
    source: str = ""
    """Whatever else decides the graph, where another library defines it."""

    @classmethod
    def of(cls, stage: Stage, sizes: Sizes, weights: Weights) -> "Signature":
        used = stage.select(weights)
        inputs = tuple(port.settled(sizes, used) for port in stage.inputs)
        outputs = tuple(port.settled(sizes, used) for port in stage.outputs)
        return cls(stage, inputs, weight_ports(used), outputs)

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.weights + self.outputs

    def meta_weights(self) -> Weights:
        return {port.name: torch.empty(port.at({}), dtype=port.dtype, device="meta") for port in self.weights}


class EngineCall(NamedTuple):
    signature: Signature
    stream: str = "seq_len"
    """The size of a `StepShape` that is the engine's `seq_len` in this call."""


def _engine_calls(stage: Stage, sizes: Sizes, weights: Weights, attention: str) -> list[EngineCall]:
    if isinstance(stage, Block):
        return [
            EngineCall(Signature.of(MATMUL, sizes, {WEIGHT: matrix}), stream)
            for layer in stage.linears
            for stream in layer.streams
            for matrix in layer.slices(layer.tensor(weights))
        ]
    parts = stage.forms[attention].stages if attention in stage.forms else [stage]
    return [EngineCall(Signature.of(part, sizes, weights)) for part in parts]


def engine_calls(dit: DiT, *attentions: str, calls: Iterable[tuple[Stage, Weights]] = ()) -> list[EngineCall]:
    """Return those of a step, or of some of its `calls`, with these values of --trt-attention other than "auto"."""
    found = []
    for stage, weights in calls or dit.calls():
        for attention in attentions:
            found += _engine_calls(stage, dit.sizes, weights, attention)
    return list(dict.fromkeys(found))


def signatures(dit: DiT, *attentions: str) -> list[Signature]:
    return list(dict.fromkeys(call.signature for call in engine_calls(dit, *attentions)))


def shared_calls(dit: DiT) -> list[EngineCall]:
    """Return those that every attention variant makes."""
    split = engine_calls(dit, "split")
    return [call for call in engine_calls(dit, "engine") if call in split]


_CONFIG_KEYS = (
    "act_fn",
    "block_out_channels",
    "down_block_types",
    "latent_channels",
    "layers_per_block",
    "norm_num_groups",
    "out_channels",
    "up_block_types",
)


def decoder_source(config: Mapping[str, Any]) -> str:
    """Return all that decides the graph. `config` is a loaded VAE's, or its config.json."""
    shape = {key: config.get(key) for key in _CONFIG_KEYS}
    shape["block_out_channels"] = config.get("decoder_block_out_channels") or shape["block_out_channels"]
    shape["mid_block_add_attention"] = config.get("mid_block_add_attention", True)
    shape["use_post_quant_conv"] = config.get("use_post_quant_conv", True)
    return json.dumps({"diffusers": version("diffusers"), "config": shape})


def meta_vae(source: str, dtype: torch.dtype) -> VaeDecoder:
    from diffusers import AutoencoderKL

    with torch.device("meta"):
        model = AutoencoderKL(**json.loads(source)["config"]).eval()
        return VaeDecoder(model, PLAIN._replace(channels=model.config.latent_channels)).to(dtype)


def decoder_signature(vae: VaeDecoder, size: Size) -> Signature:
    stage = vae.stage(size)
    return Signature(stage, stage.inputs, weight_ports(vae.state_dict()), stage.outputs, decoder_source(vae.config))
