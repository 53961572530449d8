"""Tencent's HunyuanDiT, v1.0 to v1.2: its releases and their folders, what it takes, and its defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hydit.catalog.configs import ModelFolder
from hydit.catalog.family import Adapter, Family, SingleFile, VaeKind
from hydit.catalog.layout import CONTROLNETS, IP_ADAPTER, LORAS, TRAINING_NAMES, Layout
from hydit.host.system import command_line
from hydit.messages import Message, joined
from hydit.request.features import Defaults, Features
from hydit.request.request import Job
from hydit.request.settings import PRECISIONS, Preset, Skipping
from hydit.request.sizes import MIN_SIDE, PIXELS_PER_TOKEN
from hydit.request.table import CONTROL_TYPES, DIFFUSION_SAMPLERS, RequestFields

OWNER = "Tencent-Hunyuan"

MODELS = {
    "v1.2-distilled": f"{OWNER}/HunyuanDiT-v1.2-Diffusers-Distilled",
    "v1.2": f"{OWNER}/HunyuanDiT-v1.2-Diffusers",
    "v1.1-distilled": f"{OWNER}/HunyuanDiT-v1.1-Diffusers-Distilled",
    "v1.1": f"{OWNER}/HunyuanDiT-v1.1-Diffusers",
    "v1.0-distilled": f"{OWNER}/HunyuanDiT-Diffusers-Distilled",
    "v1.0": f"{OWNER}/HunyuanDiT-Diffusers",
}
DEFAULT_REPOSITORY = MODELS["v1.2-distilled"]


def controlnet_entry(kind: str, style: bool) -> str:
    return f"{kind}-v1.1" if style else kind


def _controlnet(kind: str, version: str, folder: str) -> Adapter:
    return Adapter(f"{OWNER}/HYDiT-ControlNet-{version}", (f"pytorch_model_{kind}_distill.pt",), folder)


def _lora(name: str) -> Adapter:
    return Adapter(f"{OWNER}/HYDiT-LoRA", (f"{name}/adapter_config.json", f"{name}/adapter_model.safetensors"), LORAS)


IP_ADAPTER_ADVICE = (
    "Upstream's examples use it with the `module` weights, guidance 3 and 100 steps: "
    f"--model-root {OWNER}/HunyuanDiT-v1.2 --load-key module --cfg-scale 3 --infer-steps 100"
)
ADAPTERS = {
    **{controlnet_entry(kind, style=False): _controlnet(kind, "v1.2", CONTROLNETS) for kind in CONTROL_TYPES},
    **{controlnet_entry(kind, style=True): _controlnet(kind, "v1.1", f"{CONTROLNETS}/v1.1") for kind in CONTROL_TYPES},
    "jade": _lora("jade"),
    "porcelain": _lora("porcelain"),
    "ip-adapter": Adapter(f"{OWNER}/IP-Adapter", ("ipa.pt", "clip_img_encoder.pt"), IP_ADAPTER, IP_ADAPTER_ADVICE),
}


UPSTREAM = Layout(
    dit="t2i/model",
    dit_names=TRAINING_NAMES,
    encoders=("t2i/clip_text_encoder", "t2i/mt5"),
    tokenizers={"t2i/tokenizer": "vocab.txt", "t2i/mt5": "spiece.model"},
    vae="t2i/sdxl-vae-fp16-fix",
    optional=("LICENSE*",),
)
BERT_FOLDER = "text_encoder"
T5_FOLDER = "text_encoder_2"
BERT_TOKENIZER_FOLDER = "tokenizer"
T5_TOKENIZER_FOLDER = "tokenizer_2"
DIFFUSERS = Layout(
    encoders=(BERT_FOLDER, T5_FOLDER),
    tokenizers={BERT_TOKENIZER_FOLDER: "vocab.txt", T5_TOKENIZER_FOLDER: "spiece.model"},
)

PACKED = {
    BERT_FOLDER: "text_encoders.hydit_clip.transformer.bert.",
    T5_FOLDER: "text_encoders.mt5xl.transformer.",
    DIFFUSERS.vae: "vae.",
}
BERT = "bert"
T5 = "t5"

_LANDSCAPES = ((768, 1024), (864, 1152), (960, 1280), (768, 1280))
_PORTRAITS = tuple((width, height) for height, width in _LANDSCAPES)
_PROMPTS = (
    "一只小猫",
    "a portrait of an old fisherman in soft window light, photograph",
    "雨夜的城市街道，霓虹灯倒映在水面上",
    "a snowy mountain range at sunrise above a pine forest",
    "水墨画，江边的小船和远山，大片留白",
    "a bowl of strawberries on a white table, studio lighting",
    "动漫风格，一位穿着汉服的女孩站在樱花树下",
    "an astronaut riding a horse on the moon, oil painting in vivid colours",
)
DEFAULTS = Defaults(
    steps=100,
    guidance=6.0,
    sampler="ddpm",
    prompts=_PROMPTS,
    negative="错误的眼睛，糟糕的人脸，毁容，糟糕的艺术，变形，多余的肢体，模糊的颜色，模糊，重复，病态，残缺，",
    sizes=((1024, 1024), (1280, 1280), *_LANDSCAPES, *_PORTRAITS),
)
DISTILLED_STEPS = 25

PRESETS = {
    "exact": Preset(),
    "fast": Preset(
        guidance_interval=(500, 1000),
        skipping=Skipping(share=0.42, least=21, from_steps=30, with_noisy_samplers=False, noisy_share=0.8),
        intervals_up_to=2,
    ),
    "turbo": Preset(
        eight_bit=True,
        cache_interval=2,
        guidance_interval=(200, 1000),
        skipping=Skipping(share=0.4, least=20, guidance_interval=(200, 1000), from_steps=40),
    ),
}
FEATURES = Features(
    title="HunyuanDiT",
    fields=frozenset(field.name for field in fields(RequestFields)) - {"edit", "shift", "spacing"},
    samplers=DIFFUSION_SAMPLERS,
    precisions=PRECISIONS,
    sides=range(MIN_SIDE, 2048 + 1, PIXELS_PER_TOKEN),
    presets=PRESETS,
    older_presets=PRESETS | {"turbo": replace(PRESETS["turbo"], cache_interval=3, guidance_interval=(200, 900))},
    calibrates=True,
    reasons={},
    weights_words=True,
)


class HunyuanFamily(Family):
    name = "HunyuanDiT"
    licence = (
        "HunyuanDiT's weights are under the Tencent Hunyuan Community License, which does not apply in the European "
        f"Union and restricts some uses. Read it before you use them: https://huggingface.co/{OWNER}/HunyuanDiT"
    )
    features = FEATURES
    defaults = DEFAULTS
    layouts = (DIFFUSERS, UPSTREAM)
    encoders = MappingProxyType({BERT: "BertModel", T5: "T5EncoderModel"})
    models = MODELS
    adapters = ADAPTERS
    stock_pipeline = "HunyuanDiTPipeline"
    is_flow_matching = False
    checkpoint_class = f"{__name__}.checkpoint:HunyuanCheckpoint"
    vae = VaeKind(
        "AutoencoderKL", channels=4, has_engine=True, lookalikes=("stable-diffusion-v1", "stable-diffusion-v2")
    )
    packed = PACKED

    def folder_for_single_file(self, file: SingleFile, fetch: bool) -> Path:
        return self.part("single_file").folder_for_single_file(file, fetch)

    def lacks(self, file: SingleFile) -> tuple[str, ...]:
        return self.part("single_file").lacks(file)

    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        return {"guidance_scale": job.guidance, "use_resolution_binning": False}

    def defaults_of(self, files: ModelFolder) -> Defaults:
        origin = files.card.repository or str(files.root.resolve())
        is_distilled = files.own_dit and "diffusers-distilled" in origin.lower()
        return replace(DEFAULTS, steps=DISTILLED_STEPS) if is_distilled else DEFAULTS

    def how_to_fetch(self, files: ModelFolder, missing: Sequence[Path]) -> str:
        layout = files.layout
        known = files.card.repository
        if layout.is_diffusers and not known and any(path.parent.name == layout.dit for path in missing):
            # Only the folder's maker has its DiT, and the released one would silently stand in for a fine-tune.
            return Message("Fetch them from where this folder came, or name its DiT with --dit-weight.")
        repository = known or (DEFAULT_REPOSITORY if layout.is_diffusers else f"{OWNER}/HunyuanDiT-v1.2")
        command = f"hydit download {repository} --to {command_line(files.root)}"
        if files.load_key == "module":
            command += " --load-key module"
        lacks_distilled_dit = any(path.name == "pytorch_model_distill.pt" for path in missing)
        lines = []
        if len(missing) > 1 or not lacks_distilled_dit:
            lines.append(Message("Get them with: {command}", command=command))
        if lacks_distilled_dit:
            target = command_line(files.root / layout.dit)
            fetch = f"hf download {OWNER}/Distillation-v1.2 {missing[0].name} --local-dir {target}"
            lines.append(Message("Get the DiT with: {fetch}", fetch=fetch))
        if not known:
            lines.append(
                Message("If the folder holds another release or a fine-tune, name that one's repository instead.")
            )
        return joined("\n", lines)


FAMILY = HunyuanFamily()
