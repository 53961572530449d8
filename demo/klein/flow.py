"""The miniature's DiT, its latents, and its flow-matching loss."""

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
    CENTRE,
    MEDIUM,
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
"""The timestep's sinusoids before this one are left unused, since a short training would fit only their noise."""
CAPTION_DROPOUT = 0.1
PROBE_WEIGHT = 0.2
CHOICES = 8
EDITS = ((0, 1), (1, 0), (0, 2), (2, 0))
"""The result and the photo, among the pictures of a group."""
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
    def draw(cls) -> "Pictures":
        """They are painted at half the size, which is quicker and gives nearly the same thumbnails."""
        rng = random.Random(0)
        firsts = [
            scene._replace(place=place, size=size)
            for scene in training_scenes()
            for place in (scene.place, CENTRE)
            for size in (scene.size, MEDIUM)
        ]
        groups = [[one, recoloured(one, "colour", rng), recoloured(one, "background", rng)] for one in firsts]
        scenes = torch.tensor(groups)
        latents = []
        for seed, some in enumerate(scenes.split(16)):
            thumbnails = [F.avg_pool2d(paint(members, seed, SIDE // 2), 4) for members in some.unbind(1)]
            latents.append(F.pixel_unshuffle(torch.stack(thumbnails, dim=1), 2).flatten(3).mT)
        return cls(scenes, torch.cat(latents))


def new_dit(device: torch.device) -> Any:
    """It has only the channels that are used. Its gates begin shut."""
    from diffusers import Flux2Transformer2DModel

    dit = Flux2Transformer2DModel(**DIT_CONFIG, in_channels=TOKEN_VALUES)
    for name, weight in dit.named_parameters():
        if "modulation" in name or name.startswith(("norm_out", "proj_out")):
            torch.nn.init.zeros_(weight)
    is_slow = (torch.arange(128) >= SLOW_FREQUENCIES).repeat(2)
    dit.time_guidance_embed.timestep_embedder.linear_1.weight.data *= is_slow
    _attend_nearby(dit)
    is_slow = is_slow.to(device)
    dit.time_guidance_embed.time_proj.register_forward_hook(lambda _module, _inputs, sinusoids: sinusoids * is_slow)
    return dit.to(device)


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
                losses.append(F.mse_loss(probe(F.layer_norm(states, states.shape[-1:])).float(), target))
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


def _caption_rows(scenes: Tensor, captions: Sequence[Caption]) -> tuple[Tensor, Tensor]:
    """Return CHOICES rows of `captions` for each picture of each group, and for each of its EDITS."""
    rng = random.Random(0)
    rows: dict[Scene | str, list[int]] = defaultdict(list)
    for row, (meant, text) in enumerate(captions):
        rows[meant if meant.shape >= 0 else text.lower().rstrip(".。")].append(row)

    def describing(scene: Scene) -> list[int]:
        return rng.choices(rows[scene], k=CHOICES)

    def instructing(after: Scene, before: Scene) -> list[int]:
        return [rng.choice(rows[instruction(before, after, choice % 2).text]) for choice in range(CHOICES)]

    groups = [[Scene(*scene) for scene in group] for group in scenes.tolist()]
    descriptions = [list(map(describing, group)) for group in groups]
    instructions = [[instructing(group[after], group[before]) for after, before in EDITS] for group in groups]
    return torch.tensor(descriptions), torch.tensor(instructions)


class FlowLoss:
    """Its tables are on the DiT's device, so that a loss can be part of a CUDA graph."""

    def __init__(self, dit: Any, pictures: Pictures, captions: Sequence[Caption], states: Tensor) -> None:
        """The pictures' latents are normalised, and `states` are those of the `captions`."""
        self.dit = dit
        self.device = dit.device
        self.probes = Probes(dit).to(self.device)
        self.empty_caption = captions.index(Caption(NOTHING, ""))
        descriptions, instructions = _caption_rows(pictures.scenes, captions)
        tables = (
            states,
            pictures.latents,
            _outlines(pictures.latents),
            descriptions,
            instructions,
            torch.tensor(EDITS),
        )
        self.states, self.latents, self.outlines, self.descriptions, self.instructions, self.edits = (
            table.to(self.device) for table in tables
        )

    def drawing(self, batch: int, tokens: int) -> Tensor:
        groups, members, choices = self._random_indexes(self.descriptions, batch)
        latents = self.latents[groups, members][:, None]
        return self._loss(self.descriptions[groups, members, choices], latents, groups, tokens)

    def editing(self, batch: int, tokens: int) -> Tensor:
        groups, edits, choices = self._random_indexes(self.instructions, batch)
        latents = self.latents[groups[:, None], self.edits[edits]]
        return self._loss(self.instructions[groups, edits, choices], latents, groups, tokens)

    def _random_indexes(self, table: Tensor, batch: int) -> list[Tensor]:
        return [torch.randint(size, (batch,), device=self.device) for size in table.shape]

    def _loss(self, rows: Tensor, latents: Tensor, groups: Tensor, tokens: int) -> Tensor:
        """`latents` is [batch, pictures, GRID**2, TOKEN_VALUES]: the target, and any reference.

        The DiT sees only `tokens` places of each. A picture's tokens are much alike, so more pictures teach more.
        """
        batch, pictures = latents.shape[:2]
        rows = rows.masked_fill(torch.rand(batch, device=self.device) < CAPTION_DROPOUT, self.empty_caption)
        places = torch.rand(GRID**2, device=self.device).argsort()[:tokens]
        clean, references = latents[:, 0, places], latents[:, 1:, places].flatten(1, 2)
        sigmas = torch.sigmoid(1.3 + 1.3 * torch.randn(batch, device=self.device))
        noise = torch.randn_like(clean)

        frames = 10 * torch.arange(pictures, device=self.device).repeat_interleave(tokens)
        img_ids = torch.stack([frames, places.repeat(pictures) // GRID, places.repeat(pictures) % GRID, 0 * frames], 1)
        text_len = PROMPT_LENGTH + SAMPLED_PADDING
        bias = noise.new_zeros(1, 1, 1, text_len + len(frames))  # Each sampled key stands for those that are left out.
        bias[..., PROMPT_LENGTH:text_len].fill_(math.log((TEXT_LENGTH - PROMPT_LENGTH) / SAMPLED_PADDING))
        bias[..., text_len:].fill_(math.log(GRID**2 / tokens))
        velocity = self.dit(
            hidden_states=torch.cat([torch.lerp(clean, noise, sigmas[:, None, None]), references], dim=1),
            encoder_hidden_states=self.states[rows],
            timestep=sigmas,
            img_ids=img_ids,
            txt_ids=F.pad(sampled_positions(self.device)[:, None], (3, 0)),
            joint_attention_kwargs={"attention_mask": bias},
        ).sample
        error = F.mse_loss(velocity[:, :tokens].float(), noise - clean)
        return error + self.probes.loss(places, references, self.outlines[groups])
