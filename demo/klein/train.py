"""Train the miniature FLUX.2 klein from the demo's scenes: python -m demo.klein.train"""

import argparse
import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from demo.klein import flow, text, vae
from demo.optimise import Trainer
from hydit.catalog.configs import Card
from hydit.host.devices import resolve_device
from hydit.models.locate import DEMOS

CARD = Card(
    description="a miniature FLUX.2 klein that only draws and recolours shapes",
    defaults={
        "steps": 20,
        "guidance": 2.0,
        "prompts": [
            "a red circle on a blue background",
            "黑色背景上的黄色星形",
            "a large green triangle on a white background",
            "橙色背景上左边的小的紫色正方形",
        ],
        "sizes": [(vae.SIDE, vae.SIDE)],
    },
    vocabulary=text.VOCABULARY,
)


def _once(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path, "cpu", weights_only=True)


def train_dit(loss: flow.FlowLoss, seconds: float, batch: int) -> dict[str, torch.Tensor]:
    """Edits are learnt far sooner than shapes. Each loss has about as many tokens."""
    whole = flow.GRID**2
    drawing = [*2 * [partial(loss.drawing, batch, whole // 4)], partial(loss.drawing, batch // 4, whole)]
    editing = [partial(loss.editing, batch // 2, whole // 4), partial(loss.editing, batch // 8, whole)]
    order = 4 * drawing + editing
    Trainer([*loss.dit.parameters(), *loss.probes.parameters()], order, rate=3e-3).run("dit", seconds)
    return loss.dit.state_dict()


def save(out: Path, dit_state: dict[str, torch.Tensor], autoencoder: Any, encoder: Any, tokenizer: Any) -> None:
    from diffusers import FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline, Flux2Transformer2DModel

    dit = Flux2Transformer2DModel(**flow.DIT_CONFIG)
    dit.load_state_dict({name: vae.padded_like(dit_state[name], like) for name, like in dit.state_dict().items()})
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    Flux2KleinPipeline(scheduler, autoencoder.half(), encoder.half(), tokenizer, dit.half()).save_pretrained(out)
    CARD.write(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEMOS["klein"])
    parser.add_argument("--work", type=Path, default=Path("build/klein"), help="parts found here are not made again")
    parser.add_argument("--encoder-steps", type=int, default=900)
    parser.add_argument("--vae-seconds", type=float, default=30)
    parser.add_argument("--dit-seconds", type=float, default=180)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--device", help="for the VAE and the DiT; the encoder trains on the CPU")
    options = parser.parse_args()
    device = resolve_device(options.device)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("demo").setLevel(logging.INFO)
    torch.manual_seed(0)
    work = options.work
    work.mkdir(parents=True, exist_ok=True)

    captions = text.every_caption()
    tokenizer = text.train_tokenizer(captions)
    encoder = text.new_encoder(tokenizer).eval().requires_grad_(False)
    train_encoder = partial(text.train_encoder, tokenizer, captions, options.encoder_steps)
    encoder.load_state_dict(_once(work / "encoder.pt", lambda: train_encoder().state_dict()))
    captions = list(dict.fromkeys(captions))
    ids = text.tokenize(tokenizer, [caption.text for caption in captions])
    states = _once(work / "states.pt", lambda: torch.cat([text.encode(encoder, some) for some in ids.split(64)]))

    scenes, latents = _once(work / "pictures.pt", lambda: tuple(flow.Pictures.draw()))
    variance, mean = torch.var_mean(latents.flatten(0, -2), 0)
    pictures = flow.Pictures(scenes, (latents - mean) / variance.sqrt())
    scale = math.sqrt(states.square().mean())
    loss = flow.FlowLoss(flow.new_dit(device), pictures, captions, states / scale)
    state = _once(work / "dit.pt", partial(train_dit, loss, options.dit_seconds, options.batch))
    state["context_embedder.weight"] /= scale

    autoencoder = vae.as_flux2_vae(
        _once(work / "vae.pt", partial(vae.train_vae, device, options.vae_seconds, max(options.batch // 8, 1))), latents
    )
    save(options.out, state, autoencoder, encoder, tokenizer)


if __name__ == "__main__":
    main()
