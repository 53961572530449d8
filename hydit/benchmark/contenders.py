"""hydit and stock diffusers behind one call: make a request's pictures, and say how long a step took."""

import time
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from hydit.devices import synchronize, working_dtype
from hydit.errors import InputError
from hydit.pictures import Picture
from hydit.pipeline import Pipeline
from hydit.request import Job, Request, token_count
from hydit.weights.layout import DIFFUSERS
from hydit.weights.locate import ModelFiles
from hydit.weights.pretrained import reading


class Made(NamedTuple):
    pictures: list[Picture]
    step_seconds: float
    whole_steps: bool = True
    """False if some steps took a short cut, so that their operations are not those of the model."""
    note: str = ""


class Ours:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.library = pipeline, pipeline.backend.library

    def __call__(self, request: Request) -> Made:
        job, result = self.pipeline.resolve(request), self.pipeline.generate(request)
        note = self.pipeline.backend.notes.get((2 * job.images, token_count(job.size)), "")
        whole = job == request.resolve(self.pipeline.defaults)
        return Made(result.pictures, result.seconds["sample"] / job.steps, whole, note)


class Stock:
    """`HunyuanDiTPipeline` in fp16. Compiled, it has fused QKV and `torch.compile` on each block, for each shape."""

    def __init__(self, files: ModelFiles, device: torch.device, compiled: bool) -> None:
        import diffusers

        if files.layout is not DIFFUSERS or not files.own_dit:
            raise InputError("the diffusers rows need a whole diffusers folder; choose --rows, or use --random-weights")
        self.device, self.defaults = device, files.defaults
        self.library = f"diffusers {diffusers.__version__}, PyTorch {torch.__version__}"
        with reading(files.root):
            self.pipe = diffusers.HunyuanDiTPipeline.from_pretrained(files.root, dtype=working_dtype("auto", device))
        self.pipe.to(device).set_progress_bar_config(disable=True)
        if compiled:
            torch.compiler.reset()
            torch._dynamo.config.recompile_limit = 64  # Or later cases would run eagerly.
            self.pipe.transformer.fuse_qkv_projections()
            for block in self.pipe.transformer.blocks:
                block.compile(dynamic=False)

    def __call__(self, request: Request) -> Made:
        job: Job = request.resolve(self.defaults)
        marks: list[float] = []

        def mark(pipe: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            if index in (0, job.steps - 1):
                synchronize(self.device)
                marks.append(time.perf_counter())
            return tensors

        images = self.pipe(
            job.prompt,
            *job.size,
            negative_prompt=job.negative,
            num_inference_steps=job.steps,
            guidance_scale=job.guidance,
            num_images_per_prompt=job.images,
            use_resolution_binning=False,
            callback_on_step_end=mark,
        ).images
        return Made([Picture(image, asdict(job)) for image in images], (marks[1] - marks[0]) / (job.steps - 1))
