"""The eager backend, which the others extend and are compared with."""

from typing import TYPE_CHECKING

import torch

from hydit.model.dit import DiT
from hydit.model.stages import Runner, run_eagerly
from hydit.request import Size

if TYPE_CHECKING:
    from hydit.vae import Decoder, Vae


class Backend:
    name = "torch"
    graphs = False
    """Whether a step should be captured as a CUDA graph."""

    def __init__(self) -> None:
        self.library = f"PyTorch {torch.__version__}"
        self.notes: dict[tuple[int, int], str] = {}
        """The choices made for each batch and token count that has run."""

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        """Do the one-time work for this shape."""
        return run_eagerly

    def decoder(self, vae: "Vae", size: Size) -> "Decoder":
        """Do the one-time work for this size."""
        return vae

    def record_use(self, batch: int, size: Size) -> None:
        """Called once for each shape of each request."""
