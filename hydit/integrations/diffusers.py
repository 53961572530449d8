"""hydit's DiT in the place of diffusers' `HunyuanDiT2DModel`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from hydit.backends.choose import choose_backend, require_runnable
from hydit.backends.denoiser import Denoiser
from hydit.backends.weight_check import WeightCheck
from hydit.errors import InputError
from hydit.host.devices import device_guard, resolve_device
from hydit.host.files import user_path
from hydit.host.private_torch import MoveAwareModule
from hydit.model.architecture import PATCH
from hydit.model.conditioning import TextEmbeddings, condition
from hydit.model.dit import Conditioning, DiT
from hydit.model.precision import DTYPES, resolve_precision
from hydit.request.defaults import Defaults
from hydit.request.settings import Settings
from hydit.weights.checkpoint import from_state, read_checkpoint
from hydit.weights.fingerprint import fingerprint_of
from hydit.weights.keys import diffusers_config
from hydit.weights.layout import find_dit


class Transformer(MoveAwareModule, ModelMixin, ConfigMixin):
    """For inference only. It follows `.to()`, and sets its backend up again at the next call."""

    config_name = "config.json"

    def __init__(self, dit: DiT, settings: Settings) -> None:
        super().__init__()
        ConfigMixin.register_to_config(self, **diffusers_config(dit.arch))
        self.arch = dit.arch
        self.settings = settings
        self.inner_dim = dit.arch.width
        self.num_heads = dit.arch.heads
        self.out_channels = dit.arch.out_channels
        self._names = list(dit.weights)
        self.tensors = torch.nn.ParameterList(torch.nn.Parameter(t, requires_grad=False) for t in dit.weights.values())
        self._denoiser: Denoiser | None = None
        self._prompt: tuple[list[Tensor], Conditioning] | None = None

    def after_move(self) -> None:
        dit = self._denoiser.dit if self._denoiser else None
        if dit and (dit.device != self.device or dit.dtype != self.dtype):
            self._denoiser = None
            self._prompt = None

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise InputError("an accelerated transformer cannot be saved; save the pipeline before hydit.accelerate")

    @property
    def dit(self) -> DiT:
        return DiT(self.arch, {name: tensor.data for name, tensor in zip(self._names, self.tensors, strict=True)})

    @property
    def denoiser(self) -> Denoiser:
        if self._denoiser is None:
            dit = self.dit
            with device_guard(dit.device):
                backend = choose_backend(self.settings, dit, Defaults.sizes[0])
            check = WeightCheck(Path(self.settings.engine_dir), fingerprint_of(dit.weights))
            self._denoiser = Denoiser(dit, backend, check=check)
        return self._denoiser

    def _condition(self, text: TextEmbeddings, sizes: Tensor | None) -> Conditioning:
        """Diffusers passes the prompt at every step; it is projected only when it changes."""
        given = list(text) if sizes is None else [*text, sizes]
        if self._prompt:
            last, conditioning = self._prompt
            if len(last) == len(given) and all(map(torch.equal, last, given)):
                return conditioning
        conditioning = condition(self.denoiser.dit, text, sizes)
        self._prompt = ([tensor.clone() for tensor in given], conditioning)
        return conditioning

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        text_embedding_mask: Tensor,
        encoder_hidden_states_t5: Tensor,
        text_embedding_mask_t5: Tensor,
        image_meta_size: Tensor | None = None,
        style: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        controlnet_block_samples: Sequence[Tensor] | None = None,
        return_dict: bool = True,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """`style` is accepted and unused: the models have a single style."""
        dit = self.denoiser.dit
        batch, _, height, width = hidden_states.shape
        if dit.arch.style and image_meta_size is None:
            raise InputError("HunyuanDiT v1.0 and v1.1 need image_meta_size, [batch, 6]")
        residuals = [sample.to(dit.dtype) for sample in controlnet_block_samples or ()]
        if residuals and len(residuals) != dit.arch.skips:
            raise InputError(
                f"there are {len(residuals)} ControlNet samples; give one for each of {dit.arch.skips} skips"
            )
        if image_rotary_emb is None:
            sin = torch.zeros(height * width // PATCH**2, dit.arch.head_size // 2, device=dit.device)
            cos = sin + 1
        else:  # Diffusers repeats each entry for both channels of its pair.
            cos, sin = (table[:, ::2].to(dit.device, torch.float32).contiguous() for table in image_rotary_emb)
        text = TextEmbeddings(
            encoder_hidden_states, text_embedding_mask, encoder_hidden_states_t5, text_embedding_mask_t5
        )
        timesteps = timestep.to(dit.device, torch.float32).expand(batch).contiguous()
        conditioning = self._condition(text, image_meta_size)
        sample = self.denoiser(hidden_states, timesteps, conditioning, (cos, sin), residuals).output
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


def _settings(mode: str, options: dict[str, Any]) -> Settings:
    others = options.keys() - {"engine_dir", "attention", "profiles"}
    if others:
        takes = "a drop-in transformer takes engine_dir, attention and profiles"
        raise InputError(f"{takes}; for {min(others)}, use hydit.Pipeline")
    return Settings(mode=mode, **options)


def load_transformer(
    path: str | Path,
    mode: str = "auto",
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    **settings: Any,
) -> Transformer:
    """A DiT file in either naming, or a folder that holds one. `settings` are engine_dir, attention and profiles."""
    chosen = _settings(mode, settings)
    target = resolve_device(device)
    require_runnable(mode, target)
    dtype = dtype or DTYPES[resolve_precision(chosen, target)]
    if dtype not in DTYPES.values():
        raise InputError(f"dtype is {dtype}; give torch.float16, torch.bfloat16 or torch.float32")
    checkpoint = read_checkpoint(find_dit(user_path(path)))
    return Transformer(checkpoint.load(target, dtype), chosen)


def accelerate(pipe: Any, mode: str = "trt", **settings: Any) -> Any:
    """Replace the transformer of a diffusers HunyuanDiT pipeline, keeping its device and type. Returns `pipe`."""
    chosen = _settings(mode, settings)
    stock = pipe.transformer
    require_runnable(mode, resolve_device(None))  # The pipeline may yet be moved to the GPU.
    if isinstance(stock, Transformer):
        dit = stock.dit
    else:
        dit = from_state(stock.state_dict(), "pipe.transformer").load(stock.device, stock.dtype)
    pipe.transformer = Transformer(dit, chosen)
    return pipe
