"""Adapters with every parameter random. Diffusers and PEFT start theirs at zero, where any fault would hide."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from hydit.backends.checks import random_like
from hydit.catalog.layout import PEFT_WEIGHTS

ATTENTION_LAYERS = ("Wqkv", "q_proj", "kv_proj", "out_proj")


def random_tensors(shapes, seed):
    meta = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return random_like(meta, torch.Generator().manual_seed(seed))


def factors(shapes, endings, seed=0, rank=4):
    """Up and down for each layer whose name has one of these endings."""
    draw = torch.Generator().manual_seed(seed)
    return {
        name.removesuffix(".weight"): (
            torch.randn(shape[0], rank, generator=draw) * 0.5 / rank**0.5,
            torch.randn(rank, shape[1], generator=draw) / shape[1] ** 0.5,
        )
        for name, shape in shapes.items()
        if name.removesuffix(".weight").endswith(endings) and len(shape) == 2
    }


def keyed(pairs, up, down, name=lambda layer: layer):
    """`up` and `down` are key patterns with a place for the layer's name."""
    return {
        pattern.format(name(layer)): tensor.contiguous().clone()
        for layer, pair in pairs.items()
        for pattern, tensor in zip((up, down), pair, strict=True)
    }


def save_lora(folder, arch, seed=0, rank=4, gain=1):
    folder.mkdir(parents=True, exist_ok=True)
    pairs = factors(arch.shapes(), ATTENTION_LAYERS, seed, rank)
    tensors = keyed(pairs, "base_model.model.{}.lora_B.weight", "base_model.model.{}.lora_A.weight")
    save_file({key: tensor * gain for key, tensor in tensors.items()}, folder / PEFT_WEIGHTS[0])
    return folder


def save_controlnet(path, arch):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(random_tensors(arch.controlnet_shapes(), seed=1), path)
    return path


def save_ip_adapter(folder, arch, width=160, embedding=24):
    """With a two-layer image encoder under the original CLIP's names."""
    shapes = {
        "conv1.weight": (width, 3, 14, 14),
        "class_embedding": (width,),
        "positional_embedding": (257, width),
        "proj": (width, embedding),
    }
    norms = ["ln_pre", "ln_post"]
    for block in ("transformer.resblocks.0", "transformer.resblocks.1"):
        norms += [f"{block}.ln_1", f"{block}.ln_2"]
        shapes |= {f"{block}.attn.in_proj_weight": (3 * width, width), f"{block}.attn.in_proj_bias": (3 * width,)}
        for layer, shape in (("attn.out_proj", (1, 1)), ("mlp.c_fc", (4, 1)), ("mlp.c_proj", (1, 4))):
            shapes[f"{block}.{layer}.weight"] = (shape[0] * width, shape[1] * width)
            shapes[f"{block}.{layer}.bias"] = (shape[0] * width,)
    shapes |= {f"{norm}.{kind}": (width,) for norm in norms for kind in ("weight", "bias")}
    state = {f"module.visual.{name}": tensor for name, tensor in random_tensors(shapes, seed=2).items()}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"epoch": 1, "state_dict": state | {"module.logit_scale": torch.ones([])}}, folder / "clip_img_encoder.pt"
    )
    torch.save(random_tensors(arch.ip_adapter_shapes(embedding), seed=3), folder / "ipa.pt")
    return folder


def photo(height=256, width=256, seed=0):
    patches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.NEAREST)
