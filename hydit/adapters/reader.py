"""The adapters that a job names, found and checked against a model. No model has to be loaded for this."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hydit.adapters import lora
from hydit.adapters.controlnet import read_controlnet
from hydit.adapters.ip_adapter import read_ip_adapter
from hydit.adapters.shelf import Shelf
from hydit.errors import InputError
from hydit.files import Stamp, stamp
from hydit.model.architecture import Architecture
from hydit.request import Job
from hydit.text import encoder_shapes
from hydit.weights.locate import ModelFiles


class Wanted(NamedTuple):
    """Files with their stamps, so that one which is saved again is read again."""

    loras: tuple[tuple[Stamp, float], ...] = ()
    controlnet: Stamp | None = None
    ip_adapter: Stamp | None = None
    image_encoder: Stamp | None = None


class AdapterReader:
    def __init__(self, files: ModelFiles, arch: Architecture) -> None:
        self.arch, self.shelf, self._files = arch, Shelf(files.root), files
        self._sound: set[tuple[str, Stamp]] = set()

    @cached_property
    def _targets(self) -> dict[str, lora.Target]:
        return lora.targets(self.arch, dict(zip((lora.BERT, lora.T5), encoder_shapes(self._files), strict=True)))

    def lora(self, path: Path) -> list[lora.Update]:
        return lora.read_lora(path, self._targets)

    def find(self, job: Job) -> Wanted:
        wanted = Wanted(tuple((stamp(self.shelf.lora(name)), strength) for name, strength in job.loras))
        if job.control:
            if (count := len(job.control.weights)) not in (1, self.arch.skips):
                raise InputError(f"there are {count} control weights; give one, or one for each of {self.arch.skips}")
            wanted = wanted._replace(controlnet=stamp(self.shelf.controlnet(job.control, self.arch.style)))
        if job.reference:
            adapter, encoder = map(stamp, self.shelf.ip_adapter(job.reference))
            wanted = wanted._replace(ip_adapter=adapter, image_encoder=encoder)
        return wanted

    def check(self, job: Job) -> None:
        """Raise what running the job would, reading each file once."""
        wanted = self.find(job)
        readers = {
            "lora": self.lora,
            "controlnet": lambda path: read_controlnet(path, self.arch),
            "ip_adapter": lambda path: read_ip_adapter(path, self.arch),
        }
        loras = (("lora", file) for file, _ in wanted.loras)
        for kind, file in (*loras, ("controlnet", wanted.controlnet), ("ip_adapter", wanted.ip_adapter)):
            if file and (kind, file) not in self._sound:
                readers[kind](file.path)
                self._sound.add((kind, file))
