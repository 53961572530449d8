"""`--infer-mode auto` on a GPU: the fastest backend, and behind it the others for when it fails."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torch import Tensor

from hydit.backends.base import Backend, Variant
from hydit.backends.failures import backend_failures
from hydit.components.vae_decoder import Decoder, VaeDecoder
from hydit.errors import EngineError, HyditError
from hydit.model.dit import DiT
from hydit.model.stages import Outputs, Runner
from hydit.request.sizes import Size

log = logging.getLogger(__name__)


class AutoBackend(Backend):
    """It bears the name of its first choice. A variant says which backend it belongs to."""

    graphs = True

    def __init__(self, backends: Sequence[Backend]) -> None:
        """Fastest first. Eager PyTorch stands behind them all."""
        super().__init__()
        self._backends = [*backends, Backend()]
        self._first = backends[0]
        self.name = self._first.name
        self.library = self._first.library
        self.notes = self._first.notes
        self._decodes = True

    def prefetch(self, dit: DiT, batch: int, tokens: int, steps: int) -> None:
        with suppress(HyditError), backend_failures(self.name):  # `variants` meets it again, and warns.
            self._first.prefetch(dit, batch, tokens, steps)

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        with suppress(HyditError), backend_failures(self.name):
            self._first.prefetch_decoder(vae, size)

    def record_use(self, batch: int, size: Size) -> None:
        self._first.record_use(batch, size)

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        return next(self.variants(dit, batch, tokens)).load()

    def variants(self, dit: DiT, batch: int, tokens: int) -> Iterator[Variant]:
        for backend in self._backends:
            try:
                with backend_failures(backend.name):
                    variants = list(backend.variants(dit, batch, tokens))
            except HyditError as error:
                log.warning("%s is ruled out: %s", backend.name, error)
            else:
                yield from variants

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        fast: Decoder = vae
        if self._decodes:
            with self._or_pytorch():
                fast = self._first.decoder(vae, size)

        def decode(latents: Tensor) -> Outputs:
            if self._decodes:
                with self._or_pytorch():
                    return fast(latents)
            return vae(latents)

        return decode

    @contextmanager
    def _or_pytorch(self) -> Iterator[None]:
        try:
            with backend_failures(self.name):
                yield
        except EngineError as error:
            log.warning("PyTorch will decode the pictures, because %s", error)
            self._decodes = False
