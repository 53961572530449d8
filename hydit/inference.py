"""Upstream's `End2End`, as a thin adapter over `Pipeline`. docs/upstream.md says what differs."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from hydit.catalog.layout import CONTROLNETS
from hydit.cli import options as shared
from hydit.cli import upstream
from hydit.components.rewriting import enhance
from hydit.components.vae import to_bytes
from hydit.config import get_args
from hydit.errors import InputError, require_range
from hydit.request.kinds import parse_weights
from hydit.request.request import Request, settled_seed
from hydit.request.sizes import MAX_IMAGES, PIXELS_PER_TOKEN
from hydit.request.table import Control

MAX_BATCH = 1000

Enhancer = Callable[[str], tuple[bool, str]]


class End2End:
    def __init__(self, args: argparse.Namespace, models_root_path: str | Path) -> None:
        """`args` comes from `get_args`, or is any namespace with some of its fields."""
        self.args = args
        options = argparse.Namespace(**vars(get_args([])) | vars(args))
        options.model_root = models_root_path
        upstream.apply(options, uses_lang=True)
        self.pipeline = shared.load_pipeline(options)
        upstream.check_against(options, self.pipeline.config.checkpoint.arch)
        self.root = Path(models_root_path) / "t2i"
        self.device = str(self.pipeline.device)
        self._options = options

    def load_torch_weights(self) -> None:
        """Load the DiT again, after a change of `args.dit_weight`."""
        self.pipeline.load(dit_weight=self.args.dit_weight)

    def predict(
        self,
        user_prompt: str,
        height: int = 1024,
        width: int = 1024,
        seed: int | None = None,
        enhanced_prompt: str | None = None,
        negative_prompt: str | None = None,
        infer_steps: int = 100,
        guidance_scale: float = 6,
        batch_size: int = 1,
        src_size_cond: int | Sequence[int] | None = (1024, 1024),
        sampler: str | None = None,
        use_style_cond: bool = False,
        controlnet: str | None = None,
        control_weight: float | str | Sequence[float] | None = None,
        image: Tensor | Image.Image | None = None,
        lora_ctrls: Sequence[Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """Return `images` and `seed`, as upstream does. A seed of 0 is random, and an empty negative prompt is the
        model's.
        """
        require_range("batch_size", batch_size, 1, MAX_BATCH)
        merged = self._options.lora_ckpt or []
        loras = list(merged) if isinstance(merged, list) else [merged]
        loras += [(lora["model"], lora["weight"]) for lora in lora_ctrls or ()]
        size_cond = src_size_cond or Request.size_cond
        first_seed = settled_seed(seed or -1)
        fields: dict[str, Any] = {
            "original_prompt": None if enhanced_prompt is None else user_prompt,
            "negative": negative_prompt or None,
            "size": (height - height % PIXELS_PER_TOKEN, width - width % PIXELS_PER_TOKEN),
            "steps": infer_steps,
            "guidance": guidance_scale,
            "sampler": sampler or self._options.sampler,
            "size_cond": (size_cond, size_cond) if isinstance(size_cond, int) else tuple(size_cond),
            "loras": loras,
            "control": self._control(controlnet, control_weight, image),
        }
        images: list[Image.Image] = []
        while len(images) < batch_size:
            count = min(batch_size - len(images), MAX_IMAGES)
            request = Request(enhanced_prompt or user_prompt, seed=first_seed + len(images), images=count, **fields)
            images += [picture.image for picture in self.pipeline.generate(request).pictures]
        return {"images": images, "seed": first_seed}

    def _control(
        self, name: str | None, weight: float | str | Sequence[float] | None, image: Tensor | Image.Image | None
    ) -> Control | None:
        if image is None or name == "None":
            return None
        if name is None:
            raise InputError(
                f"an image needs a controlnet; give the name of a file in {self.root.parent / CONTROLNETS}"
            )
        if isinstance(image, Tensor):  # From -1 to 1, with a batch of one.
            rgb, _ = to_bytes(image.cpu())
            image = Image.fromarray(rgb.contiguous().numpy())
        weight = parse_weights(weight) if isinstance(weight, str) else weight
        model = self.root.parent / CONTROLNETS / f"{name}.pt"
        return Control(image, weight=1.0 if weight is None else weight, edges="given", model=model)


def _rewrite(args: argparse.Namespace, prompt: str) -> tuple[bool, str]:
    return True, enhance(Request(prompt), args.enhance_model, args.device).prompt


def inferencer() -> tuple[argparse.Namespace, End2End, Enhancer | None]:
    args = get_args()
    return args, End2End(args, args.model_root), partial(_rewrite, args) if args.enhance else None
