"""Small models of the families that came after Z-Image, and the stock pipelines that they are compared with."""

from dataclasses import replace
from functools import partial

import diffusers
import torch
from support import pixels
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen2VLProcessor, Qwen3VLProcessor
from z_models import TINY_ENCODER

from hydit.backends.checks import random_like
from hydit.catalog import family_named
from hydit.catalog.configs import Card
from hydit.families import flux2, flux3, krea2, qwen_image, qwen_image_1
from hydit.families.flux2 import dit as klein_dit
from hydit.families.flux2 import random_model as random_klein
from hydit.families.flux3 import dit as flux3_dit
from hydit.families.flux3 import random_model as random_flux3
from hydit.families.flux3.diffusers_models import StockPipeline
from hydit.families.joint_attention import EncodedPrompt
from hydit.families.krea2 import dit as krea_dit
from hydit.families.krea2 import random_model as random_krea
from hydit.families.qwen_image import dit as qwen_dit
from hydit.families.qwen_image import random_model as random_qwen
from hydit.families.qwen_image_1 import dit as qwen_1_dit
from hydit.families.qwen_image_1 import random_model as random_qwen_1

KREA = krea2.FAMILY.name
QWEN = qwen_image.FAMILY.name
KLEIN = flux2.FAMILY.name
QWEN_1 = qwen_image_1.FAMILY.name
FLUX_3 = flux3.FAMILY.name
FLUX2_VAE = {"vae_channels": (8, 8, 16, 16), "vae_layers": 1, "vae_groups": 8}
SIZES = {
    KREA: random_krea.ModelSizes(
        krea_dit.Architecture(
            depth=2,
            dim=512,
            mlp_dim=768,
            kv_heads=2,
            text_dim=128,
            text_mlp_dim=192,
            text_kv_heads=1,
            text_layers=2,
            layerwise_depth=1,
            refiner_depth=1,
        ),
        random_krea.EncoderSizes(**(vars(TINY_ENCODER) | {"layers": 5})),
        vae_dim=8,
    ),
    QWEN: random_qwen.ModelSizes(
        qwen_dit.Architecture(depth=2, dim=256, mlp_dim=768, kv_heads=2, text_dim=64),
        TINY_ENCODER,
        vae_dim=8,
    ),
    KLEIN: random_klein.ModelSizes(
        klein_dit.Architecture(depth=1, single_depth=2, dim=256, mlp_dim=768, text_dim=32),
        replace(TINY_ENCODER, layers=28, mlp_dim=32, head_dim=8),
        **FLUX2_VAE,
    ),
    QWEN_1: random_qwen_1.ModelSizes(
        qwen_1_dit.Architecture(depth=2, dim=256, text_dim=128, zero_cond_t=True),
        replace(TINY_ENCODER, layers=2, heads=1, vision_layers=2),
        vae_dim=8,
        has_word_tokens=False,
    ),
    FLUX_3: random_flux3.ModelSizes(
        flux3_dit.Architecture(depth=2, early_depth=1, dim=256, mlp_dim=256, text_dim=16),
        replace(TINY_ENCODER, layers=33, mlp_dim=16),
        **FLUX2_VAE,
    ),
}


def save_small_model(name, root):
    """Its usual size is 256x256, which is what pictures to edit are brought to."""
    family_named(name).part("random_model").save_random_model(root, SIZES[name], torch.device("cpu"))
    Card(description="random weights", defaults={"sizes": [[256, 256]]}).write(root)
    return root


def checkpoint_of(name, arch=None):
    return replace(family_named(name).released_checkpoint(), arch=arch or SIZES[name].arch)


def templates_of(checkpoint):
    """Meta tensors of all its weights, as they are on the device."""
    shapes = checkpoint.arch.shapes()
    late = {
        name: torch.empty(shapes[name], dtype=torch.bfloat16, device="meta") for name in sorted(checkpoint.late_names)
    }
    return {**checkpoint.meta_dit(torch.bfloat16).weights, **late}


class PictureProcessor(Qwen3VLProcessor):
    """The stock processor with no part for video, which would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return argument and super().check_argument_for_proper_class(name, argument)


class Qwen2PictureProcessor(Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        return argument and super().check_argument_for_proper_class(name, argument)


def stock_pipeline(name, root, dtype=torch.float32, kind=None, **parts):
    """`kind` names another class than the family's usual one."""
    if name == FLUX_3:
        pipe = StockPipeline.from_pretrained(root, dtype=dtype).modular
        pipe.set_progress_bar_config(disable=True)
        return pipe
    if kind == qwen_image_1.EDIT_PIPELINE:
        tokenizer = Qwen2Tokenizer.from_pretrained(root / "tokenizer")
        parts["processor"] = Qwen2PictureProcessor(Qwen2VLImageProcessorPil(), tokenizer, None)
    if name == QWEN:
        tokenizer = Qwen2Tokenizer.from_pretrained(root / "processor")
        pictures = Qwen2VLImageProcessorPil.from_pretrained(root / "processor")
        parts["processor"] = PictureProcessor(pictures, tokenizer, None, tokenizer.chat_template)
    pipe = getattr(diffusers, kind or family_named(name).stock_pipeline).from_pretrained(root, dtype=dtype, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_picture(pipe, prompt, seed=42, size=(256, 256), steps=2, guidance=1.0, **options):
    """`guidance` has hydit's meaning, and a `size` of None leaves that to the pipeline."""
    if isinstance(pipe, diffusers.Krea2Pipeline):
        options["guidance_scale"] = guidance - 1
    elif isinstance(pipe, diffusers.Flux2KleinPipeline | diffusers.Flux2KleinInpaintPipeline):
        options["guidance_scale"] = guidance
    elif isinstance(pipe, diffusers.QwenImage21Pipeline):
        options |= {"true_cfg_scale": guidance, "output_resolution": 256}
    elif not isinstance(pipe, diffusers.ModularPipeline):  # That one's guider has the scale.
        options["true_cfg_scale"] = guidance
    height, width = size or (None, None)
    generator = torch.Generator().manual_seed(seed)
    reply = pipe(prompt=prompt, height=height, width=width, num_inference_steps=steps, generator=generator, **options)
    return pixels(reply.images[0])


def hard_checkpoint(name, arch, device):
    """Return random weights with traits that are reported of trained ones: sharp attention, and massive channels."""
    checkpoint = checkpoint_of(name, arch)
    weights = random_like(templates_of(checkpoint), torch.Generator(device).manual_seed(0))
    for key, tensor in weights.items():
        if "norm" in key and any(part in key for part in checkpoint.zero_centred):
            tensor -= 1
        if key.endswith(("q_norm.weight", "k_norm.weight", "query_norm.weight", "key_norm.weight")):
            tensor += 1
        elif key in ("img_in.weight", "emb_in.image.weight"):
            tensor[5::130] *= 30
    return type(checkpoint)(arch, weights)


def step_arguments(name, dit, side, lengths):
    """Return seeded latents, timesteps and conditioning, with a sample for each length of text."""
    vae = family_named(name).vae
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    latents = draw(len(lengths), *vae.latent_shape((side, side))).to(dit.device)
    if name == KREA:
        states = [draw(length, dit.arch.text_layers, dit.arch.text_dim) for length in lengths]
    elif name == QWEN_1:
        states = [qwen_1_dit.EncodedPrompt(draw(n, dit.arch.text_dim), [draw(16, 10, 14)], True) for n in lengths]
    elif name in (KLEIN, FLUX_3):
        width = family_named(name).hidden_states * dit.arch.text_dim
        states = [EncodedPrompt(draw(n, width), [draw(128, 5, 7)]) for n in lengths]
    else:
        states = [qwen_dit.EncodedPrompt(draw(n, dit.arch.text_dim), torch.zeros(n).bool(), []) for n in lengths]
    timesteps = torch.full((len(lengths),), 600.0, device=dit.device)
    return latents, timesteps, dit.at_timestep(dit.condition(states, latents.shape), timesteps, [500.0])
