"""The miniature's VAE, its pictures, and the flow-matching loss of its DiT, which two CPU cores can train."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.captions import COLOURS, Scene, training_scenes
from demo.klein.text import (
    NOTHING,
    PROMPT_LENGTH,
    SAMPLED_PADDING,
    TEXT_LENGTH,
    Caption,
    instruction,
    sampled_positions,
)
from demo.scenes import Painter
from hydit.models.locate import DEMO_ROOT

SIDE = 256
GRID = SIDE // 16
CHANNELS = 32
USED_CHANNELS = 4
"""The VAE is that of the HunyuanDiT demo, with further channels that nothing reads."""
TOKEN_VALUES = 4 * USED_CHANNELS
CAPTION_DROPOUT = 0.1
DIT_CONFIG = {
    "num_layers": 1,
    "num_single_layers": 7,
    "num_attention_heads": 1,
    "joint_attention_dim": 96,
    "mlp_ratio": 2.0,
    "guidance_embeds": False,
}


def padded_like(tensor: Tensor, template: Tensor) -> Tensor:
    padded = torch.zeros_like(template)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def demo_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(DEMO_ROOT / "vae").float().requires_grad_(False)


def as_flux2_vae(vae: Any, latents: Tensor) -> Any:
    """`latents` give the statistics of the batch norm. They are [..., TOKEN_VALUES]."""
    from diffusers import AutoencoderKLFlux2

    sizes = {name: vae.config[name] for name in ("block_out_channels", "layers_per_block", "norm_num_groups")}
    wide = AutoencoderKLFlux2(**sizes).requires_grad_(False)
    wanted = wide.state_dict()
    wide.load_state_dict(wanted | {name: padded_like(one, wanted[name]) for name, one in vae.state_dict().items()})
    for tensor in wide.quant_conv.parameters():  # Its outputs are the means, and then the log variances.
        tensor[CHANNELS : CHANNELS + USED_CHANNELS] = tensor[USED_CHANNELS : 2 * USED_CHANNELS]
        tensor[USED_CHANNELS:CHANNELS] = 0
    wide.bn.running_var[:TOKEN_VALUES], wide.bn.running_mean[:TOKEN_VALUES] = torch.var_mean(latents.flatten(0, -2), 0)
    return wide


def recoloured(scene: Scene, part: str, rng: random.Random, held_out: bool = False) -> Scene:
    """Return the scene with another "colour" or "background", so that it is held out of training, or is not."""
    others = (colour for colour in range(len(COLOURS)) if colour not in (scene.colour, scene.background))
    changed = (scene._replace(**{part: colour}) for colour in others)
    return rng.choice([one for one in changed if one.held_out == held_out])


def paint_alike(scenes: Sequence[Scene], seed: int) -> Tensor:
    """Return pictures with the same outline and texture, [scenes, 3, SIDE, SIDE]."""
    paint = Painter(torch.device("cpu"))
    pictures = []
    for scene in scenes:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            pictures.append(paint(torch.tensor([scene]), SIDE, SIDE))
    return torch.cat(pictures)


class Pictures(NamedTuple):
    """Groups of three: a scene, the same in another colour, and the same on another background."""

    scenes: Tensor
    """[groups, 3, fields of a Scene]."""
    latents: Tensor
    """[groups, 3, tokens, TOKEN_VALUES]."""

    @classmethod
    def draw(cls, vae: Any, groups: int) -> "Pictures":
        rng = random.Random(0)
        firsts = rng.sample(training_scenes(), groups)
        scenes = [[one, recoloured(one, "colour", rng), recoloured(one, "background", rng)] for one in firsts]
        latents = []
        for seed, group in enumerate(scenes):
            mean = vae.encode(paint_alike(group, seed).contiguous(memory_format=torch.channels_last)).latent_dist.mean
            latents.append(F.pixel_unshuffle(mean, 2).flatten(2).transpose(1, 2))
        return cls(torch.tensor(scenes), torch.stack(latents))


def new_dit() -> Any:
    """It has only the channels that are used. Its gates begin shut."""
    from diffusers import Flux2Transformer2DModel

    dit = Flux2Transformer2DModel(**DIT_CONFIG, in_channels=TOKEN_VALUES)
    for name, weight in dit.named_parameters():
        if "modulation" in name or name.startswith(("norm_out", "proj_out")):
            torch.nn.init.zeros_(weight)
    return dit


class FlowLoss:
    """A step may see a sample of the tokens. Their keys then get a bias, by which each stands for those left out."""

    def __init__(self, dit: Any, pictures: Pictures, captions: Sequence[Caption], states: Tensor) -> None:
        """The pictures' latents are normalised, and `states` are those of the `captions`."""
        self.dit = dit
        self.pictures = pictures
        self.states = states
        self.rng = random.Random(0)
        self.rows: dict[Scene, list[int]] = defaultdict(list)
        self.instructions: dict[str, list[int]] = defaultdict(list)
        for row, (said, text) in enumerate(captions):
            is_instruction = said.shape < 0 and text
            (self.instructions[text.lower().rstrip(".。")] if is_instruction else self.rows[said]).append(row)

    def drawing(self, batch: int, tokens: int) -> Tensor:
        groups = torch.randint(len(self.pictures.scenes), (batch,))
        members = torch.randint(3, (batch,))
        rows = [self._describing(Scene(*scene)) for scene in self.pictures.scenes[groups, members].tolist()]
        return self._loss(rows, self.pictures.latents[groups, members][:, None], tokens)

    def editing(self, batch: int, tokens: int) -> Tensor:
        groups = torch.randint(len(self.pictures.scenes), (batch, 1))
        members = torch.tensor(self.rng.choices([(0, 1), (1, 0), (0, 2), (2, 0)], k=batch))
        rows = []
        for after, before in self.pictures.scenes[groups, members].tolist():
            _, text = instruction(Scene(*before), Scene(*after), self.rng.randrange(2))
            rows.append(self.rng.choice(self.instructions[text]))
        return self._loss(rows, self.pictures.latents[groups, members], tokens)

    def _describing(self, scene: Scene) -> int:
        choices = [scene._replace(place=place, size=size) for place in (scene.place, -1) for size in (scene.size, -1)]
        return self.rng.choice(self.rows[self.rng.choice([said for said in choices if said in self.rows])])

    def _loss(self, rows: Sequence[int], latents: Tensor, tokens: int) -> Tensor:
        """`latents` is [batch, pictures, all tokens, TOKEN_VALUES]: the target, and any reference."""
        rows = [self.rows[NOTHING][0] if self.rng.random() < CAPTION_DROPOUT else row for row in rows]
        places = torch.randperm(GRID**2)[:tokens]
        clean, references = latents[:, 0, places], latents[:, 1:, places].flatten(1, 2)
        sigmas = torch.sigmoid(1.3 + 1.3 * torch.randn(len(rows)))
        noise = torch.randn_like(clean)

        frames = (10 * torch.arange(latents.shape[1])).repeat_interleave(tokens)
        places = places.repeat(latents.shape[1])
        velocity = self.dit(
            hidden_states=torch.cat([torch.lerp(clean, noise, sigmas[:, None, None]), references], dim=1),
            encoder_hidden_states=self.states[rows],
            timestep=sigmas,
            img_ids=torch.stack([frames, places // GRID, places % GRID, torch.zeros_like(places)], dim=1),
            txt_ids=F.pad(sampled_positions()[:, None], (3, 0)),
            joint_attention_kwargs={"attention_mask": _sampling_bias(places, tokens)[None, None]},
        ).sample
        return F.mse_loss(velocity[:, :tokens], noise - clean)


def _sampling_bias(places: Tensor, tokens: int) -> Tensor:
    """Return [seq_len, seq_len]. A token always sees those at its own place, which stand for no others."""
    text_len = PROMPT_LENGTH + SAMPLED_PADDING
    bias = torch.zeros(text_len + len(places), text_len + len(places))
    bias[:, PROMPT_LENGTH:text_len] = math.log((TEXT_LENGTH - PROMPT_LENGTH) / SAMPLED_PADDING)
    bias[:, text_len:] = math.log(GRID**2 / tokens)
    bias[text_len:, text_len:] *= places[:, None] != places
    return bias
