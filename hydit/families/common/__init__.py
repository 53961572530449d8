"""What the flow-matching families with a Qwen encoder share. This module holds what needs no PyTorch."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from hydit.catalog.configs import Card, ModelFolder
from hydit.catalog.family import Family, SingleFile, VaeKind
from hydit.catalog.layout import Shapes, read_header
from hydit.errors import InputError
from hydit.families.common.file_names import stated_release
from hydit.families.common.qwen_configs import QWEN2_VL, QWEN3, QWEN3_VL, encoder_type
from hydit.messages import Message
from hydit.request.features import Features
from hydit.request.request import Job
from hydit.request.settings import Preset, Skipping
from hydit.request.sizes import MAX_SIDE, MIN_SIDE, PIXELS_PER_TOKEN
from hydit.request.table import FLOW_SAMPLERS, RequestFields
from hydit.weights.wan_vae import from_wan_names, has_wan_names

PROMPTS = (
    "a small cat asleep on a windowsill, photograph",
    "a portrait of an old fisherman in soft window light",
    "雨夜的城市街道，霓虹灯倒映在水面上",
    'a shop front with a painted sign that says "Fresh Bread"',
    "水墨画，江边的小船和远山，大片留白",
    "a snowy mountain range at sunrise above a pine forest",
)
_LANDSCAPES = ((896, 1152), (832, 1248), (736, 1280), (576, 1344), (864, 1536), (1152, 2048))
_PORTRAITS = tuple((width, height) for height, width in _LANDSCAPES)
SIZES = ((1024, 1024), (1280, 1280), (1536, 1536), (2048, 2048), *_LANDSCAPES, *_PORTRAITS)

SKIPPING = Skipping(share=0.52, least=21, from_steps=40, with_noisy_samplers=False)
"""`python -m demo.klein.measure skipping` measures it."""

FRAME_DECODER = f"{__name__}.frame_vae:FrameDecoder"
QWEN_IMAGE_VAE = VaeKind(
    "AutoencoderKLQwenImage",
    channels=16,
    has_engine=False,
    decode_values=900,
    encode_values=1500,
    decoder_class=FRAME_DECODER,
)
FLUX2_VAE = VaeKind(
    "AutoencoderKLFlux2",
    channels=32,
    has_engine=True,
    decoder_class=f"{__name__}.folded_vae:FoldedDecoder",
    patch=2,
    is_sampled=False,
)
_SINGLE_FILE = f"{__name__}.single_file"
ENCODER = "qwen"
"""Its key among the models that a LoRA changes."""

Config = dict[str, Any]


class ComfyuiFiles(NamedTuple):
    """The names of ComfyUI's own files for a family, without their precision and their ending."""

    text_encoders: tuple[str, ...]
    vae: str
    other_vaes: str = "(?!)"
    """A pattern for the names of VAEs that have the same shapes, and other latents."""


def frame_vae_config(kind: VaeKind, shapes: Shapes, colours: int) -> Config:
    """Return the config of one of Qwen-Image's VAEs. The class's defaults have the released means and deviations."""
    own = from_wan_names(shapes) if has_wan_names(shapes) else shapes
    if (own["decoder.conv_in.weight"][1], own["decoder.conv_out.weight"][0]) != (kind.channels, colours):
        raise ValueError(Message("it has other channels"))
    dim = own["encoder.conv_in.weight"][0]
    decoder_dim = own["decoder.norm_out.gamma"][0]
    wider = {"decoder_base_dim": decoder_dim} if decoder_dim != dim else {}
    return {"_class_name": kind.class_name, "base_dim": dim, **wider}


def flux2_vae_config(shapes: Shapes) -> Config:
    """Return the config of FLUX.2's VAE, whose decoder may be narrower than its encoder."""
    config = FLUX2_VAE.config_of_shapes(shapes)
    if config["latent_channels"] != FLUX2_VAE.channels or "bn.running_mean" not in shapes:
        raise ValueError(Message("it has other channels"))
    widths = config["block_out_channels"]
    narrowed = [width * shapes["decoder.conv_in.weight"][0] // widths[-1] for width in widths]
    return config | ({"decoder_block_out_channels": narrowed} if narrowed != widths else {})


def flow_features(title: str, without_fp16: str) -> Features:
    """Return the features that these families share. `without_fp16` is the reason for that."""
    lacking = {"control", "reference", "size_cond", "cache_interval", "edit"}
    return Features(
        title=title,
        fields=frozenset(field.name for field in fields(RequestFields)) - lacking,
        samplers=FLOW_SAMPLERS,
        precisions=("bf16", "int8", "fp32"),
        sides=range(MIN_SIDE, MAX_SIDE + 1, PIXELS_PER_TOKEN),
        presets={
            "exact": Preset(),
            "fast": Preset(skipping=SKIPPING),
            "turbo": Preset(eight_bit=True, skipping=SKIPPING),
        },
        older_presets={"exact": Preset(), "fast": Preset(), "turbo": Preset(eight_bit=True)},
        calibrates=False,
        has_int8_attention=True,
        reasons={"fp16": without_fp16, "fp8": Message("int8 is nearer to 16 bits, and needs no calibration")},
    )


class FlowFamily(Family):
    adapters = MappingProxyType({})
    packed = MappingProxyType({"text_encoder": "text_encoders.", "vae": "vae."})
    is_flow_matching = True
    encoder_type: str
    """QWEN3, QWEN3_VL or QWEN2_VL. The first two's language models have the same shapes."""
    comfyui_files: ComfyuiFiles
    text_inputs: tuple[str, ...]
    """How the name ends, in each naming, of a DiT's tensor whose last axis meets the encoder's states."""
    hidden_states = 1
    """How many of those states lie side by side on that axis."""
    released_blocks: Mapping[int, Mapping[str, int]]
    """The numbers of blocks in each release's config of the DiT, by the width of its encoder."""

    def __init__(self) -> None:
        classes = {QWEN3: "Qwen3Model", QWEN3_VL: "Qwen3VLModel", QWEN2_VL: "Qwen2_5_VLModel"}
        self.encoders = {ENCODER: classes[self.encoder_type]}

    @abstractmethod
    def vae_config_of(self, shapes: Shapes) -> Config:
        """Return the config of a VAE with these tensors. Raises a KeyError or a ValueError for another kind."""

    @abstractmethod
    def release_configs(self, release: str, dit: Shapes, encoder_layers: int) -> dict[str, Config]:
        """Return the scheduler's config, and any other that no tensor tells, by their paths in a model's folder."""

    def text_dim(self, dit: Shapes) -> int | None:
        """Return the width of the encoder that a DiT with these tensors takes."""
        inputs = (shape for name, shape in dit.items() if name.endswith(self.text_inputs))
        return next((shape[-1] // self.hidden_states for shape in inputs if shape), None)

    def releases_like(self, dit: Path) -> Sequence[str]:
        """Return those of its `models` that have this DiT's sizes."""
        return list(self.models)

    def release_of(self, files: ModelFolder) -> str | None:
        """Return which of its `models` a folder's configs describe, where there are several and they tell."""
        return None

    def require_component(self, folder: str, path: Path) -> None:
        super().require_component(folder, path)
        found = encoder_type(read_header(path))
        if folder in self.layouts[0].encoders and found not in (None, self.encoder_type):
            raise InputError(
                "{path} is not the text encoder that this model takes: it holds {found!r:.40}, and {family} takes "
                "{needed!r}; give its own",
                path=path,
                found=found,
                family=self.name,
                needed=self.encoder_type,
            )

    def require_release(self, files: ModelFolder) -> None:
        self.require_runnable(files.dit)
        name = None if files.own_dit else stated_release(self, files.dit)
        if name and self.release_of(files) not in (None, name):
            raise InputError(
                "{dit} says that it is {name}, which is sampled otherwise; give --model-root {name}",
                dit=files.dit,
                name=name,
            )

    def require_configs(self, files: ModelFolder) -> None:
        super().require_configs(files)
        self.require_release(files)

    @property
    def how_to_name(self) -> str:
        return Message("Give --model-root {models}, and the DiT as --dit-weight", models=" or ".join(self.models))

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"guidance_scale": max(job.guidance - 1, 0)}  # In diffusers it counts from 0.

    def described_by(self, files: ModelFolder) -> ModelFolder:
        """Return the model whose configs describe this DiT: that of its own folder, or else that of --model-root."""
        if files.own_dit or not super().schedule_of(files):
            return replace(files, own_dit=True)
        folder = files.dit.parent.parent
        return replace(files, root=folder, own_dit=True, card=Card.read(folder))

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        model = self.described_by(files)
        schedule = super().schedule_of(model)
        if not schedule:
            raise InputError(
                "{root} has no scheduler to say how it is sampled. {how_to_name}",
                root=model.root,
                how_to_name=self.how_to_name,
            )
        return schedule

    def folder_for_single_file(self, file: SingleFile, fetch: bool) -> Path:
        return import_module(_SINGLE_FILE).folder_for_single_file(self, file, fetch)

    def lacks(self, file: SingleFile) -> tuple[str, ...]:
        _, lacking = import_module(_SINGLE_FILE).find_components(self, file)
        return lacking

    def possible_releases(self, file: SingleFile) -> Sequence[str]:
        release = import_module(_SINGLE_FILE).release_of(self, file)
        return [release] if release else self.releases_like(file.path)
