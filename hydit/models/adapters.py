"""The adapters that a request names, found and checked against a model. No model has to be loaded for this."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from hydit.catalog import family_of_folder
from hydit.catalog.layout import CONTROLNETS, DIFFUSERS_WEIGHTS, IP_ADAPTER, Header, first_file
from hydit.host.files import home
from hydit.host.stamps import Stamp, Stamped, stamps
from hydit.models.folders import SUFFIXES
from hydit.models.locate import ModelFiles
from hydit.models.loras import find_lora
from hydit.request.kinds import Lora
from hydit.request.table import RequestFields
from hydit.weights import lora
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.naming import LayerTable
from hydit.weights.pretrained import encoder_shapes


class AdapterIndex:
    """The ControlNets and IP-Adapters in a model's folder and in hydit's home."""

    def __init__(self, model_root: Path) -> None:
        self._roots = (model_root, home())
        released = family_of_folder(model_root).adapters.values()
        self._ip_adapter_files = tuple(file for one in released if one.folder == IP_ADAPTER for file in one.files)

    def _entries(self, folder: str) -> Iterator[Path]:
        for root in self._roots:
            yield from sorted((root / folder).glob("[!.]*"))

    def controlnets(self) -> dict[str, Path]:
        paths = (path for path in self._entries(CONTROLNETS) if path.suffix in SUFFIXES)
        folders = (path for path in self._entries(CONTROLNETS) if first_file(path, DIFFUSERS_WEIGHTS))
        return {path.stem: path for path in paths} | {path.name: path for path in folders}

    def ip_adapters(self) -> dict[str, Path]:
        """Return the folders within that of the usual one."""
        return {path.name: path for path in self._entries(IP_ADAPTER) if first_file(path, self._ip_adapter_files)}

    def first(self, *names: str) -> Path | None:
        """Return the first of these files that the model's folder has, or else hydit's home."""
        return next(filter(None, (first_file(root, names) for root in self._roots)), None)


class AdapterFiles(NamedTuple):
    """Files with their stamps, so that one which is saved again is read again."""

    loras: tuple[tuple[Stamped, float], ...] = ()
    controlnet: Stamped | None = None
    ip_adapter: Stamped | None = None
    image_encoder: Stamped | None = None

    @property
    def stamps(self) -> list[Stamp]:
        files = (*(file for file, _ in self.loras), self.controlnet, self.ip_adapter, self.image_encoder)
        return [one for file in files if file for one in file.stamps]


class AdapterReader:
    def __init__(self, files: ModelFiles, checkpoint: Checkpoint) -> None:
        self.checkpoint = replace(checkpoint, weights={})  # Its sizes are enough.
        self._index = AdapterIndex(files.root)
        self._files = files
        self._checked: set[tuple[str, Stamped]] = set()

    @cached_property
    def _targets(self) -> LayerTable:
        files = self._files
        encoders = zip(files.family.encoders.items(), files.layout.encoders, strict=False)
        shapes = {key: encoder_shapes(class_name, files.root / folder) for (key, class_name), folder in encoders}
        return self.checkpoint.layer_table(shapes)

    def lora(self, path: Path) -> list[lora.Update]:
        return lora.read_lora(path, self._targets)

    def could_fit(self, header: Header) -> bool:
        return lora.could_fit(header, self._targets)

    def find(self, job: RequestFields) -> AdapterFiles:
        loras = []
        for name, strength in map(Lora.of, job.loras):
            path = find_lora(name, self._files).absolute()
            loras.append((Stamped(path, stamps(lora.lora_files(path))), strength))
        return AdapterFiles(tuple(loras), **self.checkpoint.find_networks(job, self._index))

    def check(self, job: RequestFields) -> None:
        """Raise what running the job would, reading each file once."""
        found = self.find(job)
        for file, _ in found.loras:
            self._check_once("lora", file, self.lora)
        for role, network in (("controlnet", found.controlnet), ("ip_adapter", found.ip_adapter)):
            if network:
                self._check_once(role, network, partial(self.checkpoint.read_network, role))

    def _check_once(self, role: str, file: Stamped, read: Callable[[Path], object]) -> None:
        if (role, file) not in self._checked:
            read(file.path)
            self._checked.add((role, file))
