"""The checkpoints that can be chosen by name, with nothing downloaded."""

from contextlib import suppress

from hydit.errors import InputError, require_choice
from hydit.weights.adapter_index import AdapterIndex
from hydit.weights.locate import ModelFiles, locate


class CheckpointIndex:
    def __init__(self, files: ModelFiles) -> None:
        """A lone DiT goes with the encoders and VAE of `files`."""
        self._files = files
        self._index = AdapterIndex(files.root)

    def names(self) -> list[str]:
        """The first is that of `files`."""
        own = [self._files.dit.resolve()]
        if self._files.own_dit:
            own.append(self._files.root.resolve())
        others = [name for name, path in self._index.checkpoints().items() if path.resolve() not in own]
        return [self._files.name, *others]

    def files(self, name: str | None) -> ModelFiles:
        if name in (None, self._files.name):
            return self._files
        require_choice("the checkpoint", name, self.names())
        path = self._index.checkpoints()[str(name)]
        return locate(path, fetch=False) if path.is_dir() else locate(self._files.root, path, fetch=False)

    def name_of(self, model: str) -> str | None:
        """The checkpoint whose pictures record this `ModelFiles.name`."""
        for name in self.names():
            with suppress(InputError):
                if self.files(name).name == model:
                    return name
        return None
