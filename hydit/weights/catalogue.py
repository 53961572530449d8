"""Tencent's releases, by the short names that `hydit download` takes."""

from typing import NamedTuple

from hydit.request.table import CONTROL_TYPES

OWNER = "Tencent-Hunyuan"
LORAS = "t2i/lora"
CONTROLNETS = "t2i/controlnet"
IP_ADAPTER = "t2i/ip_adapter"

MODELS = {
    "v1.2-distilled": f"{OWNER}/HunyuanDiT-v1.2-Diffusers-Distilled",
    "v1.2": f"{OWNER}/HunyuanDiT-v1.2-Diffusers",
    "v1.1-distilled": f"{OWNER}/HunyuanDiT-v1.1-Diffusers-Distilled",
    "v1.1": f"{OWNER}/HunyuanDiT-v1.1-Diffusers",
    "v1.0-distilled": f"{OWNER}/HunyuanDiT-Diffusers-Distilled",
    "v1.0": f"{OWNER}/HunyuanDiT-Diffusers",
}
DEFAULT_REPOSITORY = MODELS["v1.2-distilled"]


class Adapter(NamedTuple):
    repository: str
    files: tuple[str, ...]
    folder: str
    """Below hydit's home."""


def controlnet_entry(kind: str, style: bool) -> str:
    return f"{kind}-v1.1" if style else kind


def _controlnet(kind: str, version: str, folder: str) -> Adapter:
    return Adapter(f"{OWNER}/HYDiT-ControlNet-{version}", (f"pytorch_model_{kind}_distill.pt",), folder)


def _lora(name: str) -> Adapter:
    return Adapter(f"{OWNER}/HYDiT-LoRA", (f"{name}/adapter_config.json", f"{name}/adapter_model.safetensors"), LORAS)


ADAPTERS = {
    **{controlnet_entry(kind, style=False): _controlnet(kind, "v1.2", CONTROLNETS) for kind in CONTROL_TYPES},
    **{controlnet_entry(kind, style=True): _controlnet(kind, "v1.1", f"{CONTROLNETS}/v1.1") for kind in CONTROL_TYPES},
    "jade": _lora("jade"),
    "porcelain": _lora("porcelain"),
    "ip-adapter": Adapter(f"{OWNER}/IP-Adapter", ("ipa.pt", "clip_img_encoder.pt"), IP_ADAPTER),
}

IP_ADAPTER_ADVICE = (
    "Upstream's examples use it with the `module` weights, guidance 3 and 100 steps: "
    f"--model-root {OWNER}/HunyuanDiT-v1.2 --load-key module --cfg-scale 3 --infer-steps 100"
)
