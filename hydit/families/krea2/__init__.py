"""Krea 2, as Turbo and as Raw: what it takes, its defaults, and the way into this folder."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.layout import SCHEDULER, Layout, Shapes
from hydit.errors import InputError
from hydit.families.common import (
    PROMPTS,
    QWEN3_VL,
    QWEN_IMAGE_VAE,
    SIZES,
    ComfyuiFiles,
    Config,
    FlowFamily,
    flow_features,
    frame_vae_config,
)
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.request.features import Defaults

INDEX = "model_index.json"
MODELS = {"krea-2-turbo": "krea/Krea-2-Turbo", "krea-2-raw": "krea/Krea-2-Raw"}
TURBO = Defaults(8, guidance=1.0, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES, is_distilled=True)
RAW = replace(TURBO, steps=28, guidance=5.5, is_distilled=False)  # That is 4.5 in diffusers, which counts from 0.
_TURBO_SHIFT = 1.15  # Its exponent, whatever the picture's size.


class Krea2Family(FlowFamily):
    name = "Krea 2"
    licence = (
        "Krea 2's weights are under Krea's community licence, which is gated. It is said to hold only below a million "
        "dollars of revenue, and to require a content filter of a service, as --filter is. Read it before you use "
        f"them: https://huggingface.co/{MODELS['krea-2-turbo']}"
    )
    features = flow_features(name, without_fp16=Message("it was trained in bf16, which has more range"))
    asks_for_filter = True
    defaults = TURBO
    layouts = (Layout(encoders=("text_encoder",), tokenizers={"tokenizer": "tokenizer.json"}, required=(INDEX,)),)
    models = MODELS
    stock_pipeline = "Krea2Pipeline"
    checkpoint_class = f"{__name__}.dit:Krea2Checkpoint"
    vae = QWEN_IMAGE_VAE
    encoder_type = QWEN3_VL
    comfyui_files = ComfyuiFiles(("qwen3vl_4b",), "qwen_image_vae")
    text_inputs = ("txtmlp.0.scale", "txt_in.norm.weight")
    released_blocks = MappingProxyType({2560: {"num_layers": 28}})

    def vae_config_of(self, shapes: Shapes) -> Config:
        return frame_vae_config(self.vae, shapes, colours=3)

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        """The DiT reads evenly spaced layers of the encoder."""
        count = next(shape[-1] for name, shape in dit.items() if name.endswith("fusion.projector.weight"))
        spacing = max(encoder_layers // count, 1)
        layers = list(range(spacing - 1, encoder_layers, spacing))
        index = {"is_distilled": release == "krea-2-turbo", "text_encoder_select_layers": layers}
        return {INDEX: index, SCHEDULER: {"use_dynamic_shifting": True, "max_image_seq_len": 6400}}

    def release_of(self, files: ModelFolder) -> str:
        return "krea-2-turbo" if self._is_distilled(files) else "krea-2-raw"

    def defaults_of(self, files: ModelFolder) -> Defaults:
        return TURBO if self._is_distilled(files) else RAW

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        fixed = {"base_shift": _TURBO_SHIFT, "max_shift": _TURBO_SHIFT} if self._is_distilled(files) else {}
        return {**super().schedule_of(files), **fixed}

    def _is_distilled(self, files: ModelFolder) -> bool:
        model = self.described_by(files)
        index = read_json(model.root / INDEX)
        if "is_distilled" not in index and model.card.repository not in MODELS.values():
            raise InputError(
                "{root} has no is_distilled to tell Turbo from Raw. {how_to_name}",
                root=model.root / INDEX,
                how_to_name=self.how_to_name,
            )
        return bool(index.get("is_distilled", model.card.repository == MODELS["krea-2-turbo"]))


FAMILY = Krea2Family()
