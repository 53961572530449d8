"""The miniature's DiT, its latents, and its flow-matching loss, which is cheap enough for one CPU core."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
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
from demo.klein.vae import SIDE, TOKEN_VALUES, paint

GRID = SIDE // 16
SLOW_FREQUENCIES = 56
"""The timestep's sinusoids before this one are left unused, since a short training would only fit their noise."""
CAPTION_DROPOUT = 0.1
PROBE_WEIGHT = 0.2
DIT_CONFIG = {
    "num_layers": 4,
    "num_single_layers": 3,
    "num_attention_heads": 1,
    "joint_attention_dim": 96,
    "mlp_ratio": 2.0,
    "guidance_embeds": False,
}


def recoloured(scene: Scene, part: str, rng: random.Random, held_out: bool = False) -> Scene:
    """Return the scene with another "colour" or "background", so that it is held out of training, or is not."""
    others = (colour for colour in range(len(COLOURS)) if colour not in (scene.colour, scene.background))
    changed = (scene._replace(**{part: colour}) for colour in others)
    return rng.choice([one for one in changed if one.held_out == held_out])


class Pictures(NamedTuple):
    """Groups of three: a scene, the same in another colour, and the same on another background."""

    scenes: Tensor
    """[groups, 3, fields of a Scene]."""
    latents: Tensor
    """[groups, 3, tokens, TOKEN_VALUES]."""

    @classmethod
    def draw(cls, rounds: int) -> "Pictures":
        """Each round has a group for every training scene. Half the size is quicker, and gives nearly the same."""
        rng = random.Random(0)
        firsts = rounds * training_scenes()
        groups = [[one, recoloured(one, "colour", rng), recoloured(one, "background", rng)] for one in firsts]
        scenes = torch.tensor(groups)
        latents = []
        for seed, some in enumerate(scenes.split(16)):
            thumbnails = [F.avg_pool2d(paint(members, seed, SIDE // 2), 4) for members in some.unbind(1)]
            latents.append(F.pixel_unshuffle(torch.stack(thumbnails, dim=1), 2).flatten(3).mT)
        return cls(scenes, torch.cat(latents))


def new_dit() -> Any:
    """It has only the channels that are used. Its gates begin shut."""
    from diffusers import Flux2Transformer2DModel

    dit = Flux2Transformer2DModel(**DIT_CONFIG, in_channels=TOKEN_VALUES)
    for name, weight in dit.named_parameters():
        if "modulation" in name or name.startswith(("norm_out", "proj_out")):
            torch.nn.init.zeros_(weight)
    is_slow = (torch.arange(128) >= SLOW_FREQUENCIES).repeat(2)
    dit.time_guidance_embed.time_proj.register_forward_hook(lambda _module, _inputs, sinusoids: sinusoids * is_slow)
    dit.time_guidance_embed.timestep_embedder.linear_1.weight.data *= is_slow
    _attend_nearby(dit)
    return dit


@torch.no_grad()
def _attend_nearby(dit: Any) -> None:
    """Make the image's tokens begin by attending to their neighbours, which would take long to learn with no biases.

    The modulation shifts one channel by a constant, and the queries and keys take it onto RoPE's rows and columns.
    """
    time = F.silu(dit.time_guidance_embed(torch.linspace(0, 1000, 200), None))
    gram = time.T @ time + 1e-2 * torch.eye(time.shape[1])
    dit.double_stream_modulation_img.linear.weight[0] = 6 * torch.linalg.solve(gram, time.sum(0))
    for block in dit.transformer_blocks[1:3]:
        pairs = 2 * torch.arange(5)
        for norm in (block.attn.norm_q, block.attn.norm_k):
            norm.weight.fill_(1.4)
        for layer in (block.attn.to_q, block.attn.to_k):
            layer.weight[torch.cat([32 + pairs, 64 + pairs]), 0] = 1


class Probes(torch.nn.Module):
    """Linear readers of the double blocks' outputs, which are dropped after training.

    Their losses teach at once what takes long to find: a token's place, its reference, and where the shape lies.
    """

    def __init__(self, dit: Any) -> None:
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(dit.inner_dim, count) for count in (6, TOKEN_VALUES, 6))
        self._states: dict[int, Tensor] = {}
        for head, index in enumerate((0, 1, 3)):
            dit.transformer_blocks[index].register_forward_hook(partial(self._keep, head))

    def _keep(self, head: int, _block: object, _inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
        self._states[head] = outputs[1]

    def loss(self, places: Tensor, references: Tensor, outlines: Tensor) -> Tensor:
        """`outlines` has each sample's centre and radius, in the units of `_coordinates`."""
        coordinates = _coordinates(places).expand(len(outlines), -1, -1)
        centre, radius = outlines[:, None].expand(-1, len(places), -1).split([2, 1], dim=-1)
        offset = (coordinates - centre) / radius
        near = (3 / offset.norm(dim=-1, keepdim=True)).clamp(max=1) * offset
        wanted = [
            torch.cat([2 * coordinates, (2 * coordinates).sin(), (2 * coordinates).cos()], dim=-1),
            references,
            torch.cat([2 * centre, 6 * (radius - 0.7), near / 2, near.norm(dim=-1, keepdim=True) - 2], dim=-1),
        ]
        losses = []
        for head, (probe, target) in enumerate(zip(self.heads, wanted, strict=True)):
            states = self._states[head][:, : len(places)]
            if target.numel():
                losses.append(F.mse_loss(probe(F.layer_norm(states, states.shape[-1:])), target))
        return PROBE_WEIGHT * torch.stack(losses).sum()


def _coordinates(places: Tensor) -> Tensor:
    """Return each token's row and column, with a mean of 0 and a deviation of about 1."""
    return (torch.stack([places // GRID, places % GRID], dim=-1) - (GRID - 1) / 2) / (0.3 * GRID)


def _outlines(latents: Tensor) -> Tensor:
    """Return the centre and the radius of each group's shape, which is where its first two pictures differ."""
    difference = (latents[:, 0] - latents[:, 1]).abs().sum(-1)
    cover = difference / difference.amax(-1, keepdim=True)
    area = cover.sum(-1, keepdim=True)
    return torch.cat([cover @ _coordinates(torch.arange(GRID**2)) / area, (area / math.pi).sqrt() / (0.3 * GRID)], -1)


class FlowLoss:
    """A step may see a sample of the tokens. Their keys then get a bias, by which each stands for those left out."""

    def __init__(self, dit: Any, pictures: Pictures, captions: Sequence[Caption], states: Tensor) -> None:
        """The pictures' latents are normalised, and `states` are those of the `captions`."""
        self.dit = dit
        self.probes = Probes(dit)
        self.pictures = pictures
        self.outlines = _outlines(pictures.latents)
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
        return self._loss(rows, self.pictures.latents[groups, members][:, None], self.outlines[groups], tokens)

    def editing(self, batch: int, tokens: int) -> Tensor:
        groups = torch.randint(len(self.pictures.scenes), (batch, 1))
        members = torch.tensor(self.rng.choices([(0, 1), (1, 0), (0, 2), (2, 0)], k=batch))
        rows = []
        for after, before in self.pictures.scenes[groups, members].tolist():
            _, text = instruction(Scene(*before), Scene(*after), self.rng.randrange(2))
            rows.append(self.rng.choice(self.instructions[text]))
        return self._loss(rows, self.pictures.latents[groups, members], self.outlines[groups[:, 0]], tokens)

    def _describing(self, scene: Scene) -> int:
        choices = [scene._replace(place=place, size=size) for place in (scene.place, -1) for size in (scene.size, -1)]
        return self.rng.choice(self.rows[self.rng.choice([said for said in choices if said in self.rows])])

    def _loss(self, rows: Sequence[int], latents: Tensor, outlines: Tensor, tokens: int) -> Tensor:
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
        return F.mse_loss(velocity[:, :tokens], noise - clean) + self.probes.loss(places[:tokens], references, outlines)


def _sampling_bias(places: Tensor, tokens: int) -> Tensor:
    """Return [seq_len, seq_len]. A token always sees those at its own place, which stand for no others."""
    text_len = PROMPT_LENGTH + SAMPLED_PADDING
    bias = torch.zeros(text_len + len(places), text_len + len(places))
    bias[:, PROMPT_LENGTH:text_len] = math.log((TEXT_LENGTH - PROMPT_LENGTH) / SAMPLED_PADDING)
    bias[:, text_len:] = math.log(GRID**2 / tokens)
    bias[text_len:, text_len:] *= places[:, None] != places
    return bias
