"""What stands in the place of one of ComfyUI's DiTs. Whatever it cannot do is refused by name."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch

from hydit.errors import InputError
from hydit.integrations.hosted import HostedDiT
from hydit.stages.layers import Weights


class StandIn(torch.nn.Module):
    """It has no parameters, so ComfyUI moves none to the GPU. The stock model's stay on the host."""

    hosted_class: ClassVar[type[HostedDiT]]

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # Not as a submodule.
        self.hosted: Any = None
        """The `HostedDiT`, from when ComfyUI first loads the model."""

    def __getattr__(self, name: str) -> Any:
        """Other nodes read the stock model's sizes and layers."""
        return getattr(vars(self)["stock"], name)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.stock.state_dict(*arguments, **options)

    @property
    def base_weights(self) -> Weights:
        """The plain tensors, under ComfyUI's names."""
        return self.hosted.checkpoint.weights

    def change(self, patched: Weights) -> None:
        """Run with these tensors, under ComfyUI's names, in the place of the model's own."""
        self.hosted.change(patched, {})

    def unload(self) -> None:
        if self.hosted:
            self.hosted.unload()


def _refuse(names: Iterable[str]) -> None:
    listed = ", ".join(names)
    if listed:
        raise InputError(
            f"hydit cannot run {listed}. Remove the node that adds it, or sample this branch without the hydit node"
        )


def require_plain_patcher(patcher: Any) -> None:
    """Call this before ComfyUI applies its patches."""
    names = [f"the object patch {name}" for name in patcher.object_patches if name.startswith("diffusion_model")]
    names += [f"the weight wrapper on {name}" for name in list(patcher.weight_wrapper_patches)[:1]]
    if patcher.hook_patches:
        names.append("a LoRA hook (use the plain LoRA loader)")
    if "torch_compile_kwargs" in patcher.model_options:
        names.append("TorchCompileModel")
    _refuse(names)


def require_plain_call(
    options: Mapping[str, Any], control: Mapping[str, Any], others: Mapping[str, Any], runs: Collection[str] = ()
) -> None:
    """`options` is the call's transformer_options, and `others` its arguments that the stock model does not read.

    `runs` are the kinds of patch that the stand-in does run.
    """
    names = [
        f"the patch {name}" for name, patches in options.get("patches", {}).items() if patches and name not in runs
    ]
    for kind, replaced in options.get("patches_replace", {}).items():
        names += [f"the {kind} patch of {block}" for block in replaced]
    wrappers = options.get("wrappers", {}).get("diffusion_model", {})
    names += [f"the diffusion_model wrapper {key}" for key, functions in wrappers.items() if functions]
    if options.get("optimized_attention_override"):
        names.append("optimized_attention_override")
    names += [f"a ControlNet's {place} samples" for place, samples in control.items() if samples and place != "output"]
    names += [f"the condition {name}" for name, value in others.items() if value is not None]
    _refuse(names)
