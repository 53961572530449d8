"""Small Z-Images, the stock pipelines that they are compared with, and the hard model."""

import diffusers
import torch
from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file
from support import pixels

from hydit.backends.checks import random_like
from hydit.families.common.random_parts import EncoderSizes
from hydit.families.z_image.dit import Architecture, ZImageCheckpoint
from hydit.families.z_image.random_model import ModelSizes

TINY_ENCODER = EncoderSizes(layers=3, heads=4, mlp_dim=96, vocabulary=320, vision_layers=3, vision_dim=64)
TINY_Z = ModelSizes(
    Architecture(depth=2, dim=384, mlp_dim=1024, kv_heads=3, text_dim=64, refiner_depth=1),
    TINY_ENCODER,
    vae_channels=(8, 8, 8, 8),
    vae_layers=1,
    vae_groups=8,
)
TEMPLATE_TOKENS = 19
"""What the chat template adds to a prompt. The random model's tokenizer has a token for each byte."""
MASSIVE = 2e5


def prompt_of(tokens):
    return ("a red fox in the snow, " * 30)[: tokens - TEMPLATE_TOKENS - 1] + "."


def stock_pipeline(root, kind="ZImagePipeline", **options):
    pipe = getattr(diffusers, kind).from_pretrained(root, **{"dtype": torch.float32, **options})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_picture(pipe, prompt, seed=42, size=(256, 256), steps=2, guidance=1.0, **options):
    """`guidance` has hydit's meaning."""
    generator = torch.Generator().manual_seed(seed)
    arguments = {"height": size[0], "width": size[1], "num_inference_steps": steps, "guidance_scale": guidance - 1}
    return pixels(pipe(prompt, generator=generator, **arguments, **options).images[0])


def levels(one, other):
    return abs(one - other).max()


def hard_checkpoint(arch, device):
    """Return random weights with the traits that are reported of trained ones.

    Both branches pass fp16's range before their norms, attention is sharp, a few channels are far larger than the rest,
    and the two learned tokens are massive.
    """
    meta = ZImageCheckpoint(arch, {}).meta_dit(torch.bfloat16)
    weights = random_like(meta.weights, torch.Generator(device).manual_seed(0))
    for name, tensor in weights.items():
        if name.endswith(("attention.out.weight", "feed_forward.w2.weight")):
            tensor *= MASSIVE
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor *= 2
        elif name.endswith("_norm1.weight"):
            tensor[5::130] *= 10
        elif name.endswith("pad_token"):
            tensor[:, [7, 200]] = MASSIVE
    return ZImageCheckpoint(arch, weights)


def step_arguments(dit, size, lengths):
    """Return seeded latents, timesteps and conditioning, with a sample for each length of text."""
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(len(lengths), 16, size[0] // 8, size[1] // 8, generator=generator).to(dit.device)
    states = [torch.randn(length, dit.arch.text_dim, generator=generator) for length in lengths]
    return latents, torch.full((len(lengths),), 600.0, device=dit.device), dit.condition(states, latents.shape)


def comfyui_dit(transformer):
    """A stock transformer's tensors under ComfyUI's names. diffusers' own converter must turn them back."""
    stock = transformer.state_dict()
    renames = {"all_": "", ".2-1": "", "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm", "to_q": "qkv"}
    state = {}
    for name, tensor in stock.items():
        if "to_q" in name:
            tensor = torch.cat([stock[name.replace("to_q", part)] for part in ("to_q", "to_k", "to_v")])
        for theirs, ours in renames.items():
            name = name.replace(theirs, ours)
        if "to_k" not in name and "to_v" not in name:
            state[name] = tensor
    back = convert_z_image_transformer_checkpoint_to_diffusers(dict(state))
    assert back.keys() == stock.keys()
    assert all(torch.equal(back[name], tensor) for name, tensor in stock.items())
    return state


def lora_pairs(shapes, layers, seed=0, rank=4):
    """For each layer whose name ends in one of `layers`: its down and up matrices."""
    generator = torch.Generator().manual_seed(seed)
    pairs = {}
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        if layer.endswith(layers):
            down = torch.randn(rank, shape[1], generator=generator) / shape[1] ** 0.5
            pairs[layer] = down, torch.randn(shape[0], rank, generator=generator) / 5
    return pairs


def diffusers_shapes(checkpoint):
    state = checkpoint.namings[0].state(
        {name: torch.empty(shape, device="meta") for name, shape in checkpoint.arch.shapes().items()}
    )
    return {name: tensor.shape for name, tensor in state.items()}


def save_z_lora(path, arch=TINY_Z.arch, seed=0, rank=4):
    """A LoRA on every block's matrices, as ai-toolkit writes one."""
    shapes = diffusers_shapes(ZImageCheckpoint(arch, {}))
    state = {}
    for layer, pair in lora_pairs(shapes, ("to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3"), seed, rank).items():
        state |= {
            f"diffusion_model.{layer}.lora_{part}.weight": tensor for part, tensor in zip("AB", pair, strict=True)
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(state, path)
    return path
