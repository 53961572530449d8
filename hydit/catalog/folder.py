"""A model's folder, and the DiT that runs with it: what a family reads to tell its releases apart."""

from dataclasses import dataclass
from pathlib import Path

from hydit.catalog.configs import Card, SchedulerConfig
from hydit.catalog.layout import DIFFUSERS_DIT, SCHEDULER, Layout


@dataclass(frozen=True)
class ModelFolder:
    """Its paths are absolute, so that they mean the same after the working folder has changed."""

    root: Path
    layout: Layout
    dit: Path
    load_key: str | None
    own_dit: bool
    """False when the DiT comes from elsewhere, so that the folder's steps and schedule do not describe it."""
    card: Card

    @property
    def folder_of_dit(self) -> Path | None:
        """The model that the DiT belongs to. A lone file has none."""
        if self.own_dit:
            return self.root
        return self.dit.parent.parent if self.dit.parent.name == DIFFUSERS_DIT else None

    def scheduler_config(self, is_flow_matching: bool) -> SchedulerConfig:
        """Return the config of the folder which the DiT belongs to. It is empty if there is none."""
        folder = self.folder_of_dit
        if not (folder and (folder / SCHEDULER).is_file()):
            return SchedulerConfig()
        return SchedulerConfig.read(folder / SCHEDULER, is_flow_matching)
