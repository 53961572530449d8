"""A block's linear layers in 8 bits, and measuring on real sampling runs what that quantisation needs to know."""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from hydit.backends.base import Backend
from hydit.backends.checks import relative_error
from hydit.backends.denoiser import Denoiser
from hydit.families.hunyuandit.architecture import LATENT_CHANNELS, PATCH
from hydit.families.hunyuandit.conditioning import TextEmbeddings, latent_shape, prompt_conditioning
from hydit.families.hunyuandit.dit import HunyuanConditioning, HunyuanDiT, sample_plainly
from hydit.families.hunyuandit.scales import Scales
from hydit.host.activity import report_progress
from hydit.host.devices import device_guard
from hydit.request.features import Defaults
from hydit.request.request import Job, Request
from hydit.request.settings import Schedule
from hydit.sampling.loop import GuidedDenoiser, denoise
from hydit.sampling.noise import RunNoise
from hydit.sampling.schedule import sampler_for
from hydit.sampling.step_kinds import StepKind, step_kinds
from hydit.stages.layers import Weights
from hydit.stages.quantization import EightBitFormat
from hydit.stages.stage import Step, run_eagerly

log = logging.getLogger(__name__)

# The layers of a sublayer change precision together, which keeps the number of engines small. The skip merges, the
# embedders and the final layer carry the whole signal and little of the work, so they are never quantised.
SUBLAYERS = {
    "attention": ("attn1.Wqkv", "attn1.out_proj", "attn2.q_proj", "attn2.out_proj"),
    "mlp": ("mlp.fc1", "mlp.fc2"),
}
QUANTIZED_LAYERS = SUBLAYERS["attention"] + SUBLAYERS["mlp"]
# Layers whose output is all that a quantised layer reads, so that its input scale costs nothing at run time.
_FOLDS = {"attn1.Wqkv": ("norm1", "default_modulation.1"), "attn2.q_proj": ("norm3",), "mlp.fc1": ("norm2",)}
HEADROOM = 1.25  # Over the largest activation seen, for INT8. FP8 has far more by nature.


def _floored(values: Tensor) -> Tensor:
    return torch.maximum(values, values.max() * 1e-4 + 1e-12)


def _input_scale(weight: Tensor, amax: Tensor, form: EightBitFormat) -> Tensor:
    """Share each input channel's range evenly between activation and weight (Xiao et al., SmoothQuant)."""
    amax = _floored(amax)
    magnitudes = weight.abs()
    if form.dtype.is_floating_point:
        weight_range = _floored(magnitudes.amax(dim=0)) / form.weight_step
        return (weight_range / (amax / form.input_step)).sqrt()
    # Each output channel gets a scale of its own later, so only its proportions count.
    proportions = magnitudes / _floored(magnitudes.amax(dim=1, keepdim=True))
    scale = (_floored(proportions.amax(dim=0)) / amax).sqrt()
    return scale * (form.limit * form.input_step / HEADROOM / (amax * scale).max())


def quantize_sublayer(
    block: Weights, sublayer: str, amax: Mapping[str, Tensor], form: EightBitFormat
) -> dict[str, Tensor]:
    """`amax` has, for each layer, the largest magnitude seen in each input channel."""
    quantized = dict(block)
    for layer in SUBLAYERS[sublayer]:
        dtype = block[f"{layer}.weight"].dtype
        weight = block[f"{layer}.weight"].float()
        scale = _input_scale(weight, amax[layer].to(weight.device), form)
        scale = scale.clamp(2**-12, 2**12).to(dtype)
        if layer in _FOLDS:
            for producer in _FOLDS[layer]:
                for name in (f"{producer}.weight", f"{producer}.bias"):
                    quantized[name] = block[name] * (scale if block[name].ndim == 1 else scale[:, None])
        else:
            quantized[f"{layer}.input_scale"] = scale
        weight = weight / scale
        if not form.dtype.is_floating_point:
            output_scale = weight.abs().amax(dim=1) / (form.limit * form.weight_step)
            output_scale = output_scale.clamp(min=2**-14).to(dtype)
            quantized[f"{layer}.output_scale"] = output_scale
            weight = weight / output_scale[:, None]
        quantized[f"{layer}.weight"] = form.encode(weight, form.weight_step)
    return quantized


def block_amax(amax: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    return {layer: amax[f"blocks.{index}.{layer}"] for layer in QUANTIZED_LAYERS}


def quantize_block(
    block: Weights, index: int, amax: Mapping[str, Tensor], sensitive: Collection[str], form: EightBitFormat
) -> dict[str, Tensor]:
    """`sensitive` names the sublayers to leave as they are, such as "blocks.0.mlp"."""
    for sublayer in SUBLAYERS:
        if f"blocks.{index}.{sublayer}" not in sensitive:
            block = quantize_sublayer(block, sublayer, block_amax(amax, index), form)
    return dict(block)


def quantize_meta_dit(dit: HunyuanDiT, sensitive: Collection[str], form: EightBitFormat) -> HunyuanDiT:
    """Return the shapes and types that quantising each block would give.

    Quantising the meta tensors themselves would import PyTorch's compiler, which a loading thread must not do.
    """
    weights = dict(dit.weights)
    for index, (sublayer, layers) in itertools.product(range(dit.arch.depth), SUBLAYERS.items()):
        if f"blocks.{index}.{sublayer}" in sensitive:
            continue
        for layer in layers:
            name = f"blocks.{index}.{layer}"
            weight = weights[f"{name}.weight"]
            weights[f"{name}.weight"] = weight.new_empty(weight.shape, dtype=form.dtype)
            if layer not in _FOLDS:
                weights[f"{name}.input_scale"] = weight.new_empty(weight.shape[1])
            if not form.dtype.is_floating_point:
                weights[f"{name}.output_scale"] = weight.new_empty(weight.shape[0])
    return HunyuanDiT(dit.arch, weights)


STEPS = 8  # For each prompt. They span the schedule, which is all that ranges depend on.
PLAIN_TIMESTEPS = [round(999 * step / (STEPS - 1)) for step in reversed(range(STEPS))]
SAMPLES = 4  # Sensitivity is judged on this many steps,
SAMPLE_SIDE = 64  # cropped to this many latents a side.
# Quantising a sublayer alone moves the output by some relative error. It is sensitive if that is over HARMFUL, or if
# it is over HARMLESS and makes up more than SHARE of the summed squares of all sublayers' errors.
HARMLESS = 2e-3
HARMFUL = 0.1
SHARE = 0.1


class _AmaxObserver(TorchFunctionMode):
    """Notes the largest magnitude in each input channel of the layers that can be quantised."""

    def __init__(self, dit: HunyuanDiT) -> None:
        super().__init__()
        self._names = {  # By the bias, which is always on the device.
            id(block[f"{layer}.bias"]): f"blocks.{index}.{layer}"
            for index, block in enumerate(dit.blocks)
            for layer in QUANTIZED_LAYERS
        }
        self.amax: dict[str, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self._names.get(id(args[-1])) if func is F.linear else None
        if name:
            latest = args[0].abs().flatten(0, -2).amax(dim=0).float()
            self.amax[name] = torch.maximum(latest, self.amax.get(name, latest))
        return func(*args, **(kwargs or {}))


class _Sample(NamedTuple):
    latents: Tensor
    timestep: Tensor
    conditioning: HunyuanConditioning


class _Recorder(Denoiser):
    """Keeps the prompt's branch of the chosen calls, cropped."""

    def __init__(self, dit: HunyuanDiT, chosen: Sequence[int]) -> None:
        super().__init__(dit, Backend())
        self._chosen = chosen
        self._calls = 0
        self.samples: list[_Sample] = []

    def __call__(self, latents: Tensor, timestep: Tensor, conditioning: Any, deep: Tensor | None = None) -> Step:
        if self._calls in self._chosen:
            side = SAMPLE_SIDE // PATCH
            grid = (latents.shape[2] // PATCH, latents.shape[3] // PATCH)
            cos, sin = (table.unflatten(0, grid)[:side, :side].flatten(0, 1) for table in conditioning.rope)
            crop = latents[-1:, :, :SAMPLE_SIDE, :SAMPLE_SIDE]
            cropped = conditioning.select_samples(slice(-1, None))._replace(rope=(cos, sin))
            self.samples.append(_Sample(crop, timestep[-1:], cropped))
        self._calls += 1
        return super().__call__(latents, timestep, conditioning)


def _batched(samples: list[_Sample]) -> _Sample:
    conditioning = HunyuanConditioning(
        torch.cat([sample.conditioning.extra for sample in samples]),
        torch.cat([sample.conditioning.text_k for sample in samples], dim=1),
        torch.cat([sample.conditioning.text_v for sample in samples], dim=1),
        samples[0].conditioning.rope,
    )
    latents = torch.cat([sample.latents for sample in samples])
    timesteps = torch.cat([sample.timestep for sample in samples])
    return _Sample(latents, timesteps, conditioning)


def _sublayer_errors(
    dit: HunyuanDiT, batch: _Sample, amax: dict[str, Tensor], form: EightBitFormat
) -> dict[str, float]:
    def predict(model: HunyuanDiT) -> Tensor:
        return model.step(run_eagerly, *batch).output[:, :LATENT_CHANNELS]

    expected = predict(dit)
    errors = {}
    for index in tqdm(range(dit.arch.depth), "Finding sensitive layers", unit="block", leave=False):
        report_progress(index, dit.arch.depth)
        block = {name: tensor.to(dit.device) for name, tensor in dit.blocks[index].items()}
        for sublayer in SUBLAYERS:
            trial = copy.copy(dit)
            trial.blocks = list(dit.blocks)
            trial.blocks[index] = quantize_sublayer(block, sublayer, block_amax(amax, index), form)
            errors[f"blocks.{index}.{sublayer}"] = min(relative_error(predict(trial), expected), 1e9)
    return errors


def _sampled_calls(prompts: int) -> list[int]:
    """Different prompts, and a different stretch of the schedule for each."""
    calls = []
    for index in range(SAMPLES):
        prompt = index * prompts // SAMPLES
        step = index * STEPS // SAMPLES + 1
        calls.append(prompt * STEPS + step)
    return calls


def calibration_jobs(prompts: Sequence[str], defaults: Defaults) -> list[Job]:
    requests = (Request(prompt, steps=STEPS, sampler="euler", seed=seed) for seed, prompt in enumerate(prompts))
    return [request.resolve(defaults) for request in requests]


def _report_step(run: int, runs: int, done: int, steps: int) -> None:
    report_progress(run * steps + done, runs * steps)


@torch.no_grad()
def measure_scales(
    dit: HunyuanDiT,
    weights: str,
    form: EightBitFormat,
    schedule: Schedule | None,
    runs: Sequence[tuple[Job, TextEmbeddings]],
) -> Scales:
    """`dit` is unquantised, and `weights` is its checkpoint's digest. Each job comes with its branches' text.

    With no `schedule`, the released models' is followed, without diffusers, which a ComfyUI may not have.
    """
    recorder = _Recorder(dit, _sampled_calls(len(runs)))
    with device_guard(dit.device), _AmaxObserver(dit) as seen:
        for index, (job, text) in enumerate(tqdm(runs, "Measuring ranges", unit="prompt", leave=False)):
            progress = partial(_report_step, index, len(runs))
            guided = GuidedDenoiser(recorder, prompt_conditioning(job, dit, text), job.guidance, latent_shape(job))
            noise = RunNoise.of(job, guided.shape, dit.device)
            if schedule:
                sampler = sampler_for(job, schedule)
                denoise(guided, sampler, step_kinds(job, sampler), noise, progress)
            else:
                progress(0, STEPS)
                whole_step = partial(guided, kind=StepKind(job.guided, cached=False))
                sample_plainly(dit.arch, noise.initial, PLAIN_TIMESTEPS, whole_step)
    errors = _sublayer_errors(dit, _batched(recorder.samples), seen.amax, form)
    limit = min(HARMFUL, max(HARMLESS, math.sqrt(SHARE) * math.hypot(*errors.values())))
    sensitive = [sublayer for sublayer, error in errors.items() if error > limit]
    log.info("%d of %d sublayers stay in 16 bits: %s", len(sensitive), len(errors), ", ".join(sensitive) or "none")
    amax = {name: latest.cpu() for name, latest in seen.amax.items()}
    return Scales(weights, form.name, [job.prompt for job, _ in runs], errors, sensitive, amax)
