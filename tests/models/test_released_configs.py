"""The configs that hydit writes for a lone DiT, and its tables of names, against those of the releases."""

import json

import diffusers
import pytest
import torch
import transformers
from comfyui_files import with_wan_names
from support import shared, with_ldm_names

from hydit.catalog import family_named, family_of_tensors
from hydit.catalog.layout import MODEL_INDEX, SCHEDULER
from hydit.families.common.qwen_configs import encoder_config
from hydit.weights.wan_vae import from_wan_names

RELEASES = [
    ("Z-Image", "z-image-turbo", "Z-Image-Turbo"),
    ("Krea 2", "krea-2-raw", "Krea-2-Raw"),
    ("Qwen-Image 2.1", "qwen-image-2.1", "Qwen-Image-2.1"),
]
WITHOUT_EFFECT = (
    "dtype",
    "architectures",
    "max_position",
    "max_window",
    "tie_word",
    "bos_",
    "eos_",
    "pad_",
    "_name_or",
)


def read(folder, name):
    return json.loads(shared(f"released/{folder}/{name}").read_bytes())


def shapes_of(make):
    with torch.device("meta"):
        return make().state_dict()


def settings(config):
    return {
        name: settings(value) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else value
        for name, value in config.items()
        if not str(name).startswith(("_", "transformers_version", *WITHOUT_EFFECT))
    }


@pytest.mark.parametrize(("name", "release", "folder"), RELEASES)
def test_a_lone_dit_gets_the_released_configs(name, release, folder):
    family = family_named(name)
    real = transformers.AutoConfig.from_pretrained(shared(f"released/{folder}/text_encoder"))
    tensors = shapes_of(lambda: transformers.AutoModel.from_config(real))
    shapes = {f"model.{key}": one.shape for key, one in tensors.items() if "layers.35." not in key}
    assert settings(type(real).from_dict(encoder_config(shapes, family.encoder_type)).to_dict()) == settings(
        real.to_dict()
    )

    vae_class = getattr(diffusers, family.vae.class_name)
    with torch.device("meta"):
        vae = vae_class.from_config(read(folder, "vae/config.json"))
        renamed = (with_ldm_names if name == "Z-Image" else with_wan_names)(vae.state_dict())
        ours = vae_class.from_config(family.vae_config_of({key: one.shape for key, one in renamed.items()}))
    assert settings(ours.config).items() <= settings(vae.config).items()

    configs = family.release_configs(release, {"txtfusion.projector.weight": (1, 12)}, 36)
    make = diffusers.FlowMatchEulerDiscreteScheduler.from_config
    assert settings(make(configs[SCHEDULER]).config) == settings(make(read(folder, SCHEDULER)).config)
    assert configs.get(MODEL_INDEX, {}).items() <= read(folder, MODEL_INDEX).items()
    (blocks,) = family.released_blocks.values()
    assert blocks.items() <= read(folder, "transformer/config.json").items()


@pytest.mark.parametrize(("name", "file"), [("Krea 2", "krea2_turbo"), ("Qwen-Image 2.1", "qwen_image_2.1")])
def test_the_tensors_of_comfyuis_int8_files_make_the_released_dit(name, file):
    listed = json.loads(shared(f"released/{file}_int8_convrot.keys.json").read_bytes())
    form = torch.tensor(list(b'{"format": "int8_tensorwise", "convrot": true}'), dtype=torch.uint8)
    state = {
        key: form if "comfy_" in key else torch.empty(shape, dtype=getattr(torch, kind.split(".")[1]), device="meta")
        for key, (shape, kind) in listed.items()
    }
    family = family_of_tensors(state, file)
    checkpoint = family.checkpoint(state, file)
    assert (family.name, checkpoint.arch, checkpoint.stored_precision) == (
        name,
        family.released_checkpoint().arch,
        "int8",
    )
    assert [len(state[key]) for key in state if key.endswith(family.text_inputs)] == [checkpoint.arch.text_dim]


def test_wans_names_are_those_that_diffusers_converts():
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    own = shapes_of(diffusers.AutoencoderKLQwenImage)
    wan = with_wan_names(own)
    for converted in (from_wan_names(wan), convert_wan_vae_to_diffusers(dict(wan))):
        assert converted.keys() == own.keys()
        assert all(converted[key] is own[key] for key in own)
