"""A ComfyUI's folder with small models in it, under the names and in the forms that ComfyUI keeps them."""

import json
import re
from pathlib import Path

from PIL import Image, PngImagePlugin
from safetensors.torch import save_file
from support import with_ldm_names

from hydit.families.common.random_parts import byte_tokenizer
from hydit.models.locate import locate
from hydit.weights.checkpoint import read_state

FILES = {
    "Z-Image": ("z_image_turbo_bf16", "qwen_3_4b", "ae"),
    "Krea 2": ("krea2_turbo_bf16", "qwen3vl_4b_bf16", "qwen_image_vae"),
    "Qwen-Image 2.1": ("qwen_image_2.1_bf16", "qwen3vl_8b_bf16", "qwen_image_2.1_vae_bf16"),
    "FLUX.2 klein": ("flux-2-klein-4b-fp8", "qwen_3_4b", "flux2-vae"),
    "Qwen-Image 1": ("qwen_image_edit_2511_fp8mixed", "qwen_2.5_vl_7b_fp8_scaled", "qwen_image_vae"),
    "FLUX 3 Klein": ("flux3-image-klein-int8-convrot", "qwen3vl_4b_int8_convrot", "flux2-vae"),
}
_WAN_NAMES = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"(resnets\.\d|down_blocks\.\d+)\.(norm|conv)([12])": lambda match: "{}.residual.{}".format(
        match[1], {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}[match[2] + match[3]]
    ),
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    r"mid_block\.resnets\.(\d)": lambda match: f"middle.{2 * int(match[1])}",
    r"mid_block\.attentions\.0": "middle.1",
}
_FLAT = {
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"upsamples.{4 * int(match[1]) + 3}",
    "down_blocks": "downsamples",
}
_NESTED = {
    r"(up|down)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
}


def save(state, path, **header):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, path, header or None)
    return Path(path)


def with_wan_names(vae):
    """Qwen-Image 2.1's has nested blocks. Its kernels have planes for earlier frames, which a picture never meets."""
    is_nested = any(".upsampler." in name for name in vae)
    renamed = {}
    for name, tensor in vae.items():
        for pattern, replacement in (_WAN_NAMES | (_NESTED if is_nested else _FLAT)).items():
            name = re.sub(pattern, replacement, name)
        if is_nested and tensor.ndim == 4 and "residual" in name and name.endswith("weight"):
            tensor = tensor[:, :, None].expand(-1, -1, 3, -1, -1).clone()
            tensor[:, :, :2] += 1
        renamed[name] = tensor
    return renamed


def states_of(root):
    """The DiT, the text encoder and the VAE of a diffusers folder, under ComfyUI's names."""
    files = locate(root)
    checkpoint = files.read_checkpoint()
    encoder = read_state(files.parts().text_encoders[1])
    vae = read_state(files.parts().vae[1])
    return (
        checkpoint.namings[-1].state(dict(checkpoint.weights)),
        {name if name.startswith(("model.", "lm_head")) else f"model.{name}": one for name, one in encoder.items()},
        with_ldm_names(vae) if files.family.vae.has_engine else with_wan_names(vae),
    )


def make_comfyui(folder, *roots, with_tokenizer=True):
    """Return its `models`. Like the real one, its tokenizer has no tokenizer.json, and would add a system prompt."""
    models = Path(folder).absolute() / "models"
    (models / "loras").mkdir(parents=True)
    for root in roots:
        names = FILES[locate(root).family.name]
        for kind, name, state in zip(("diffusion_models", "text_encoders", "vae"), names, states_of(root), strict=True):
            save(state, models / kind / f"{name}.safetensors")
    if with_tokenizer:
        tokenizer = byte_tokenizer()
        added = tokenizer.added_tokens_decoder
        vocabulary = {piece: index for piece, index in tokenizer.get_vocab().items() if index not in added}
        tokens = {index: {"content": token.content, "special": True} for index, token in added.items()}
        config = {"added_tokens_decoder": tokens, "chat_template": "system: be helpful {{ messages[0].content }}"}
        place = models.parent / "comfy/text_encoders/qwen25_tokenizer"
        place.mkdir(parents=True)
        (place / "vocab.json").write_text(json.dumps(vocabulary))
        (place / "merges.txt").write_text("#version: 0.2\n")
        (place / "tokenizer_config.json").write_text(json.dumps(config))
    return models


_LINKS = {"model": ["shift", 0], "positive": ["text", 0], "negative": ["zero", 0], "latent_image": ["latent", 0]}
_SETTINGS = {"seed": 2**40 + 7, "steps": ["steps", 0], "cfg": 1.0, "sampler_name": "res_multistep", "denoise": 1.0}
WORKFLOW = {
    "dit": ("UNETLoader", {"unet_name": "z_image_turbo_bf16.safetensors", "weight_dtype": "default"}),
    "clip": ("CLIPLoader", {"clip_name": "qwen_3_4b.safetensors", "type": "lumina2"}),
    "lora": (
        "LoraLoaderModelOnly",
        {"model": ["dit", 0], "lora_name": "styles\\ink.safetensors", "strength_model": 0.8},
    ),
    "shift": ("ModelSamplingAuraFlow", {"model": ["lora", 0], "shift": 4.0}),
    "words": ("PrimitiveStringMultiline", {"value": "a heron"}),
    "text": ("CLIPTextEncode", {"text": ["words", 0], "clip": ["clip", 0]}),
    "zero": ("ConditioningZeroOut", {"conditioning": ["text", 0]}),
    "latent": ("EmptySD3LatentImage", {"width": 288, "height": 256, "batch_size": 1}),
    "steps": ("PrimitiveInt", {"value": 2}),
    "sampler": ("KSampler", {**_LINKS, **_SETTINGS, "scheduler": "simple"}),
    "decode": ("VAEDecode", {"samples": ["sampler", 0]}),
    "save": ("SaveImage", {"images": ["decode", 0]}),
}


def save_workflow(nodes, path="comfyui.png"):
    text = PngImagePlugin.PngInfo()
    text.add_text(
        "prompt", json.dumps({key: {"inputs": inputs, "class_type": kind} for key, (kind, inputs) in nodes.items()})
    )
    Image.new("RGB", (8, 8)).save(path, pnginfo=text)
    return path
