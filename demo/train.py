"""Train the demo model from nothing: python -m demo.train"""

import argparse
import logging
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from demo.captions import VOCABULARY
from demo.diffusion import BETA_END, SHARES, Diffusion
from demo.parts import MODEL_SIZES, caption_table, encode, tokenize, train_encoders, train_vae
from hydit.catalog.configs import Card
from hydit.families.hunyuandit import BERT_TOKENIZER_FOLDER, T5_TOKENIZER_FOLDER
from hydit.families.hunyuandit.random_model import save_models
from hydit.host.devices import resolve_device
from hydit.models.locate import DEMO_ROOT

CARD = Card(
    description="a miniature HunyuanDiT v1.2 that only draws shapes",
    defaults={
        "steps": 25,
        "guidance": 2.0,
        "prompts": [
            "a red circle on a blue background",
            "黑色背景上的黄色星形",
            "a large green triangle on a white background",
            "橙色背景上左边的小的紫色正方形",
            "a white star at the top on a purple background",
            "黄色背景上的大的蓝色圆形",
            "a small black square on the right on a red background",
            "绿色背景上下方的橙色三角形",
        ],
        "negative": "",
        "sizes": list(SHARES),
    },
    vocabulary=VOCABULARY,
)


def _start() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("demo").setLevel(logging.INFO)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")


def _once(path: Path, train: Callable[[], dict[str, Any]]) -> None:
    if not path.exists():
        torch.save(train(), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEMO_ROOT)
    parser.add_argument("--work", type=Path, default=Path("build/demo"), help="parts found here are not trained again")
    parser.add_argument("--device")
    parser.add_argument("--encoder-steps", type=int, default=800)
    parser.add_argument("--vae-seconds", type=float, default=45)
    parser.add_argument("--dit-seconds", type=float, default=180)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--pictures", type=int, default=40_000)
    options = parser.parse_args()
    device = resolve_device(options.device)
    work = options.work
    work.mkdir(parents=True, exist_ok=True)
    _start()

    parts = {
        work / "encoders.pt": partial(train_encoders, work, device, options.encoder_steps),
        work / "vae.pt": partial(train_vae, device, options.vae_seconds, options.batch // 4),
    }
    with ProcessPoolExecutor(len(parts), multiprocessing.get_context("spawn"), _start) as pool:
        running = pool.map(_once, parts, parts.values())
        diffusion = Diffusion(device, options.batch, options.pictures)
        list(running)
    models = {"bert": MODEL_SIZES.bert(), "t5": MODEL_SIZES.t5(), "vae": MODEL_SIZES.vae()}
    for path in parts:
        for name, state in torch.load(path, device, weights_only=True).items():
            models[name].to(device).requires_grad_(False).load_state_dict(state)
    bert, t5, vae = models.values()

    tokens = tokenize(work, caption_table()[1], device)
    for rows in torch.arange(len(tokens[0]), device=device).split(1024):
        for table, values in zip(diffusion.text, encode(bert, t5, *(column[rows] for column in tokens)), strict=True):
            table[rows] = values
    vae.register_to_config(scaling_factor=diffusion.draw(vae.half() if device.type == "cuda" else vae))
    diffusion.trainer.run("dit", options.dit_seconds)

    for folder in (BERT_TOKENIZER_FOLDER, T5_TOKENIZER_FOLDER):
        shutil.copytree(work / folder, options.out / folder, dirs_exist_ok=True)
    save_models(options.out, diffusion.dit, bert, t5, vae, BETA_END)
    CARD.write(options.out)


if __name__ == "__main__":
    main()
