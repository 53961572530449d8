"""What a backend provides, and the eager one that the others are compared with."""

from collections.abc import Mapping
from typing import Protocol

import torch

from hydit.model.dit import DiT
from hydit.model.stages import Runner, run_eagerly


class Backend(Protocol):
    name: str
    library: str
    graphs: bool
    """Whether a step should be captured as a CUDA graph."""
    notes: Mapping[tuple[int, int], str]
    """Choices made for each batch and token count that has run."""

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        """Do the one-time work for this shape."""
        ...


class EagerBackend:
    name = "torch"
    graphs = False

    def __init__(self) -> None:
        self.library = f"PyTorch {torch.__version__}"
        self.notes: Mapping[tuple[int, int], str] = {}

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        return run_eagerly
