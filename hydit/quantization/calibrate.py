"""Measuring, on real sampling runs, what an 8-bit conversion needs to know."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from hydit.backends.base import Backend
from hydit.backends.denoiser import Denoiser
from hydit.backends.probes import relative_error
from hydit.devices import working_dtype
from hydit.model.architecture import LATENT_CHANNELS, PATCH
from hydit.model.conditioning import PROMPT_MATRICES
from hydit.model.dit import Conditioning, DiT, Step
from hydit.model.eight_bit import Format
from hydit.model.stages import run_eagerly
from hydit.quantization.convert import PARTS, block_peaks, convert_part
from hydit.quantization.scales import Scales, default_path, fingerprint
from hydit.request import Request
from hydit.resident import Resident
from hydit.weights.checkpoint import read_checkpoint

if TYPE_CHECKING:
    from hydit.pipeline import Pipeline

log = logging.getLogger(__name__)

STEPS = 8  # For each prompt. They span the schedule, which is all that ranges depend on.
SAMPLES, SAMPLE_SIDE = 4, 64  # Sensitivity is judged on this many steps, cropped to this many latents a side.
HARMLESS, HARMFUL, SHARE = 2e-3, 0.1, 0.1
"""Converting a part alone moves the output by some relative error. The part is sensitive if that is over HARMFUL, or
if it is over HARMLESS and makes up more than SHARE of the summed squares of all parts' errors."""


class _Peaks(TorchFunctionMode):
    """Notes the largest magnitude in each input channel of the layers that can be converted."""

    def __init__(self, dit: DiT) -> None:
        super().__init__()
        self._names = {  # By the bias, which is always on the device.
            id(block[f"{layer}.bias"]): f"blocks.{index}.{layer}"
            for index, block in enumerate(dit.blocks)
            for layers in PARTS.values()
            for layer in layers
        }
        self.peaks: dict[str, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and (name := self._names.get(id(args[-1]))):
            peak = args[0].abs().flatten(0, -2).amax(dim=0).float()
            self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
        return func(*args, **(kwargs or {}))


class _Sample(NamedTuple):
    latents: Tensor
    timestep: Tensor
    conditioning: Conditioning
    rotary: tuple[Tensor, Tensor]


class _Recorder(Denoiser):
    """Keeps the prompt's branch of the chosen calls, cropped."""

    def __init__(self, dit: DiT, chosen: Sequence[int]) -> None:
        super().__init__(dit, Backend())
        self._chosen, self._calls = chosen, 0
        self.samples: list[_Sample] = []

    def __call__(
        self, latents: Tensor, timestep: Tensor, conditioning: Conditioning, rotary: Any, *_: Any, **__: Any
    ) -> Step:
        if self._calls in self._chosen:
            side, grid = SAMPLE_SIDE // PATCH, (latents.shape[2] // PATCH, latents.shape[3] // PATCH)
            cos, sin = (table.unflatten(0, grid)[:side, :side].flatten(0, 1) for table in rotary)
            crop = latents[-1:, :, :SAMPLE_SIDE, :SAMPLE_SIDE]
            self.samples.append(_Sample(crop, timestep[-1:], conditioning.rows(slice(-1, None)), (cos, sin)))
        self._calls += 1
        return super().__call__(latents, timestep, conditioning, rotary)


def _part_errors(dit: DiT, samples: list[_Sample], peaks: dict[str, Tensor], form: Format) -> dict[str, float]:
    latents, timesteps, conditionings, rotaries = zip(*samples, strict=True)
    extra, keys, values, *_ = zip(*conditionings, strict=True)
    conditioning = Conditioning(torch.cat(extra), torch.cat(keys, dim=1), torch.cat(values, dim=1))

    def predict(model: DiT) -> Tensor:
        step = model.step(run_eagerly, torch.cat(latents), torch.cat(timesteps), conditioning, rotaries[0])
        return step.output[:, :LATENT_CHANNELS]

    expected, errors = predict(dit), {}
    for index in tqdm(range(dit.arch.depth), "Finding sensitive layers", unit="block", leave=False):
        block = {name: tensor.to(dit.device) for name, tensor in dit.blocks[index].items()}
        for part in PARTS:
            trial = copy.copy(dit)
            trial.blocks = list(dit.blocks)
            trial.blocks[index] = convert_part(block, part, block_peaks(peaks, index), form)
            errors[f"blocks.{index}.{part}"] = min(relative_error(predict(trial), expected), 1e9)
    return errors


@torch.no_grad()
def calibrate(pipeline: "Pipeline", dit: DiT, form: Format, prompts: Sequence[str]) -> Scales:
    """`dit` is the pipeline's DiT before any conversion."""
    calls = len(prompts) * STEPS
    # Different prompts, and a different stretch of the schedule for each.
    chosen = [(i * len(prompts) // SAMPLES * STEPS + i * STEPS // SAMPLES + 1) % calls for i in range(SAMPLES)]
    recorder = _Recorder(dit, chosen)
    with _Peaks(dit) as seen:
        for seed, prompt in enumerate(tqdm(prompts, "Measuring ranges", unit="prompt", leave=False)):
            job = Request(prompt, steps=STEPS, sampler="euler", seed=seed).resolve(pipeline.defaults)
            pipeline.sample(job, pipeline.guide(job, recorder))
    errors = _part_errors(dit, recorder.samples, seen.peaks, form)
    limit = min(HARMFUL, max(HARMLESS, math.sqrt(SHARE) * math.hypot(*errors.values())))
    sensitive = [part for part, error in errors.items() if error > limit]
    log.info("%d of %d parts stay in 16 bits: %s", len(sensitive), len(errors), ", ".join(sensitive) or "none")
    peaks = {name: peak.cpu() for name, peak in seen.peaks.items()}
    weights = fingerprint(read_checkpoint(pipeline.files.dit, pipeline.files.load_key))
    return Scales(weights, form.name, list(prompts), errors, sensitive, peaks)


def _unconverted_dit(pipeline: "Pipeline") -> DiT:
    """With --low-vram its large matrices stay on the host, so that it fits where 8 bits do."""
    large = (*PROMPT_MATRICES, *(f"{layer}.weight" for layers in PARTS.values() for layer in layers))
    dtype = working_dtype("auto", pipeline.device)
    return Resident(pipeline.files, pipeline.device, dtype, None, large if pipeline.low_vram else ()).dit


def stored_scales(pipeline: "Pipeline", form: Format) -> Scales:
    """Those of the pipeline's settings, made first if there are none. It needs the pipeline's encoders alone."""
    settings, weights = pipeline.settings, fingerprint(read_checkpoint(pipeline.files.dit, pipeline.files.load_key))
    path = Path(settings.scales or default_path(settings.engine_dir, weights, form.name))
    if not (settings.scales or path.exists()):
        log.info("Calibrating %s for these weights, once. The scales go to %s", form.name, path)
        calibrate(pipeline, _unconverted_dit(pipeline), form, pipeline.defaults.prompts).write(path)
        torch.cuda.empty_cache()
    return Scales.read(path, weights, form.name)
