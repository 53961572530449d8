"""The inputs and outputs of one engine."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from hydit.components.vae import PLAIN, VaeDecoder
from hydit.request.sizes import Size
from hydit.stages.layers import Weights
from hydit.stages.stage import PRODUCT, WEIGHT, DiT, Port, Sizes, Stage, weight_ports

PORTABLE_ATTENTIONS = ("engine", "split")
"""The values of --trt-attention that run on every GPU."""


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


def _stages_for(stage: Stage, attention: str) -> Sequence[Stage]:
    if attention == "split" and stage.split:
        return stage.split
    if attention == "hopper" and stage.projections:
        return stage.projections.stages
    return [stage]


def stage_signatures(stage: Stage, sizes: Sizes, weights: Weights, attention: str) -> list[Signature]:
    """`attention` is a value of --trt-attention other than "auto"."""
    if attention == "fused" and stage.products:
        return [Signature.of(PRODUCT, sizes, {WEIGHT: matrix}) for matrix in stage.products(weights)]
    return [Signature.of(one, sizes, weights) for one in _stages_for(stage, attention)]


def signatures(dit: DiT, *attentions: str) -> list[Signature]:
    """Return one for each engine that a step of `dit` may call with these attentions, or the portable ones."""
    found = []
    for stage, weights in dit.calls():
        for attention in attentions or PORTABLE_ATTENTIONS:
            found += stage_signatures(stage, dit.sizes, weights, attention)
    return list(dict.fromkeys(found))


def shared_signatures(dit: DiT) -> list[Signature]:
    """Return the engines that every attention variant calls."""
    split = signatures(dit, "split")
    return [signature for signature in signatures(dit, "engine") if signature in split]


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
