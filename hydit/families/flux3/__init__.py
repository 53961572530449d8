"""Black Forest Labs' FLUX 3 Klein, which also edits pictures: what it takes, its defaults, and the way in here."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.layout import SCHEDULER, Layout, Shapes, tensor_names
from hydit.families.common import (
    FLUX2_VAE,
    PROMPTS,
    QWEN3_VL,
    SIZES,
    ComfyuiFiles,
    Config,
    FlowFamily,
    flow_features,
    flux2_vae_config,
)
from hydit.messages import Message
from hydit.request.features import Defaults, Editing, Features
from hydit.request.request import Job
from hydit.request.sizes import token_count

MODELS = {
    "flux-3-image-klein": "black-forest-labs/flux-3-image-klein",
    "flux-3-image-klein-base": "black-forest-labs/flux-3-image-klein-base",
}
HIDDEN_LAYERS = tuple(range(4, 33, 4))
"""The DiT takes these of the encoder's hidden states, side by side."""
TEXT_MULTIPLE = 80
"""A prompt is padded to a multiple of this, and that padding is attended to."""
TEXT_LENGTHS = (80, 160, 800, 1920, 4160)
"""Its rewriter writes at most 3584 tokens."""
SHIFT = 6.93
EDITING = Editing(leads=0, enlarges=False, min_side=64, max_ratio=8, lone_areas=4)
BASE = Defaults(50, guidance=3.5, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES, editing=EDITING)
DISTILLED = replace(BASE, steps=16, guidance=1.0, is_distilled=True)
_SHARED = flow_features("FLUX 3 Klein", without_fp16=Message("it was trained in bf16, which has more range"))


def is_flow_map(tensors: Collection[str]) -> bool:
    """The distilled model also takes the timestep that a step leads to."""
    return any("ref_time_in." in name or "target_timestep_embedder." in name for name in tensors)


class Flux3Family(FlowFamily):
    name = _SHARED.title
    licence = (
        "FLUX 3 Klein's weights are under Black Forest Labs' Kommunity licence, which limits commercial use. Read and "
        f"accept it before you use them: https://huggingface.co/{MODELS['flux-3-image-klein']}"
    )
    features = replace(_SHARED, fields=_SHARED.fields | {"edit"})
    defaults = DISTILLED
    layouts = (Layout(encoders=("text_encoder",), tokenizers={"tokenizer": "tokenizer.json"}),)
    models = MODELS
    stock_pipeline = "Flux3ModularPipeline"
    stock_loader = f"{__name__}.diffusers_models:StockPipeline"
    checkpoint_class = f"{__name__}.dit:Flux3Checkpoint"
    vae = FLUX2_VAE
    encoder_type = QWEN3_VL
    comfyui_files = ComfyuiFiles(("qwen3vl_4b",), "flux2-vae")
    text_inputs = ("txt_in.weight", "context_embedder.weight")
    hidden_states = len(HIDDEN_LAYERS)
    released_blocks = MappingProxyType({2560: {"num_layers": 5, "num_single_layers": 28}})

    def vae_config_of(self, shapes: Shapes) -> Config:
        return flux2_vae_config(shapes)

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        return {SCHEDULER: {"shift": SHIFT}}

    def releases_like(self, dit: Path) -> list[str]:
        distilled, base = MODELS
        return [distilled if is_flow_map(tensor_names(dit)) else base]

    def features_of(self, files: ModelFolder) -> Features:
        """A flow map predicts the mean velocity of a whole step, which no other sampler expects."""
        if not is_flow_map(tensor_names(files.dit)):
            return self.features
        return replace(self.features, title=Message("The distilled FLUX 3 Klein"), samplers=("euler",))

    def defaults_of(self, files: ModelFolder) -> Defaults:
        return DISTILLED if is_flow_map(tensor_names(files.dit)) else BASE

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        """A modular pipeline need not have a scheduler's config."""
        return self.described_by(files).scheduler_config(is_flow_matching=True).schedule or {"shift": SHIFT}

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"negative_prompt": job.negative if job.guided else None}

    def reference_tokens(self, job: Job, defaults: Defaults) -> int:
        return sum(map(token_count, job.edited_sizes(defaults)))

    def prefix_tokens(self, job: Job) -> int:
        """A token is seldom shorter than three bytes."""
        tokens = max(len(prompt.encode()) for prompt in job.prompts) // 3
        return next((length for length in TEXT_LENGTHS[2:] if tokens <= length), TEXT_LENGTHS[-1])


FAMILY = Flux3Family()
