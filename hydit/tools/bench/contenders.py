"""hydit and stock diffusers behind one call: make a request's pictures, and say how long a step took."""

import time
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from hydit.catalog.family import Family
from hydit.catalog.layout import variant_of
from hydit.components.precision import working_dtype
from hydit.errors import InputError
from hydit.host.devices import synchronize
from hydit.host.private_torch import allow_recompiles
from hydit.models.locate import ModelFiles
from hydit.pictures.png import Picture
from hydit.pipeline import Pipeline
from hydit.request.request import Job, Request
from hydit.request.sizes import token_count
from hydit.weights.pretrained import reading


class Timed(NamedTuple):
    pictures: list[Picture]
    step_seconds: float
    whole_steps: bool = True
    """False if the step cache or a guidance interval left out some of the model's operations."""
    note: str = ""


def is_diffusers_folder(files: ModelFiles) -> bool:
    return files.layout.is_diffusers and files.own_dit and not files.family.packed_in(files.dit)


def require_diffusers_folder(files: ModelFiles) -> None:
    if not is_diffusers_folder(files):
        raise InputError("the diffusers rows need a whole diffusers folder; choose --rows, or use --random-weights")


def stock_call(family: Family, job: Job) -> dict[str, Any]:
    """Return the arguments with which the family's stock pipeline does the job's work."""
    height, width = job.size
    counts = {"num_inference_steps": job.steps, "num_images_per_prompt": job.images, "height": height, "width": width}
    inputs = {"prompt": job.prompt, "negative_prompt": job.negative, "image": list(job.edit) or None}
    return {
        name: value for name, value in {**inputs, **counts, **family.stock_arguments(job)}.items() if value is not None
    }


class HyditContender:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.library = pipeline.backend.library
        self.dtype = pipeline.config.dtype

    def __call__(self, request: Request) -> Timed:
        job = self.pipeline.resolve(request)
        result = self.pipeline.generate(request)
        config = self.pipeline.config
        reference = config.files.family.reference_tokens(job, config.defaults)
        shape = self.pipeline.model.denoiser.dit.step_shapes(job.batch, token_count(job.size), reference)[0]
        note = self.pipeline.backend.notes.get(shape, "")
        whole = job == request.resolve(config.defaults)
        return Timed(result.pictures, result.seconds["sample"] / job.steps, whole, note)


def _convert_to_fp8(block: torch.nn.Module) -> None:
    """Give each token and each output channel a scale. As in hydit, the layers that modulate stay in 16 bits."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def is_converted(module: torch.nn.Module, name: str) -> bool:
        return isinstance(module, torch.nn.Linear) and "norm" not in name and "modulation" not in name

    # Inductor keeps the settings of the row `compiled`. torchao's own would stay for every later row.
    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(block, config, is_converted)


class DiffusersContender:
    """The family's stock pipeline in 16 bits. Compiled, it has `torch.compile` on each block."""

    def __init__(self, files: ModelFiles, device: torch.device, kind: str, precision: str | None = None) -> None:
        """`kind` is one of PEERS. cache-dit has its default settings. Of the precisions, only bf16 is heeded."""
        import diffusers

        require_diffusers_folder(files)
        self.cached = kind == "cache-dit"
        self.family = files.family
        self.device = device
        self.defaults = files.defaults
        self.library = f"diffusers {diffusers.__version__}, PyTorch {torch.__version__}"
        is_bf16 = precision == "bf16" or kind == "torchao"  # Its scales for each row need that.
        self.dtype = torch.bfloat16 if is_bf16 else working_dtype("auto", device, files.family.features)
        with reading(files.root):
            options = {"dtype": self.dtype, "variant": variant_of(files.dit)}
            loader = resolve_name(files.family.stock_loader or f"diffusers:{files.family.stock_pipeline}")
            self.pipe = loader.from_pretrained(files.root, **options)
        self.pipe.to(device).set_progress_bar_config(disable=True)
        if self.cached:
            import cache_dit

            cache_dit.enable_cache(self.pipe, cache_config=cache_dit.DBCacheConfig())
            self.library += f", cache-dit {cache_dit.__version__}"
        if kind == "diffusers":
            return
        torch.compiler.reset()
        allow_recompiles(64)
        for block in files.family.part("diffusers_models").Transformer.blocks_to_compile(self.pipe.transformer):
            if kind == "torchao":
                _convert_to_fp8(block)
            block.compile(dynamic=False)
        if kind == "torchao":
            self.library += f", torchao {version('torchao')}"

    def __call__(self, request: Request) -> Timed:
        job: Job = request.resolve(self.defaults)
        marks: list[float] = []

        def mark(pipe: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            if index in (0, job.steps - 1):
                synchronize(self.device)
                marks.append(time.perf_counter())
            return tensors

        generator = torch.Generator().manual_seed(job.seeds[0])
        images = self.pipe(**stock_call(self.family, job), generator=generator, callback_on_step_end=mark).images
        first, last = marks
        pictures = [Picture(image, job.record()) for image in images]
        return Timed(pictures, (last - first) / (job.steps - 1), whole_steps=not self.cached)
