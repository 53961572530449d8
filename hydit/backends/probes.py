"""Seeded random arguments for a stage, and the distance of its result from float32 PyTorch.

The arguments are well conditioned whatever the user's weights are, so one tolerance fits every checkpoint.
"""

import math
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from hydit.components.vae_decoder import SCALE, Decoder, VaeDecoder
from hydit.errors import EngineError
from hydit.model.architecture import LATENT_CHANNELS, Architecture
from hydit.model.eight_bit import FORMATS
from hydit.model.layers import Weights, attend
from hydit.model.ports import token_chunks
from hydit.model.stages import Outputs, Runner, Stage
from hydit.request.sizes import Size
from hydit.weights.synthetic import random_like

TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# A tiny difference can round an activation the other way, and that is a whole step of an 8-bit number.
TOLERANCES |= dict.fromkeys(FORMATS, 6e-2)
CHUNK_TOKENS = 1024
LEVELS = 2.5  # For a decoder: root mean square, of 255. That is 40 dB.


def tolerance(weights: Weights) -> float:
    return max(TOLERANCES[tensor.dtype] for tensor in weights.values())


def random_arguments(
    stage: Stage, arch: Architecture, like: Weights, batch: int, tokens: int, device: torch.device
) -> tuple[Weights, list[Tensor]]:
    """Weights with the shapes and types of those in `like`, and the stage's inputs."""
    generator = torch.Generator(device).manual_seed(0)
    weights = random_like(stage.select(like), generator)
    ports = stage.input_ports(arch, weights)
    sizes = {"batch": batch, "tokens": tokens}
    drawn = {port.name: torch.randn(port.at(sizes), generator=generator, device=device) for port in ports}
    if "cos" in drawn:
        angles = drawn["cos"]
        drawn["cos"] = angles.cos()
        drawn["sin"] = angles.sin()
    if "timestep" in drawn:
        drawn["timestep"] = (drawn["timestep"].sigmoid() * 999).round()
    return weights, [_stored_as(drawn[port.name], port.dtype) for port in ports]


def _stored_as(activation: Tensor, dtype: torch.dtype) -> Tensor:
    form = FORMATS.get(dtype)
    return form.encode(activation, form.input_step) if form else activation.to(dtype)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 distance. Infinite if either holds a NaN."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else math.inf


def float32_outputs(stage: Stage, weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
    """8-bit layers stay in 8 bits, since their rounding is meant."""
    if stage.split:
        return stage.run_split(_float32_in_chunks, attend, weights, inputs)
    exact = {name: _widened(tensor) for name, tensor in weights.items()}
    return stage.function(exact, *map(_widened, inputs))


def _float32_in_chunks(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    """For the halves of a block, which treat each token alone. Done whole, they would take more memory."""
    exact = {name: _widened(tensor) for name, tensor in stage.select(weights).items()}
    chunks = token_chunks(stage.inputs, inputs, CHUNK_TOKENS)
    outputs = [stage.function(exact, *map(_widened, chunk)) for chunk in chunks]
    return tuple(torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True))


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in FORMATS else tensor.float()


def error_from_float32(stage: Stage, weights: Weights, inputs: Sequence[Tensor], outputs: Outputs) -> float:
    """The worst over outputs and samples. Samples go one at a time, to bound memory."""
    errors = []
    for row in range(len(outputs[0])):
        sample = stage.map_batched(itemgetter(slice(row, row + 1)), inputs)
        expected = float32_outputs(stage, weights, sample)
        errors += [relative_error(ours[row], theirs[0]) for ours, theirs in zip(outputs, expected, strict=True)]
    return max(errors)


def require_correct(
    run: Runner, stage: Stage, arch: Architecture, like: Weights, shape: tuple[int, int], subject: str, remedy: str
) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    weights, inputs = random_arguments(stage, arch, like, *shape, device)
    error = error_from_float32(stage, weights, inputs, run(stage, weights, *inputs))
    limit = tolerance(weights)
    if error > limit:
        raise EngineError(
            f"{subject} is refused: at batch {shape[0]}, {shape[1]} tokens it is {error:.1e} from PyTorch, and the "
            f"limit is {limit:.0e}. {remedy}"
        )


def random_latents(vae: VaeDecoder, size: Size) -> Tensor:
    shape = (1, LATENT_CHANNELS, size[0] // SCALE, size[1] // SCALE)
    latents = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return vae.unscale(latents).to(next(vae.parameters()).device)


def require_decodes(decoder: Decoder, vae: VaeDecoder, size: Size, subject: str, remedy: str) -> None:
    latents = random_latents(vae, size)
    expected, _ = vae(latents)
    torch.cuda.empty_cache()  # PyTorch's pieces are too small for an engine's scratch buffer.
    actual, _ = decoder(latents)
    error = float((actual.float() - expected).square().mean().sqrt())
    limit = 2 * LEVELS if vae.dtype == torch.bfloat16 else LEVELS
    if error > limit:
        raise EngineError(
            f"{subject} is refused: it is {error:.1f} levels from PyTorch, and the limit is {limit}. {remedy}"
        )
