"""Alibaba's Qwen-Image 2.1, which also edits pictures: what it takes, its defaults, and the way into this folder."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.family import VaeKind
from hydit.catalog.layout import MODEL_INDEX, SCHEDULER, Layout, Shapes
from hydit.families.common import (
    FRAME_DECODER,
    PROMPTS,
    QWEN3_VL,
    SIZES,
    ComfyuiFiles,
    Config,
    FlowFamily,
    flow_features,
    frame_vae_config,
)
from hydit.families.common.qwen_configs import PROCESSOR
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.request.features import Defaults
from hydit.request.request import Job
from hydit.request.settings import FlowSchedule
from hydit.request.sizes import MAX_SIDE, MIN_SIDE, token_count

MODELS = {"qwen-image-2.1": "Qwen/Qwen-Image-2.1", "qwen-image-2.1-turbo": "Qwen/Qwen-Image-2.1-Turbo"}
_LANDSCAPES = ((1792, 2400), (1696, 2528), (1536, 2752))
TURBO_SIGMAS = (1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)
SIDE_STEP = 32
MAX_TEXT_TOKENS = 2048  # Each has 0.5 MB of keys and values.
TEXT_STEP = 512  # Tokens. Prompts within one such step share a plan of memory.
_SHARED = flow_features("Qwen-Image 2.1", without_fp16=Message("it was trained in bf16, which has more range"))


class QwenImageFamily(FlowFamily):
    name = _SHARED.title
    licence = (
        "Qwen-Image 2.1's weights are licensed for research only. Read the licence before you use them: "
        f"https://huggingface.co/{MODELS['qwen-image-2.1']}"
    )
    features = replace(
        _SHARED,
        fields=_SHARED.fields | {"edit"},
        sides=range(MIN_SIDE, MAX_SIDE + 1, SIDE_STEP),
        draws_alpha=True,
        further_sizes=(*_LANDSCAPES, *((width, height) for height, width in _LANDSCAPES)),
    )
    defaults = Defaults(40, guidance=1.0, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES, step=SIDE_STEP)
    layouts = (Layout(encoders=("text_encoder",), tokenizers={"processor": "tokenizer.json"}),)
    models = MODELS
    stock_pipeline = "QwenImage21Pipeline"
    checkpoint_class = f"{__name__}.dit:QwenImageCheckpoint"
    vae = VaeKind(
        "AutoencoderKLQwenImage21",
        channels=64,
        has_engine=False,
        decode_values=2150,
        encode_values=1200,
        decoder_class=FRAME_DECODER,
        scale=16,
    )
    encoder_type = QWEN3_VL
    comfyui_files = ComfyuiFiles(("qwen3vl_8b",), "qwen_image_2.1_vae")
    text_inputs = ("txt_in.text_norm.weight",)
    released_blocks = MappingProxyType({4096: {"num_layers": 32}})

    def vae_config_of(self, shapes: Shapes) -> Config:
        return frame_vae_config(self.vae, shapes, colours=4)

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        processor = {"processor/preprocessor_config.json": PROCESSOR}
        if release.endswith("turbo"):
            return processor | {MODEL_INDEX: {"sample_sigmas": TURBO_SIGMAS}, SCHEDULER: {"shift": 1.0}}
        shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
        return processor | {SCHEDULER: {"use_dynamic_shifting": True, **shifts}}

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"true_cfg_scale": job.guidance}

    def prefix_tokens(self, job: Job) -> int:
        """A token is seldom shorter than three bytes. Each picture to edit has the usual area."""
        text = min(max(len(prompt.encode()) for prompt in job.prompts) // 3, MAX_TEXT_TOKENS)
        return TEXT_STEP * (text // TEXT_STEP + 1) + len(job.edit) * token_count(self.defaults.sizes[0])

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        sigmas = self._sample_sigmas(files)
        return {**super().schedule_of(files), **({"sample_sigmas": sigmas} if sigmas else {})}

    def release_of(self, files: ModelFolder) -> str:
        return "qwen-image-2.1-turbo" if self._sample_sigmas(files) else "qwen-image-2.1"

    def defaults_of(self, files: ModelFolder) -> Defaults:
        sigmas = self._sample_sigmas(files)
        return replace(self.defaults, steps=len(sigmas), is_distilled=True) if sigmas else self.defaults

    def _sample_sigmas(self, files: ModelFolder) -> tuple[float, ...]:
        index = self.described_by(files).root / MODEL_INDEX
        listed = read_json(index).get("sample_sigmas") if index.is_file() else None
        return FlowSchedule(shift=1.0, sample_sigmas=listed or ()).sample_sigmas


FAMILY = QwenImageFamily()
