"""A DiT in another framework's sampling loop, which passes the encoded prompt at every step."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from hydit.backends.denoiser import Denoiser
from hydit.families.single_stream.dit import PURE_NOISE, StreamDiT
from hydit.integrations.hosted import HostedDiT, predict_in_parts


def _no_calibration(precision: str) -> NoReturn:
    raise AssertionError("rotated INT8 has no scales to measure")


class HostedStreamDiT(HostedDiT):
    kept_prompts = 2  # Some loops call a prompt and its negative in turn.
    _denoiser: Denoiser | None = None

    def unload(self) -> None:
        super().unload()
        self._denoiser = None

    def velocity(
        self, latents: Tensor, sigmas: Tensor, given: Sequence[Tensor], states: Callable[[], Sequence[Any]]
    ) -> Tensor:
        """Predict from latents at these noise levels, from 1 to 0, on their device and in their type.

        `states` returns the argument of the DiT's `condition`. It is called again only when the tensors that it
        follows from, which are `given`, or the weights have changed.
        """
        dit = cast(StreamDiT, self.current(latents.device, latents.dtype, _no_calibration, ""))
        assert self.loaded
        if self._denoiser is None:
            self._denoiser = self.loaded.denoiser(dit, self.backend_for(self.settings.mode), self.settings.engine_dir)
        conditioning = self.conditioning_for(latents.shape, given, lambda: dit.condition(states(), latents.shape))
        timesteps = (PURE_NOISE * sigmas.to(dit.device, torch.float32)).expand(len(latents))
        return predict_in_parts(self._denoiser, latents, timesteps, conditioning).to(latents.dtype)
