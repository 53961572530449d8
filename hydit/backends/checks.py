"""A backend against float32 PyTorch: on seeded random arguments, and stage by stage on the user's own weights.

Random arguments are well conditioned, so one tolerance fits every checkpoint, and they show that an engine computes the
right function. Only real weights show whether it has the range and the precision that they need. A first picture and
`hydit verify --layers` both make that one check.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.backends.base import Variant
from hydit.backends.findings import PASSED, Verdicts
from hydit.backends.float32 import CHUNK_TOKENS, float32_outputs
from hydit.components.precision import wider_precision
from hydit.components.tiled_decoder import decode_leanly
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import EngineError, WeightsOverflowError
from hydit.host.activity import announce, report_progress
from hydit.host.devices import describe
from hydit.messages import Message, joined
from hydit.request.sizes import Size
from hydit.stages.block import run_in_chunks
from hydit.stages.layers import Weights
from hydit.stages.quantization import FORMATS, group_size
from hydit.stages.stage import Conditioning, DiT, Outputs, Runner, Sizes, Stage, StepShape
from hydit.weights.digests import tensor_digest


def random_like(like: Weights, generator: torch.Generator) -> dict[str, Tensor]:
    """Return random weights that keep activations near 1 in every layer, and in which every tensor matters."""
    weights = {}
    for name, template in like.items():
        noise = torch.randn(template.shape, generator=generator, device=generator.device)
        if name.endswith(".channel_scale"):
            inputs = like[name.replace(".channel_scale", ".weight")].shape[1]
            noise = (1 + 0.1 * noise) / math.sqrt(group_size(inputs))
        elif name.endswith(".running_var"):
            noise = (noise / 2).exp()
        elif not name.endswith((".weight", "_scale", ".gamma")):
            noise *= 0.1
        elif template.ndim == 1 or name.endswith(".gamma"):
            noise = 1 + 0.1 * noise
        else:
            noise /= math.sqrt(template[0].numel())
        form = FORMATS.get(template.dtype)
        weights[name] = form.encode(noise, form.weight_step) if form else noise.to(template.dtype)
    return weights


TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# A tiny difference can round an activation the other way, and that is a whole step of an 8-bit number.
TOLERANCES |= dict.fromkeys(FORMATS, 6e-2)
LEVELS = 2.5  # For a decoder: root mean square, of 255. That is 40 dB.


def tolerance(weights: Weights) -> float:
    return max(TOLERANCES[tensor.dtype] for tensor in weights.values())


def random_arguments(
    stage: Stage, sizes: Sizes, like: Weights, shape: StepShape, device: torch.device, dtype: torch.dtype | None = None
) -> tuple[Weights, list[Tensor]]:
    """Return weights like those in `like`, and the stage's inputs. `dtype` is as in `Port.settled`."""
    generator = torch.Generator(device).manual_seed(0)
    weights = random_like(stage.select(like), generator)
    inputs = []
    for port in (port.settled(sizes, weights, dtype) for port in stage.inputs):
        values = torch.randn(port.at(shape.sizes), generator=generator, device=device)
        values = port.from_noise(values) if port.from_noise else values
        form = FORMATS.get(port.dtype or values.dtype)
        inputs.append(form.encode(values, form.input_step) if form else values.to(port.dtype))
    return weights, inputs


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 distance. Infinite if either holds a NaN."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else math.inf


def error_from_float32(stage: Stage, weights: Weights, inputs: Sequence[Tensor], outputs: Outputs) -> float:
    """Return the worst error over outputs and samples. Samples go one at a time, to bound memory."""
    errors = []
    for index in range(len(outputs[0])):
        sample = stage.map_batched(itemgetter(slice(index, index + 1)), inputs)
        expected = float32_outputs(stage, weights, sample)
        errors += [relative_error(ours[index], theirs[0]) for ours, theirs in zip(outputs, expected, strict=True)]
    return max(errors)


def require_near(subject: str, case: str, error: float, limit: float, remedy: str) -> None:
    if error > limit:
        fault = Message("it is {error:.2g} from PyTorch, and the limit is {limit}", error=error, limit=limit)
        refusal = Message("{subject} is refused: {case} {fault}", subject=subject, case=case, fault=fault)
        raise EngineError(joined(". ", (refusal, remedy)))


def require_correct(
    run: Runner,
    stage: Stage,
    sizes: Sizes,
    like: Weights,
    shape: StepShape,
    subject: str,
    remedy: str,
    dtype: torch.dtype | None = None,
) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    weights, inputs = random_arguments(stage, sizes, like, shape, device, dtype)
    error = error_from_float32(stage, weights, inputs, run(stage, weights, *inputs))
    case = Message("at batch {batch}, {tokens} tokens", batch=shape.batch, tokens=shape.seq_len)
    require_near(subject, case, error, tolerance(weights), remedy)


def check_kernels(
    verdicts: Verdicts,
    run: Runner,
    dit: DiT,
    calls: Iterable[tuple[Stage, Weights]],
    shape: StepShape,
    kernels: Sequence[object],
    instead: str,
) -> None:
    """Check one of these calls for each stage and mix of precisions, unless it has passed with the same `kernels`."""
    running = (call for call in calls if not call[0].is_idle(shape))
    examples = {(stage, tuple(tensor.dtype for tensor in weights.values())): weights for stage, weights in running}
    gpu = torch.cuda.get_device_name()
    for (stage, dtypes), like in examples.items():
        check = partial(
            require_correct, run, stage, dit.sizes, like, shape, f"the fused {stage.name}", f"Use {instead}", dit.dtype
        )
        verdicts.pass_once([*kernels, gpu, stage.name, dit.sizes, dtypes, shape], check)


def random_latents(vae: VaeDecoder, size: Size) -> Tensor:
    latents = torch.randn((1, *vae.kind.latent_shape(size)), generator=torch.Generator().manual_seed(0))
    return vae.unscale(latents).to(next(vae.parameters()).device)


def require_decodes(decoder: Decoder, vae: VaeDecoder, size: Size, subject: str, remedy: str) -> None:
    latents = random_latents(vae, size)
    torch.cuda.empty_cache()
    expected, _ = decode_leanly(vae, latents)
    torch.cuda.empty_cache()  # PyTorch's pieces are too small for an engine's scratch buffer.
    actual, _ = decoder(latents)
    error = float((actual.float() - expected).square().mean().sqrt())
    limit = 2 * LEVELS if vae.dtype == torch.bfloat16 else LEVELS
    require_near(subject, Message("in levels of 255,"), error, limit, remedy)


TIMES_EAGER = 3
"""A stage may have this many times the error of PyTorch in 16 bits, plus half the tolerance for random data."""
LARGE_IMAGE = 2048  # Tokens. Sums grow with them, so a pass on fewer does not stand for more.


def channel_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 distance with every channel weighed alike, so that a few massive ones cannot hide the
    rest.
    """
    exact = expected.float().flatten(0, -2)
    difference = actual.float().flatten(0, -2) - exact
    power = exact.square().mean(dim=0)
    power = power.clamp(min=power.median() + 1e-12)
    error = float((difference.square().mean(dim=0) / power).mean().sqrt())
    return error if math.isfinite(error) else math.inf


class Finding(NamedTuple):
    passed: bool
    text: str


class _Fault(Exception):
    pass


class _Comparison:
    """A runner for one sample. It hands on float32's results, so each stage is judged on its own."""

    def __init__(self, dit: DiT, run: Runner, batch: int) -> None:
        self._dit = dit
        self._run = run
        self._batch = batch
        self._timestep = 0
        self.worst = (0.0, "")

    def begin_step(self, index: int, count: int, timestep: int) -> None:
        report_progress(index, count)
        self._timestep = timestep

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        device = self._dit.device
        used = stage.select(weights)
        exact = float32_outputs(stage, used, inputs)
        error = _worst(run_one_sample(self._run, self._batch, stage, weights, inputs), exact)
        place = self._dit.place_of(stage, weights)
        self.worst = max(self.worst, (error, place))
        floor = tolerance(used) / 2
        if error > floor:
            eager_error = _worst(run_in_chunks(CHUNK_TOKENS, stage, used, *inputs), exact)
            if math.isinf(error) and math.isinf(eager_error):
                raise WeightsOverflowError(
                    "these weights overflow in PyTorch too, in {place} at timestep {timestep}. Lower the LoRAs' "
                    "strength, or use {precision}",
                    place=place,
                    timestep=self._timestep,
                    precision=wider_precision(device),
                )
            if error > floor + TIMES_EAGER * eager_error:
                ours = "overflows" if math.isinf(error) else f"is {error:.1e} from float32"
                eager = f"PyTorch in 16 bits is {eager_error:.1e} from float32"
                raise _Fault(f"{place} {ours} at timestep {self._timestep}, where {eager}")
        return tuple(tensor.to(inputs[0].dtype) for tensor in exact)


def run_one_sample(run: Runner, batch: int, stage: Stage, weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
    """Run a stage on one sample, with a runner that is bound to `batch` of them."""
    batched = stage.map_batched(lambda tensor: tensor.repeat_interleave(batch, dim=0), inputs)
    return tuple(output[-1:] for output in run(stage, weights, *batched))


def rehearse(
    dit: DiT, run: Runner, shape: Sequence[int], conditioning: Conditioning, on_step: Callable[[int, int, int], None]
) -> None:
    """Take a few steps with the last sample, from seeded noise."""
    noise = torch.randn((1, *shape[1:]), generator=torch.Generator().manual_seed(0)).to(dit.device)
    with torch.autocast(dit.device.type, enabled=False):  # A caller's would undo float32.
        dit.rehearse(run, noise, conditioning.select_samples(slice(-1, None)), on_step)


def _worst(actual: Outputs, expected: Outputs) -> float:
    return max(channel_error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True))


@torch.no_grad()
def compare_stages(dit: DiT, run: Runner, shape: Sequence[int], conditioning: Conditioning) -> Finding:
    """`run` is bound to latents of `shape`. One sample and one stage at a time are in float32, which bounds memory."""
    comparison = _Comparison(dit, run, batch=shape[0])
    try:
        rehearse(dit, comparison, shape, conditioning, comparison.begin_step)
    except _Fault as fault:
        return Finding(False, str(fault))
    error, place = comparison.worst
    return Finding(True, f"every stage is within its limit; the furthest from float32 is {place}, at {error:.1e}")


class WeightCheck:
    """Runs `compare_stages` once for each set of weights, variant and GPU."""

    def __init__(self, folder: Path, identity: Callable[[], object]) -> None:
        """`identity` returns that of the weights as they are now, with every adapter and its strength."""
        self._verdicts = Verdicts(folder)
        self.identity = identity

    def known_verdict(self, dit: DiT, variant: Variant, tokens: int) -> str | None:
        """Return PASSED, a fault, or None if the check has yet to run."""
        if dit.dtype == torch.float32 or not variant.backend.graphs:  # These are the references themselves.
            return PASSED
        return self._verdicts.get(self._key(dit, variant, tokens))

    def run(self, dit: DiT, variant: Variant, runner: Runner, shape: Sequence[int], conditioning: Conditioning) -> str:
        tokens = dit.token_count(shape)
        verdict = self.known_verdict(dit, variant, tokens)
        if verdict is None:
            announce("Checking {variant} against float32, once for these weights ...", variant=variant.title)
            torch.cuda.empty_cache()
            finding = compare_stages(dit, runner, shape, conditioning)
            torch.cuda.empty_cache()
            verdict = PASSED if finding.passed else finding.text
            self._verdicts.put(self._key(dit, variant, tokens), verdict)
        return verdict

    def _key(self, dit: DiT, variant: Variant, tokens: int) -> list[object]:
        runs = [variant.title, variant.code, variant.backend.library, describe(dit.device)]
        return [self.identity(), *map(tensor_digest, dit.attached), dit.dtype, *runs, tokens >= LARGE_IMAGE]
