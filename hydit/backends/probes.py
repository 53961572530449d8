"""Seeded random arguments for a stage, and the distance of its result from float32 PyTorch.

The arguments are well conditioned whatever the user's weights are, so one tolerance fits every checkpoint.
"""

import itertools
import math
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from hydit.components.tiled_decoder import decode_leanly
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import EngineError
from hydit.request.sizes import Size
from hydit.stages.eight_bit import FORMATS
from hydit.stages.layers import Weights, attend
from hydit.stages.rotated import GROUP, ROTATION, hadamard
from hydit.stages.stage import Outputs, Runner, Sizes, Stage


def random_like(like: Weights, generator: torch.Generator) -> dict[str, Tensor]:
    """Return random weights that keep activations near 1 in every layer, and in which every tensor matters."""
    weights = {}
    for name, template in like.items():
        noise = torch.randn(template.shape, generator=generator, device=generator.device)
        if name == ROTATION:  # Kernels know it by heart.
            noise = hadamard().to(noise.device)
        elif ROTATION in like and name.endswith("_scale"):
            noise = (1 + 0.1 * noise) / math.sqrt(GROUP)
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
CHUNK_TOKENS = 1024
LEVELS = 2.5  # For a decoder: root mean square, of 255. That is 40 dB.


def tolerance(weights: Weights) -> float:
    return max(TOLERANCES[tensor.dtype] for tensor in weights.values())


def random_arguments(
    stage: Stage, sizes: Sizes, like: Weights, batch: int, tokens: int, device: torch.device
) -> tuple[Weights, list[Tensor]]:
    """Weights with the shapes and types of those in `like`, and the stage's inputs."""
    generator = torch.Generator(device).manual_seed(0)
    weights = random_like(stage.select(like), generator)
    inputs = []
    for port in (port.settled(sizes, weights) for port in stage.inputs):
        values = torch.randn(port.at({"batch": batch, "tokens": tokens}), generator=generator, device=device)
        values = port.from_noise(values) if port.from_noise else values
        form = FORMATS.get(port.dtype or values.dtype)
        inputs.append(form.encode(values, form.input_step) if form else values.to(port.dtype))
    return weights, inputs


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 distance. Infinite if either holds a NaN."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else math.inf


def float32_outputs(stage: Stage, weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
    """8-bit layers stay in 8 bits, since their rounding is meant."""
    if stage.split:
        return stage.run_split(_float32_in_chunks, attend, weights, inputs)
    exact = {name: _widened(tensor) for name, tensor in weights.items()}
    return stage.function(exact, *map(_widened, inputs))


def _float32_in_chunks(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    """Run a half of a block, which treats each token alone, a few tokens at a time.

    Done whole, they would take more memory.
    """
    exact = {name: _widened(tensor) for name, tensor in stage.select(weights).items()}
    columns = [
        tensor.split(CHUNK_TOKENS, port.shape.index("tokens")) if "tokens" in port.shape else itertools.repeat(tensor)
        for port, tensor in zip(stage.inputs, inputs, strict=True)
    ]
    chunks = zip(*columns, strict=False)
    outputs = [stage.function(exact, *map(_widened, chunk)) for chunk in chunks]
    return tuple(torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True))


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in FORMATS else tensor.float()


def error_from_float32(stage: Stage, weights: Weights, inputs: Sequence[Tensor], outputs: Outputs) -> float:
    """Return the worst error over outputs and samples. Samples go one at a time, to bound memory."""
    errors = []
    for row in range(len(outputs[0])):
        sample = stage.map_batched(itemgetter(slice(row, row + 1)), inputs)
        expected = float32_outputs(stage, weights, sample)
        errors += [relative_error(ours[row], theirs[0]) for ours, theirs in zip(outputs, expected, strict=True)]
    return max(errors)


def require_correct(
    run: Runner, stage: Stage, sizes: Sizes, like: Weights, shape: tuple[int, int], subject: str, remedy: str
) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    weights, inputs = random_arguments(stage, sizes, like, *shape, device)
    error = error_from_float32(stage, weights, inputs, run(stage, weights, *inputs))
    limit = tolerance(weights)
    if error > limit:
        raise EngineError(
            "{subject} is refused: at batch {batch}, {tokens} tokens it is {error:.1e} from PyTorch, and the "
            "limit is {limit:.0e}. {remedy}",
            subject=subject,
            batch=shape[0],
            tokens=shape[1],
            error=error,
            limit=limit,
            remedy=remedy,
        )


def random_latents(vae: VaeDecoder, size: Size) -> Tensor:
    latents = torch.randn((1, *vae.latent_shape(size)), generator=torch.Generator().manual_seed(0))
    return vae.unscale(latents).to(next(vae.parameters()).device)


def require_decodes(decoder: Decoder, vae: VaeDecoder, size: Size, subject: str, remedy: str) -> None:
    latents = random_latents(vae, size)
    torch.cuda.empty_cache()
    expected, _ = decode_leanly(vae, latents)
    torch.cuda.empty_cache()  # PyTorch's pieces are too small for an engine's scratch buffer.
    actual, _ = decoder(latents)
    error = float((actual.float() - expected).square().mean().sqrt())
    limit = 2 * LEVELS if vae.dtype == torch.bfloat16 else LEVELS
    if error > limit:
        raise EngineError(
            "{subject} is refused: it is {error:.1f} levels from PyTorch, and the limit is {limit}. {remedy}",
            subject=subject,
            error=error,
            limit=limit,
            remedy=remedy,
        )
