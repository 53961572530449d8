"""Black Forest Labs' FLUX.2 klein, which also edits pictures: what it takes, its defaults, and the way in here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.layout import MODEL_INDEX, SCHEDULER, Layout, Shapes, read_header
from hydit.errors import InputError
from hydit.families.common import (
    FLUX2_VAE,
    PROMPTS,
    QWEN3,
    SIZES,
    ComfyuiFiles,
    Config,
    FlowFamily,
    flow_features,
    flux2_vae_config,
)
from hydit.families.common.file_names import letters
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.request.features import Defaults, Editing
from hydit.request.request import Job
from hydit.request.sizes import token_count

MODELS = {
    "flux-2-klein-4b": "black-forest-labs/FLUX.2-klein-4B",
    "flux-2-klein-base-4b": "black-forest-labs/FLUX.2-klein-base-4B",
    "flux-2-klein-9b": "black-forest-labs/FLUX.2-klein-9B",
    "flux-2-klein-base-9b": "black-forest-labs/FLUX.2-klein-base-9B",
}
HIDDEN_LAYERS = (9, 18, 27)
"""The DiT takes these of the encoder's hidden states, side by side."""
TEXT_LENGTH = 512
EDITING = Editing(leads=0, enlarges=False, min_side=64, max_ratio=8)
BASE = Defaults(50, guidance=4.0, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES, editing=EDITING)
DISTILLED = replace(BASE, steps=4, guidance=1.0, is_distilled=True)
_WIDTH_OF_9B = 4096  # That of its encoder.
_SHARED = flow_features("FLUX.2 klein", without_fp16=Message("it was trained in bf16, which has more range"))


class KleinFamily(FlowFamily):
    name = _SHARED.title
    licence = (
        f"FLUX.2 klein 4B's weights are under Apache-2.0. See https://huggingface.co/{MODELS['flux-2-klein-4b']}\n"
        "The 9B's are under the FLUX Non-Commercial License. Read and accept it before you use them: "
        f"https://huggingface.co/{MODELS['flux-2-klein-9b']}"
    )
    features = replace(_SHARED, fields=_SHARED.fields | {"edit"})
    defaults = DISTILLED
    layouts = (Layout(encoders=("text_encoder",), tokenizers={"tokenizer": "tokenizer.json"}, required=(MODEL_INDEX,)),)
    models = MODELS
    larger_models = tuple(name for name in MODELS if name.endswith("9b"))
    stock_pipeline = "Flux2KleinPipeline"
    checkpoint_class = f"{__name__}.dit:KleinCheckpoint"
    vae = FLUX2_VAE
    encoder_type = QWEN3
    comfyui_files = ComfyuiFiles(("qwen_3_4b", "qwen_3_8b"), "flux2-vae")
    text_inputs = ("txt_in.weight", "context_embedder.weight")
    hidden_states = len(HIDDEN_LAYERS)
    released_blocks = MappingProxyType(
        {2560: {"num_layers": 5, "num_single_layers": 20}, _WIDTH_OF_9B: {"num_layers": 8, "num_single_layers": 24}}
    )

    def vae_config_of(self, shapes: Shapes) -> Config:
        return flux2_vae_config(shapes)

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        return {MODEL_INDEX: {"is_distilled": "base" not in release}, SCHEDULER: {"use_dynamic_shifting": True}}

    def releases_like(self, dit: Path) -> Sequence[str]:
        size = "9b" if self.text_dim(read_header(dit).shapes) == _WIDTH_OF_9B else "4b"
        return [name for name in MODELS if name.endswith(size)]

    def require_runnable(self, dit: Path) -> None:
        """The KV variant has the 9B's tensors, and was trained for another attention."""
        if "9bkv" in letters(dit.stem):
            raise InputError(
                "{dit} is named as the KV variant of FLUX.2 klein, which hydit lacks; give flux-2-klein-9b", dit=dit
            )

    def release_of(self, files: ModelFolder) -> str:
        distilled, base = self.releases_like(files.dit)
        return distilled if self._is_distilled(files) else base

    def defaults_of(self, files: ModelFolder) -> Defaults:
        return DISTILLED if self._is_distilled(files) else BASE

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        return {**super().schedule_of(files), "empirical_mu": True}

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"guidance_scale": job.guidance, "negative_prompt": None}

    def reference_tokens(self, job: Job, defaults: Defaults) -> int:
        return sum(map(token_count, job.edited_sizes(defaults)))

    def _is_distilled(self, files: ModelFolder) -> bool:
        """As in diffusers, a model that does not say so is not."""
        return bool(read_json(self.described_by(files).root / MODEL_INDEX).get("is_distilled"))


FAMILY = KleinFamily()
