"""What the DiTs that join the text and the picture in one stream share. This module holds what needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from hydit.errors import InputError
from hydit.families.protocol import Family
from hydit.messages import Message, joined
from hydit.request.features import Features, Memory
from hydit.request.settings import Preset
from hydit.request.sizes import MAX_SIDE, MIN_SIDE, PIXELS_PER_TOKEN
from hydit.request.table import RequestFields
from hydit.weights.configs import Card

if TYPE_CHECKING:
    from hydit.models.locate import ModelFiles
    from hydit.request.request import Job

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


def stream_features(title: str, memory: Mapping[str, Memory], without_fp16: str) -> Features:
    """Return the features that these families share. `without_fp16` is the reason for that."""
    lacking = {"control", "reference", "size_cond", "cache_interval", "edit"}
    return Features(
        title=title,
        fields=frozenset(field.name for field in fields(RequestFields)) - lacking,
        samplers=("euler",),
        precisions=("bf16", "int8", "fp32"),
        sides=range(MIN_SIDE, MAX_SIDE + 1, PIXELS_PER_TOKEN),
        presets={"exact": Preset(), "fast": Preset(), "turbo": Preset(eight_bit=True)},
        memory=memory,
        calibrates=False,
        reasons={"fp16": without_fp16, "fp8": Message("int8 is nearer to 16 bits, and needs no calibration")},
    )


class StreamFamily(Family):
    encoders = MappingProxyType({})
    adapters = MappingProxyType({})
    packed = MappingProxyType({"text_encoder": "text_encoders.", "vae": "vae."})
    is_flow_matching = True

    @property
    def how_to_name(self) -> str:
        return Message("Give --model-root {models}, and the DiT as --dit-weight", models=" or ".join(self.models))

    def stock_arguments(self, job: "Job") -> Mapping[str, Any]:
        return {"guidance_scale": max(job.guidance - 1, 0)}  # In diffusers it counts from 0.

    def described_by(self, files: "ModelFiles") -> "ModelFiles":
        """Return the model whose configs describe this DiT: that of its own folder, or else that of --model-root."""
        if files.own_dit or not files.scheduler_config.schedule:
            return replace(files, own_dit=True)
        folder = files.dit.parent.parent
        return replace(files, root=folder, own_dit=True, card=Card.read(folder))

    def schedule_of(self, files: "ModelFiles") -> Mapping[str, Any]:
        model = self.described_by(files)
        if not model.scheduler_config.schedule:
            raise InputError(
                "{root} has no scheduler to say how it is sampled. {how_to_name}",
                root=model.root,
                how_to_name=self.how_to_name,
            )
        return model.scheduler_config.schedule

    def folder_for_single_file(self, path: Path, fetch: bool) -> Path:
        fault = Message("{path} is a {family}, and nothing in it says of which release", path=path, family=self.name)
        raise InputError(joined(". ", (fault, self.how_to_name)))
