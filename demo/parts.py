"""The demo's sizes, and the training of the parts that the DiT builds on: the text encoders and the VAE."""

import logging
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.captions import Scene, training_scenes, varied_caption
from demo.optimise import Trainer
from demo.scenes import Painter
from hydit.families.hunyuandit import BERT_TOKENIZER_FOLDER, T5_TOKENIZER_FOLDER
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.conditioning import TextEmbeddings
from hydit.families.hunyuandit.random_model import ModelSizes, save_tokenizers
from hydit.families.hunyuandit.text_encoders import bert_tokenizer, pad_or_truncate, t5_tokenizer

log = logging.getLogger(__name__)

MODEL_SIZES = ModelSizes(
    Architecture(depth=10, dim=96, head_dim=24, mlp_dim=256, bert_dim=32, t5_dim=32, pooled_dim=64),
    encoder_layers=2,
    encoder_head_dim=8,
    bert_vocabulary=96,
    t5_vocabulary=160,
    vae_channels=(16, 24, 32, 40),
    vae_layers=1,
    vae_groups=4,
)
CAPTIONS_PER_SCENE = 12


def caption_table() -> tuple[list[Scene], list[str]]:
    """CAPTIONS_PER_SCENE for each training scene in order, and last the empty caption."""
    rng = random.Random(0)
    pairs = [varied_caption(scene, rng) for scene in training_scenes() for _ in range(CAPTIONS_PER_SCENE)]
    return [said for said, _ in pairs] + [Scene(-1, -1, -1)], [caption for _, caption in pairs] + [""]


def tokenize(folder: Path, captions: Sequence[str], device: torch.device) -> list[Tensor]:
    """BERT's ids and mask, then T5's."""
    columns = []
    for ids, length in (
        (bert_tokenizer(folder / BERT_TOKENIZER_FOLDER), MODEL_SIZES.arch.bert_length),
        (t5_tokenizer(folder / T5_TOKENIZER_FOLDER), MODEL_SIZES.arch.t5_length),
    ):
        rows = [pad_or_truncate(ids(caption), length) for caption in captions]
        columns += [torch.cat(column).to(device) for column in zip(*rows, strict=True)]
    return columns


def encode(bert: Any, t5: Any, bert_ids: Tensor, bert_mask: Tensor, t5_ids: Tensor, t5_mask: Tensor) -> TextEmbeddings:
    return TextEmbeddings(
        bert(bert_ids, bert_mask).last_hidden_state, bert_mask, t5(t5_ids, t5_mask).last_hidden_state, t5_mask
    )


def train_encoders(folder: Path, device: torch.device, steps: int) -> dict[str, Any]:
    """Each encoder learns to make the caption's content readable from the mean of its states."""
    said, captions = caption_table()
    save_tokenizers(folder, captions, MODEL_SIZES.t5_vocabulary)
    tokens = tokenize(folder, captions, device)
    labels = torch.tensor(said, device=device) + 1
    bert = MODEL_SIZES.bert()
    t5 = MODEL_SIZES.t5()
    heads = [torch.nn.Linear(width, 9 * labels.shape[1]) for width in (bert.config.hidden_size, t5.config.d_model)]
    everything = torch.nn.ModuleList([bert, t5, *heads]).to(device)
    optimiser = torch.optim.AdamW(everything.parameters(), 5e-3)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        rows = torch.randint(len(captions), (128,), device=device)
        rows[0] = len(captions) - 1
        # Captions are short, and masked columns change nothing in the others.
        text = encode(bert, t5, *(column[rows, :48] for column in tokens))
        logits = (head(states.mean(dim=1)) for head, states in zip(heads, (text.bert, text.t5), strict=True))
        losses = torch.stack([F.cross_entropy(scores.unflatten(1, (9, -1)), labels[rows]) for scores in logits])
        optimiser.zero_grad()
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(everything.parameters(), 1.0)
        optimiser.step()
        rates.step()
        if (step + 1) % max(steps // 10, 1) == 0:
            log.info("encoders: step %d, losses %.4f and %.4f", step + 1, *losses.tolist())
    return {"bert": bert.state_dict(), "t5": t5.state_dict()}


def train_vae(device: torch.device, seconds: float, batch: int) -> dict[str, Any]:
    vae = MODEL_SIZES.vae().to(device)
    paint = Painter(device)
    scenes = torch.tensor(training_scenes(), device=device)

    def loss(count: int, height: int, width: int) -> Tensor:
        pictures = paint(scenes[torch.randint(len(scenes), (count,), device=device)], height, width)
        mean = vae.encode(pictures).latent_dist.mean.float()
        # Fixed noise against a penalty on size is the KL term for a fixed variance. It makes the decoder forgiving.
        error = vae.decode(mean + 0.03 * torch.randn_like(mean)).sample.float() - pictures
        return error.abs().mean() + error.square().mean() + 2e-3 * mean.square().mean()

    small = partial(loss, batch, 128, 128)
    order = [small, small, partial(loss, batch // 2, 256, 256), small, small, partial(loss, batch // 4, 256, 384)]
    Trainer(list(vae.parameters()), order, rate=4e-3).run("vae", seconds)
    return {"vae": vae.state_dict()}
