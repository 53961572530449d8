"""The order of a run's draws, which upstream's pictures depend on."""

import pytest
import torch
from support import CPU

from hydit.sampling.noise import RunNoise


@pytest.mark.parametrize("has_hint", [False, True])
def test_a_hint_takes_the_second_draw(has_hint):
    generator = torch.Generator().manual_seed(7)
    first, second, third = (torch.randn(4, 8, 8, generator=generator) for _ in range(3))
    noise = RunNoise([6, 7], (4, 8, 8), CPU, has_hint)
    assert torch.equal(noise.initial[1], first)
    assert torch.equal(noise.hint[1], second) if has_hint else noise.hint is None
    assert torch.equal(noise.draw()[1], third if has_hint else second)
