"""Alibaba's Z-Image, as Turbo and as the base model: what it takes, its defaults, and the way into this folder."""

from dataclasses import replace
from types import MappingProxyType

from hydit.catalog.configs import ModelFolder
from hydit.catalog.family import VaeKind
from hydit.catalog.layout import CARD, SCHEDULER, Layout, Shapes
from hydit.errors import InputError
from hydit.families.common import PROMPTS, QWEN3, SIZES, ComfyuiFiles, Config, FlowFamily, flow_features
from hydit.messages import Message
from hydit.request.features import Defaults

MODELS = {"z-image-turbo": "Tongyi-MAI/Z-Image-Turbo", "z-image": "Tongyi-MAI/Z-Image"}
TURBO = Defaults(8, guidance=1.0, sampler="euler", prompts=PROMPTS, negative="", sizes=SIZES, is_distilled=True)
BASE = replace(TURBO, steps=50, guidance=5.0, is_distilled=False)  # That is 4 in diffusers, which counts from 0.
TURBO_SHIFT = 3.0
_BY_SHIFT = {TURBO_SHIFT: "z-image-turbo", 6.0: "z-image"}
VAE_SETTINGS = {"use_quant_conv": False, "use_post_quant_conv": False, "scaling_factor": 0.3611, "shift_factor": 0.1159}
_DEFAULTS = {"z-image-turbo": TURBO, "z-image": BASE}


class ZImageFamily(FlowFamily):
    name = "Z-Image"
    licence = f"Z-Image's weights are under Apache-2.0. See https://huggingface.co/{MODELS['z-image-turbo']}"
    features = flow_features(name, without_fp16=Message("its activations overflow there"))
    defaults = TURBO
    layouts = (Layout(encoders=("text_encoder",), tokenizers={"tokenizer": "tokenizer.json"}),)
    models = MODELS
    stock_pipeline = "ZImagePipeline"
    checkpoint_class = f"{__name__}.dit:ZImageCheckpoint"
    vae = VaeKind(
        "AutoencoderKL",
        channels=16,
        has_engine=True,
        has_shift=True,
        lookalikes=("stable-diffusion-v3", "stable-diffusion-3"),
    )
    encoder_type = QWEN3
    comfyui_files = ComfyuiFiles(("qwen_3_4b",), "ae", other_vaes=r"sd[-_ ]?3|stable[-_ ]?diffusion")
    text_inputs = ("cap_embedder.0.weight",)
    released_blocks = MappingProxyType({2560: {"n_layers": 30, "n_refiner_layers": 2}})

    def vae_config_of(self, shapes: Shapes) -> Config:
        config = self.vae.config_of_shapes(shapes)
        if config["latent_channels"] != self.vae.channels or "quant_conv.weight" in shapes:
            raise ValueError(Message("it has other channels"))
        return config | VAE_SETTINGS

    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        return {SCHEDULER: {"shift": next(shift for shift, name in _BY_SHIFT.items() if name == release)}}

    def release_of(self, files: ModelFolder) -> str | None:
        """The two releases have the same tensors. Their names tell them apart, and so do their schedulers' shifts."""
        by_repository = {repository: name for name, repository in MODELS.items()}
        named = by_repository.get(self.described_by(files).card.repository or "")
        return named or _BY_SHIFT.get(self.schedule_of(files)["shift"])

    def defaults_of(self, files: ModelFolder) -> Defaults:
        defaults = _DEFAULTS.get(self.release_of(files) or "")
        if defaults is None and not {"steps", "guidance"} <= files.card.defaults.keys():
            raise InputError(
                "the scheduler in {root} has a shift of {shift}, so nothing says whether it is Turbo or the base "
                "model. {how_to_name}, or state its steps and guidance in {card}",
                root=self.described_by(files).root,
                shift=self.schedule_of(files)["shift"],
                how_to_name=self.how_to_name,
                card=files.root / CARD,
            )
        return defaults or TURBO


FAMILY = ZImageFamily()
