"""The LoRAs of an accelerated pipeline, merged in place into the DiT and the text encoders."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import Tensor

from hydit.catalog.layout import PEFT_WEIGHTS, first_file
from hydit.errors import InputError, first_line, require_choice, require_range
from hydit.host.files import user_path
from hydit.integrations.diffusers.peft_adapters import PeftAdapters
from hydit.integrations.hosted import HostedDiT
from hydit.request.kinds import MAX_STRENGTH
from hydit.weights.digests import norm_digest
from hydit.weights.lora import MergedLoras, Update, Updates, by_weight, read_lora
from hydit.weights.naming import DIT
from hydit.weights.pretrained import layer_shapes

FILE_NAMES = ("pytorch_lora_weights.safetensors", *PEFT_WEIGHTS)


def find_lora(source: str | Path, weight_name: str | None, subfolder: str | None, **hub_options: Any) -> Path:
    """Return the LoRA's file, given a file, a folder or a hub id."""
    path = user_path(source)
    if path.is_file():
        return path
    names = (weight_name,) if weight_name else FILE_NAMES
    if path.is_dir():
        file = first_file(path / (subfolder or ""), names)
        if file is None:
            raise InputError(f"{path} has no {' or '.join(names)}; give weight_name")
        return file
    try:
        return Path(hf_hub_download(str(source), names[0], subfolder=subfolder, **hub_options))
    except Exception as error:  # The hub's client has many of its own.
        raise InputError(
            f"{source} is no file or folder, and the hub did not give its {names[0]} ({first_line(error)}); "
            "check the name, or give weight_name"
        ) from error


class PipelineLoras:
    def __init__(self, hosted: HostedDiT, pipe: Any) -> None:
        self.loaded: dict[str, list[Update]] = {}
        self.active: dict[str, float] = {}
        self._hosted = hosted
        family = hosted.checkpoint.family
        self.keys = dict(zip(family.layouts[0].encoders, family.encoders, strict=False))
        """For each text encoder's name in the pipeline, its key in a LoRA."""
        self._encoders = {key: getattr(pipe, name) for name, key in self.keys.items()}
        self._merged = MergedLoras()
        self._is_enabled = True
        self._scale = 1.0
        self._fused: dict[str, float] = {}
        self._for_good: list[tuple[list[Update], float]] = []
        """The LoRAs that were unloaded while they were fused, with their strengths."""
        self._peft: PeftAdapters | None = None
        self._adopted: dict[str, list[Update]] = {}
        self._hooks: list[Any] = []
        self._watch_encoders()

    def adopt(self, peft: PeftAdapters) -> None:
        """Take over the adapters of the stock transformer, in the state that they are in."""
        self._peft = peft
        for name, tensors in peft.tensors.items():
            self.load(name, tensors)
        self._adopted = dict(self.loaded)
        self._is_enabled = peft.is_enabled
        self._fused = {name: peft.strengths[name] for name in peft.fused if peft.is_enabled}
        self.activate({name: peft.strengths[name] for name in peft.active})

    def hand_back(self, stock: Any) -> None:
        """Give a stock transformer the adopted adapters, in the state that they are in now."""
        kept = [name for name, updates in self._adopted.items() if self.loaded.get(name) is updates]
        active = {name: strength for name, strength in self.active.items() if name in kept}
        fused = {name: strength for name, strength in self._fused.items() if name in kept}
        for name, updates in self._adopted.items():
            for unloaded, strength in self._for_good:
                if unloaded is updates:
                    fused[name] = strength
        if self._peft:
            self._peft.restore(stock, kept, active, fused, self._is_enabled)

    def replace_encoder(self, model: str, encoder: Any) -> None:
        """The old one gets its own weights back, and the new one the LoRAs."""
        self._merge_encoders({})
        self._encoders[model] = encoder
        self._watch_encoders()
        self._merge()

    def close(self) -> None:
        self._fused = {}
        self._for_good = []
        self.delete(list(self.loaded))
        self._encoders = {}
        self._watch_encoders()

    def _watch_encoders(self) -> None:
        """`load_state_dict` must meet an encoder's own weights, and the LoRAs must then go onto the new ones."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        for encoder in filter(None, self._encoders.values()):
            self._hooks.append(encoder.register_load_state_dict_pre_hook(lambda *_: self._merge_encoders({})))
            self._hooks.append(encoder.register_load_state_dict_post_hook(lambda *_: self._merge()))

    def load(self, name: str, source: Path | Mapping[str, Tensor]) -> None:
        """As in diffusers, it becomes the only active one."""
        if name in self.loaded:
            raise InputError(f"there is already an adapter named {name!r}; give another adapter_name")
        shapes = {key: layer_shapes(model) for key, model in self._encoders.items() if model is not None}
        table = self._hosted.checkpoint.layer_table(shapes)
        updates = read_lora(source, table) if isinstance(source, Path) else read_lora(Path(name), table, source)
        for update in updates:
            if update.target.model != DIT:
                self._require_plain_weight(update.target.model, update.target.weight)
        self.loaded[name] = updates
        self.activate({name: 1.0})

    def activate(self, strengths: Mapping[str, float]) -> None:
        for name, strength in strengths.items():
            require_choice("the adapter", name, self.loaded)
            require_range(f"the weight of {name}", strength, -MAX_STRENGTH, MAX_STRENGTH)
        self.active = dict(strengths)
        self._merge()

    def move_to(self, hosted: HostedDiT) -> None:
        """Move the LoRAs to the DiT of a pipeline that is accelerated again."""
        self._hosted = hosted
        self._merge()

    def enable(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._merge()

    def set_scale(self, scale: float) -> None:
        """Multiply the strength of every LoRA that is not fused, as one call of a pipeline may ask."""
        require_range("the LoRAs' scale", scale, -MAX_STRENGTH, MAX_STRENGTH)
        if scale != self._scale:
            self._scale = scale
            self._merge()

    def fuse(self, names: Sequence[str], scale: float) -> None:
        """Every LoRA is merged anyway. A fused one keeps its strength, even when it is unloaded."""
        for name in names:
            require_choice("the adapter", name, self.loaded)
            self._fused.setdefault(name, scale * self.active.get(name, 1.0))
            if name in self.active:
                self.active[name] = self._fused[name]  # As in diffusers, the scale outlasts `unfuse`.
        self._merge()

    def unfuse(self) -> None:
        self._fused = {}
        self._merge()

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            require_choice("the adapter", name, self.loaded)
        self._for_good += [(self.loaded[name], self._fused.pop(name)) for name in names if name in self._fused]
        self.loaded = {name: updates for name, updates in self.loaded.items() if name not in names}
        self.activate({name: strength for name, strength in self.active.items() if name not in names})

    def _require_plain_weight(self, model: str, name: str) -> None:
        weight = self._encoders[model].get_parameter(name)
        if weight.is_meta or weight.element_size() == 1:
            raise InputError(f"the LoRA changes a text encoder that is quantized or offloaded ({name}); load it plain")

    def _merge(self) -> None:
        active = {name: self._scale * strength for name, strength in self.active.items() if self._is_enabled}
        loaded = [(self.loaded[name], strength) for name, strength in (active | self._fused).items()]
        updates = by_weight(self._for_good + loaded)
        self._merge_encoders(updates)
        changed = [self._encoders[model].get_parameter(name) for model, name in sorted(self._merged.originals)]
        self._hosted.change({}, updates[DIT], norm_digest(changed) if changed else "")

    def _merge_encoders(self, updates: Mapping[str, Updates]) -> None:
        present = {key: dict(model.named_parameters()) for key, model in self._encoders.items() if model is not None}
        self._merged.merge(present, updates)
