"""Tencent's releases, by the short names that `hydit download` takes."""

from typing import NamedTuple

from hydit.inputs import CONTROL_TYPES

OWNER = "Tencent-Hunyuan"
LORAS, CONTROLNETS, IP_ADAPTER = "t2i/lora", "t2i/controlnet", "t2i/ip_adapter"

MODELS = {
    f"{version}{kind.lower()}": f"{OWNER}/HunyuanDiT{'' if version == 'v1.0' else f'-{version}'}-Diffusers{kind}"
    for version in ("v1.2", "v1.1", "v1.0")
    for kind in ("-Distilled", "")
}
DEFAULT_REPOSITORY = MODELS["v1.2-distilled"]


class Adapter(NamedTuple):
    repository: str
    files: tuple[str, ...]
    folder: str
    """Below ckpts."""


def controlnet_entry(kind: str, style: bool) -> str:
    return f"{kind}-v1.1" if style else kind


ADAPTERS = {
    **{
        controlnet_entry(kind, version == "v1.1"): Adapter(
            f"{OWNER}/HYDiT-ControlNet-{version}", (f"pytorch_model_{kind}_distill.pt",), folder
        )
        for version, folder in (("v1.2", CONTROLNETS), ("v1.1", f"{CONTROLNETS}/v1.1"))
        for kind in CONTROL_TYPES
    },
    **{
        name: Adapter(
            f"{OWNER}/HYDiT-LoRA", (f"{name}/adapter_config.json", f"{name}/adapter_model.safetensors"), LORAS
        )
        for name in ("jade", "porcelain")
    },
    "ip-adapter": Adapter(f"{OWNER}/IP-Adapter", ("ipa.pt", "clip_img_encoder.pt"), IP_ADAPTER),
}
