"""A text encoder or a VAE in a file of its own, as ComfyUI keeps them. The model is then read as a folder of links."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hydit.catalog import family_of_tensors
from hydit.catalog.configs import Card
from hydit.catalog.family import Family
from hydit.catalog.layout import (
    CARD,
    Layout,
    is_gguf,
    is_safetensors,
    require_not_dangling,
    require_whole,
    tensor_names,
)
from hydit.errors import InputError
from hydit.host.files import HOME_VARIABLE, home, require_writable, user_path
from hydit.host.links import LINKED_MODELS, link, mirrored_names, real_path
from hydit.host.records import digest_of


def _checked(flag: str, name: str | Path | None) -> Path | None:
    if name is None:
        return None
    path = user_path(name).absolute()
    require_not_dangling(path)
    if path.is_file():
        require_whole(path)
    if not path.is_file() or not (is_gguf(path) or is_safetensors(path)):
        raise InputError("{flag} is {name}; give a .safetensors or .gguf file", flag=flag, name=name)
    return path


class ComponentFiles(NamedTuple):
    """The user's files that take the place of a model's text encoders and VAE."""

    text_encoder: Path | None
    vae: Path | None
    packed: Mapping[str, Path]
    """For the folder of each component that the DiT's own file holds, that file."""

    @classmethod
    def of(cls, text_encoder: str | Path | None, vae: str | Path | None, dit: Path | None) -> "ComponentFiles":
        packed = dict.fromkeys(family_of_tensors(tensor_names(dit), dit).packed_in(dit), dit) if dit else {}
        return cls(_checked("--text-encoder-weight", text_encoder), _checked("--vae-weight", vae), packed)

    def _by_folder(self, layout: Layout) -> dict[str, Path]:
        if self.text_encoder and len(layout.encoders) > 1:
            raise InputError("this model has two text encoders, so it takes no --text-encoder-weight; drop that")
        if self.packed and not layout.is_diffusers:
            raise InputError(
                "{path} holds more than a DiT; give it as --model-root, or give --dit-only to leave the rest unread",
                path=next(iter(self.packed.values())),
            )
        files = {layout.encoders[0]: self.text_encoder, layout.vae: self.vae}
        return {**self.packed, **{folder: file for folder, file in files.items() if file}}

    def require_of(self, family: Family) -> None:
        for folder, file in self._by_folder(family.layouts[0]).items():
            family.require_component(folder, file)

    def spared(self, layout: Layout) -> Layout:
        """Return the layout without the weights that these files take the place of."""
        return replace(layout, without_weights=tuple(self._by_folder(layout)))

    def linked_root(self, root: Path, layout: Layout) -> Path:
        """Return a folder that is like `root`, with these files in it."""
        files = self._by_folder(layout)
        if all(real_path(root / layout.weight_choices(folder)[0]) == real_path(file) for folder, file in files.items()):
            return root
        if not layout.is_diffusers:
            raise InputError(
                "--vae-weight needs a model in diffusers' layout, and {root} is not; give another", root=root
            )
        root = root.resolve()
        linked = home() / LINKED_MODELS / digest_of(root, files, *mirrored_names(root)) / root.name
        targets = {entry.name: entry for entry in root.glob("[!.]*") if entry.name not in files}
        for folder, file in files.items():
            targets[f"{folder}/config.json"] = root / folder / "config.json"
            targets[layout.weight_choices(folder)[0]] = file
        for name, target in targets.items():
            if not (linked / name).exists():
                require_writable(linked, HOME_VARIABLE)
            link(linked / name, target)
        if not (linked / CARD).exists() and (card := Card.read(root)).repository:
            card.write(linked)  # In Hugging Face's cache, only its path names a model.
        return linked
