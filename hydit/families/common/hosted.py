"""A DiT in another framework's sampling loop, and what the stand-ins for ComfyUI's models share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.denoiser import RunnerWrapper
from hydit.families.common.dit import PURE_NOISE, BlockDiT
from hydit.integrations.comfyui.stand_in import StandIn, require_plain_call
from hydit.integrations.hosted import HostedDiT
from hydit.stages.layers import Weights


class HostedBlockDiT(HostedDiT):
    kept_prompts = 2  # Some loops call a prompt and its negative in turn.

    def velocity(
        self,
        latents: Tensor,
        sigmas: Tensor,
        given: Sequence[Tensor],
        states: Callable[[], Sequence[Any]],
        wrap_runner: RunnerWrapper | None = None,
        schedule: Tensor | None = None,
    ) -> Tensor:
        """Predict from latents at these noise levels, from 1 to 0, on their device and in their type.

        `states` returns the argument of the DiT's `condition`. It is called again only when the tensors that it
        follows from, which are `given`, or the weights have changed. `schedule` has the sigmas of the whole run.
        """
        dit = cast(BlockDiT, self.current(latents.device, latents.dtype))
        denoiser = self.denoiser_for(None, lambda: (dit, self.settings.mode))
        denoiser.wrap_runner = wrap_runner
        conditioning = self.conditioning_for(latents.shape, given, lambda: dit.condition(states(), latents.shape))
        timesteps = (PURE_NOISE * sigmas.to(dit.device, torch.float32)).expand(len(latents))
        coming = [] if schedule is None else (PURE_NOISE * schedule.float()).tolist()
        conditioning = dit.at_timestep(conditioning, timesteps, coming)
        return self.step(denoiser, latents, timesteps, conditioning).output.to(latents.dtype)


class BlockStandIn(StandIn):
    hosted_class = HostedBlockDiT
    patch_kinds: ClassVar[tuple[str, ...]] = ()
    """Those of ComfyUI's patches that it runs between its blocks."""
    refused_options: ClassVar[tuple[str, ...]] = ()
    """The further transformer_options that the stock model heeds."""

    @property
    def base_weights(self) -> Weights:
        return self.hosted.checkpoint.weights.stored

    def change(self, patched: Weights) -> None:
        super().change(self.hosted.checkpoint.weights.changed(patched))

    def require_plain(self, others: Mapping[str, Any], unread: Collection[str]) -> None:
        """Refuse any of the stock model's further arguments, but for those that it leaves `unread` too."""
        options = others.get("transformer_options", {})
        conditions = {name: value for name, value in others.items() if name not in ("transformer_options", *unread)}
        conditions |= {name: options.get(name) for name in self.refused_options}
        require_plain_call(options, {}, conditions, self.patch_kinds)

    def velocity(
        self,
        x: Tensor,
        sigmas: Tensor,
        states: Tensor,
        others: Mapping[str, Any],
        wrap_runner: RunnerWrapper | None = None,
    ) -> Tensor:
        """`states` has a prompt for each sample, and `others` are the further arguments of the stock model's call."""
        self.require_plain(others, unread=("attention_mask", "num_tokens", "clip_text_pooled"))
        height, width = x.shape[-2:]
        latents = F.pad(x, (0, width % 2, 0, height % 2), mode="circular")
        return self.hosted.velocity(latents, sigmas, [states], states.unbind, wrap_runner)[..., :height, :width]
