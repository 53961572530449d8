"""Alibaba's first Qwen-Image and its editors: what they take, their defaults, and the way into this folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.layout import DIFFUSERS_DIT, MODEL_INDEX, SCHEDULER, Layout, Shapes, tensor_names
from hydit.errors import InputError
from hydit.families.common import (
    PROMPTS,
    QWEN2_VL,
    QWEN_IMAGE_VAE,
    SIZES,
    ComfyuiFiles,
    Config,
    FlowFamily,
    flow_features,
    frame_vae_config,
)
from hydit.families.common.file_names import stated_release, without_precision
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.request.features import Defaults, Features
from hydit.request.request import Job
from hydit.request.sizes import token_count

MODELS = {
    "qwen-image-2512": "Qwen/Qwen-Image-2512",
    "qwen-image": "Qwen/Qwen-Image",
    "qwen-image-edit-2511": "Qwen/Qwen-Image-Edit-2511",
    "qwen-image-edit-2509": "Qwen/Qwen-Image-Edit-2509",
}
EDIT_PIPELINE = "QwenImageEditPlusPipeline"
ZERO_COND_T = "__index_timestep_zero__"
"""ComfyUI's files of Edit-2511 have an empty tensor of this name."""
DIT_CONFIG = f"{DIFFUSERS_DIT}/config.json"
DRAWING = Defaults(50, guidance=4.0, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES)
EDITING = replace(DRAWING, step=32)
_LANDSCAPES = ((928, 1664), (1104, 1472), (1056, 1584))
_SHARED = flow_features("Qwen-Image 1", without_fp16=Message("its activations overflow there"))
_LAYOUT = Layout(encoders=("text_encoder",), tokenizers={"tokenizer": "vocab.json"}, required=(MODEL_INDEX,))


class QwenImage1Family(FlowFamily):
    name = _SHARED.title
    licence = f"Qwen-Image 1's weights are under Apache-2.0. See https://huggingface.co/{MODELS['qwen-image']}"
    features = replace(
        _SHARED,
        fields=_SHARED.fields | {"edit"},
        further_sizes=((1328, 1328), *_LANDSCAPES, *((width, height) for height, width in _LANDSCAPES)),
    )
    defaults = DRAWING
    layouts = (replace(_LAYOUT, optional=(*_LAYOUT.optional, "tokenizer/merges.txt")),)
    models = MODELS
    stock_pipeline = "QwenImagePipeline"
    stock_loader = f"{__name__}.diffusers_models:StockPipelines"
    checkpoint_class = f"{__name__}.dit:QwenImage1Checkpoint"
    vae = QWEN_IMAGE_VAE
    encoder_type = QWEN2_VL
    comfyui_files = ComfyuiFiles(("qwen_2.5_vl_7b",), "qwen_image_vae")
    text_inputs = ("txt_norm.weight",)
    released_blocks = MappingProxyType({3584: {"num_layers": 60}})

    def vae_config_of(self, shapes: Shapes) -> Config:
        return frame_vae_config(self.vae, shapes, colours=3)

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
        return {
            MODEL_INDEX: {"_class_name": EDIT_PIPELINE if "edit" in release else self.stock_pipeline},
            DIT_CONFIG: {"zero_cond_t": release.endswith("2511")},
            SCHEDULER: {"use_dynamic_shifting": True, **shifts},
        }

    def releases_like(self, dit: Path) -> list[str]:
        is_marked = any(name.endswith(ZERO_COND_T) for name in tensor_names(dit))
        return ["qwen-image-edit-2511"] if is_marked else list(MODELS)

    def require_runnable(self, dit: Path) -> None:
        if without_precision(dit) == "qwenimageedit":
            raise InputError(
                "{dit} is named as the first Qwen-Image-Edit, which hydit lacks; give qwen-image-edit-2511", dit=dit
            )

    def release_of(self, files: ModelFolder) -> str:
        """The two that do not edit are sampled alike, so either is what its DiT says it is."""
        if not self.is_editor(files):
            return "qwen-image" if stated_release(self, files.dit) == "qwen-image" else "qwen-image-2512"
        config = self.described_by(files).root / DIT_CONFIG
        is_2511 = config.is_file() and read_json(config).get("zero_cond_t")
        return "qwen-image-edit-2511" if is_2511 else "qwen-image-edit-2509"

    def is_editor(self, files: ModelFolder) -> bool:
        return read_json(self.described_by(files).root / MODEL_INDEX).get("_class_name") == EDIT_PIPELINE

    def features_of(self, files: ModelFolder) -> Features:
        if self.is_editor(files):
            return self.features
        return replace(self.features, title=Message("Qwen-Image 1, but for its editors,"), fields=_SHARED.fields)

    def defaults_of(self, files: ModelFolder) -> Defaults:
        return EDITING if self.is_editor(files) else DRAWING

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        return {**super().schedule_of(files), "terminal_is_dynamic": True}

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"true_cfg_scale": job.guidance}

    def reference_tokens(self, job: Job, defaults: Defaults) -> int:
        return sum(map(token_count, job.edited_sizes(defaults)))


FAMILY = QwenImage1Family()
