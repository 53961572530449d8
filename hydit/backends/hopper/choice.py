"""Whether the kernel runs a shape: it must suit the GPU, compile, agree with float32, and beat PyTorch's."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hydit.backends.base import ruling_out
from hydit.backends.findings import alone_on_gpu, remembered
from hydit.backends.hopper import HEAD_SIZE, kernel_digest
from hydit.backends.probes import TOLERANCES, relative_error
from hydit.backends.sdpa import time_kernels
from hydit.components.graphs import time_ms
from hydit.errors import EngineError
from hydit.host.devices import describe
from hydit.host.gpu import HOPPER
from hydit.stages.layers import HeadNorm, normed_attention
from hydit.stages.stage import DiT

if TYPE_CHECKING:
    from hydit.backends.hopper.attention import HopperAttention


def suits(dit: DiT, device: torch.device | None) -> bool:
    stage, _ = dit.typical_call()
    if not stage.projections or dit.sizes["head_size"] != HEAD_SIZE or dit.dtype == torch.float32:
        return False
    return device is not None and device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


TITLE = "hydit's attention kernel"


def load_attention(engine_dir: Path) -> "HopperAttention":
    from hydit.backends.hopper.attention import HopperAttention  # It needs CUDA's bindings.

    return HopperAttention(engine_dir)


def is_fastest(engine_dir: Path, dit: DiT, shape: tuple[int, int]) -> bool:
    """Return whether the kernel is fastest for this batch and token count, on the current GPU, which it `suits`.

    The answer is kept.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    key = [TITLE, kernel_digest(), describe(device), torch.__version__, dit.sizes["heads"], dit.dtype, shape]
    with ruling_out(TITLE):
        times = remembered(engine_dir, key, partial(_check_and_time, engine_dir, dit, shape, device))
        torch.cuda.empty_cache()
        return min(times, key=times.__getitem__) == TITLE
    return False


def _check_and_time(engine_dir: Path, dit: DiT, shape: tuple[int, int], device: torch.device) -> dict[str, float]:
    """Return the milliseconds for self-attention. Only ours includes the norms, so a near tie goes to PyTorch."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dit.dtype)

    q, k, v = draw(*shape, 3, dit.sizes["heads"], HEAD_SIZE).unbind(2)
    angles = draw(shape[1], HEAD_SIZE // 2).float()
    norm = HeadNorm(draw(HEAD_SIZE), draw(HEAD_SIZE), angles.cos(), angles.sin())
    ours = partial(load_attention(engine_dir), q, k, v, norm, norm)

    exact_norm = HeadNorm(*(tensor.float() for tensor in norm))
    expected = normed_attention(q[-1:].float(), k[-1:].float(), v[-1:].float(), exact_norm, exact_norm)
    error = relative_error(ours()[-1:], expected)
    if error > TOLERANCES[dit.dtype]:
        raise EngineError(
            "it is {error:.1e} from PyTorch, and the limit is {limit:.0e}",
            error=error,
            limit=TOLERANCES[dit.dtype],
        )
    with alone_on_gpu(engine_dir):
        return {TITLE: time_ms(ours)} | time_kernels(q, k, v)
