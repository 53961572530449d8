"""The families that hydit runs, and how a model's files tell which is theirs.

This table is all that names a family outside its own folder. A family is imported when it is first asked for.
"""

from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from hydit.catalog.family import Family
from hydit.errors import InputError
from hydit.host.records import read_json
from hydit.messages import listed


class Entry(NamedTuple):
    module: str
    """It defines FAMILY. A relative name is within `hydit.families`."""
    tensors: tuple[str, ...]
    """Parts of tensors' names that no other family's DiT has."""
    owner: str
    """The account on the hub that releases it."""
    diffusers: str | tuple[str, ...]
    """How the names of its pipelines and its transformer begin in diffusers."""
    comfyui: str | None
    """How the name of its model's config begins in ComfyUI, if hydit has a stand-in for that model."""
    kin: tuple[str, ...] = ()
    """Parts of tensors' names that tell a model which has its `tensors` too, and which hydit lacks."""


FAMILIES = {
    "HunyuanDiT": Entry(
        ".hunyuandit", ("mlp_t5.0.", "text_embedding_padding"), "Tencent-Hunyuan", "HunyuanDiT", "HunyuanDiT"
    ),
    "Z-Image": Entry(".z_image", ("cap_pad_token",), "Tongyi-MAI", diffusers="ZImage", comfyui="ZImage"),
    "Krea 2": Entry(".krea2", ("txtfusion.projector.", "text_fusion.projector."), "krea", "Krea2", comfyui="Krea2"),
    "Qwen-Image 2.1": Entry(".qwen_image", ("txt_in.text_norm.",), "Qwen", diffusers="QwenImage21", comfyui=None),
    "FLUX.2 klein": Entry(
        ".flux2",
        ("single_stream_modulation.lin",),
        "black-forest-labs",
        diffusers=("Flux2KleinPipeline", "Flux2KleinInpaintPipeline", "Flux2Transformer"),
        comfyui="Flux2",
        kin=("guidance_in.", "guidance_embedder."),
    ),
    "Qwen-Image 1": Entry(
        ".qwen_image_1",
        ("transformer_blocks.0.img_mod.1.",),
        "Qwen",
        diffusers=("QwenImagePipeline", "QwenImageEditPlusPipeline", "QwenImageTransformer"),
        comfyui="QwenImage",
        kin=("addition_t_embedding.", "controlnet_blocks."),
    ),
    "FLUX 3 Klein": Entry(".flux3", ("early_stream_modulations.",), "black-forest-labs", "Flux3", comfyui=None),
}
USUAL_FAMILY = "HunyuanDiT"
"""That of the default model, of a picture that records none, and of a folder that has no configs."""

_OTHER_MODELS = {
    "cap_embedder.1.": "Lumina 2",
    "addition_t_embedding.": "Qwen-Image-Layered",
    "single_stream_modulation.lin": "FLUX.2 dev",
    "double_blocks.0.img_attn.": "FLUX or one of its kin",
    "joint_blocks.0.": "Stable Diffusion 3",
    "input_blocks.0.0.": "a Stable Diffusion UNet",
}


def _lacking(source: object, kind: str) -> InputError:
    return InputError(
        "{source} holds {kind}, and hydit runs {families}; give one of those",
        source=source,
        kind=kind,
        families=listed(FAMILIES),
    )


def family_named(name: str | None) -> Family:
    """Return the family that a picture records by this name. None is the usual one."""
    name = name or USUAL_FAMILY
    if name not in FAMILIES:
        raise InputError(
            "the family is {name!r}, and this hydit runs {families}; upgrade it",
            name=name[:80],
            families=listed(FAMILIES),
        )
    return import_module(FAMILIES[name].module, "hydit.families").FAMILY


def every_family() -> Iterator[Family]:
    return map(family_named, FAMILIES)


def family_of_class(class_name: str, source: object) -> Family:
    """Return the family of one of diffusers' pipelines or transformers. `source` says where it was found."""
    for name, entry in FAMILIES.items():
        if class_name.startswith(entry.diffusers):
            return family_named(name)
    raise _lacking(source, f"a {class_name[:80]}")


def family_of_folder(root: Path, source: object = None) -> Family:
    """Return the family that a model's configs name. All of them must name one that hydit has."""
    configs = filter(Path.is_file, (root / "model_index.json", root / "transformer" / "config.json"))
    classes = [str(read_json(config).get("_class_name", "")) for config in configs]
    families = [family_of_class(class_name, source or root) for class_name in classes if class_name]
    return families[0] if families else family_named(None)


def name_of_family(tensors: Collection[str]) -> str | None:
    """Return which of FAMILIES has a DiT with these tensors."""
    listing = " ".join(tensors)
    for name, entry in FAMILIES.items():
        if any(part in listing for part in entry.tensors) and not any(part in listing for part in entry.kin):
            return name
    return None


def family_of_tensors(names: Collection[str], source: object, expected: Family | None = None) -> Family:
    """Return the family of a DiT with these tensors. If nothing tells, the `expected` one says what they lack."""
    if name := name_of_family(names):
        return family_named(name)
    for part, kind in _OTHER_MODELS.items():
        if any(part in name for name in names):
            raise _lacking(source, kind)
    return expected or family_named(None)
