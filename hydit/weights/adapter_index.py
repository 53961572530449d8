"""Where adapters and other checkpoints are found by name: in the model's own folder, and then in hydit's home."""

from collections.abc import Iterator
from pathlib import Path

from hydit.errors import InputError
from hydit.host.files import user_path
from hydit.host.home import home
from hydit.request.table import Control, Reference
from hydit.weights.catalogue import ADAPTERS, CONTROLNETS, IP_ADAPTER, LORAS, controlnet_entry
from hydit.weights.layout import DIFFUSERS_WEIGHTS, UPSTREAM, first_file, layout_of
from hydit.weights.lora import PEFT_WEIGHTS

_SUFFIXES = (".safetensors", ".pt", ".bin")


def _file_at(path: Path, names: tuple[str, ...]) -> Path | None:
    """`path` if it is a file, or else the first of `names` in that folder."""
    return path if path.is_file() else first_file(path, names)


class AdapterIndex:
    def __init__(self, model_root: Path) -> None:
        self._roots = (model_root, home())

    def _entries(self, folder: str) -> Iterator[Path]:
        for root in self._roots:
            yield from sorted((root / folder).glob("[!.]*"))

    def loras(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in self._entries(LORAS):
            file = path if path.suffix.lower() in _SUFFIXES else first_file(path, PEFT_WEIGHTS)
            if file:
                found.setdefault(path.stem if path.is_file() else path.name, file)
        return found

    def lora_named(self, recorded: str) -> str | None:
        """The key in `loras` of the one that a picture records by this name."""
        known = self.loras()
        return next((name for name in (recorded, Path(recorded).stem) if name in known), None)

    def controlnets(self) -> dict[str, Path]:
        paths = (path for path in self._entries(CONTROLNETS) if path.suffix in _SUFFIXES)
        folders = (path for path in self._entries(CONTROLNETS) if first_file(path, DIFFUSERS_WEIGHTS))
        return {path.stem: path for path in paths} | {path.name: path for path in folders}

    def ip_adapters(self) -> dict[str, Path]:
        """Folders within that of the usual one."""
        return {path.name: path for path in self._entries(IP_ADAPTER) if first_file(path, ADAPTERS["ip-adapter"].files)}

    def lora(self, name: str) -> Path:
        known = self.loras()
        file = _file_at(user_path(name), PEFT_WEIGHTS) or known.get(name.removesuffix(".safetensors"))
        if file:
            return file
        if name in ADAPTERS:
            raise InputError(f"the LoRA {name} is not in {home() / LORAS}. Get it with: hydit download {name}")
        raise InputError(
            f"there is no LoRA at {name}; give a file, a folder with {PEFT_WEIGHTS[0]}, or the name of one in "
            f"{home() / LORAS} ({', '.join(known) or 'there are none'})"
        )

    def controlnet(self, control: Control, style: bool) -> Path:
        """`style` is that of the DiT's architecture."""
        if control.model:
            path = user_path(control.model)
            file = _file_at(path, DIFFUSERS_WEIGHTS)
            if file:
                return file
            raise InputError(
                f"there is no ControlNet at {path}; give a .pt or .safetensors file, or a diffusers folder"
            )
        name = controlnet_entry(control.type, style)
        (file_name,) = ADAPTERS[name].files
        # Upstream keeps either version's files in the one folder.
        file = self._first(f"{ADAPTERS[name].folder}/{file_name}", f"{CONTROLNETS}/{file_name}")
        if file:
            return file
        raise InputError(f"the {control.type} ControlNet is not in {home()}. Get it with: hydit download {name}")

    def ip_adapter(self, reference: Reference) -> tuple[Path, Path]:
        """The adapter and its image encoder."""
        adapter, encoder = ADAPTERS["ip-adapter"].files
        return self._ip_adapter_file(reference, adapter), self._ip_adapter_file(reference, encoder)

    def _ip_adapter_file(self, reference: Reference, name: str) -> Path:
        """Upstream's code and its README put the encoder in different places."""
        if reference.model:
            file = first_file(user_path(reference.model), (name,))
        else:
            folders = (IP_ADAPTER, UPSTREAM.dit, f"{UPSTREAM.dit}/clip_img_encoder", "t2i/clip_img_encoder")
            file = self._first(*(f"{folder}/{name}" for folder in folders))
        if file is None:
            place = reference.model or home()
            raise InputError(f"{place} lacks the IP-Adapter's {name}. Get it with: hydit download ip-adapter")
        return file

    def checkpoints(self) -> dict[str, Path]:
        """Whole models' folders, and single DiT files."""
        models = {path.name: path for path in sorted(home().glob("[!.]*")) if layout_of(path)}
        files = (*self._entries("t2i/checkpoints"), *self._entries(UPSTREAM.dit))
        return models | {path.name: path for path in files if path.suffix in _SUFFIXES and path.name != "ipa.pt"}

    def _first(self, *names: str) -> Path | None:
        for root in self._roots:
            file = first_file(root, names)
            if file:
                return file
        return None
