"""Checking the files that a row names, and noting what they hold. A file that rows share is read once."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from hydit.errors import InputError
from hydit.request.defaults import Defaults
from hydit.request.request import Request
from hydit.request.sizes import MIN_SIDE
from hydit.request.table import Control, Reference

if TYPE_CHECKING:
    from hydit.weights.adapter_reader import AdapterReader

Contents = dict[str, Any]
"""Digests, as in a PNG's `contents`."""


class RowInspector:
    def __init__(self, model: Contents, defaults: Defaults, adapters: "AdapterReader | None") -> None:
        """`adapters` is None while the model is yet to be fetched."""
        self._model = model
        self._defaults = defaults
        self._adapters = adapters
        self._pictures = lru_cache(maxsize=100_000)(self._inspect_pictures)

    def __call__(self, request: Request) -> Contents:
        """Raises what making the row would."""
        contents = dict(self._model)
        for part in _picture_requests(request):
            digests = self._pictures(part)
            if isinstance(digests, str):
                raise InputError(digests)
            contents |= digests
        if self._adapters:
            self._adapters.check(request)
            contents |= self._adapters.find(request).digests()
        return contents

    def _inspect_pictures(self, request: Request) -> Contents | str:
        try:
            return request.resolve(self._defaults).picture_digests()
        except InputError as error:
            return str(error)


def _picture_requests(request: Request) -> Iterator[Request]:
    """For each input picture, a request with no more than decides how it is read."""
    any_size = (MIN_SIDE, MIN_SIDE)
    size = any_size if request.size else None
    if request.image is not None:
        yield Request("", image=request.image, mask=request.mask, size=size)
        size = any_size  # The size follows this picture, and not the control image.
    if request.control:
        yield Request("", control=Control(request.control.image), size=size)
    if request.reference:
        yield Request("", reference=Reference(request.reference.image))
