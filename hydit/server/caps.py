"""The most that one request may ask of a server, as whoever runs it has set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hydit.errors import require_at_most, require_range
from hydit.messages import Message
from hydit.request.features import Defaults
from hydit.request.request import Request
from hydit.request.sizes import MAX_ENLARGED_SIDE, MIN_SIDE, Size, require_enlargeable
from hydit.request.table import MAX_STEPS

MAX_N = 10
_FEWER = Message("ask this server for fewer")


@dataclass(frozen=True)
class Caps:
    steps: int = MAX_STEPS
    side: int | None = None
    """With None, an inpainted or extended photo may come back larger than any picture that is drawn."""
    images: int = MAX_N

    def __post_init__(self) -> None:
        require_range("--max-steps", self.steps, 1, MAX_STEPS)
        if self.side is not None:
            require_range("--max-size", self.side, MIN_SIDE, MAX_ENLARGED_SIDE)
        require_range("--max-images", self.images, 1, MAX_N)

    def admit(self, request: Request, defaults: Defaults) -> Request:
        """Return the request, with no more than the cap for steps that it leaves to the model."""
        steps = request.steps or min(defaults.steps, self.steps)
        require_at_most(Message("the number of steps"), steps, self.steps, _FEWER)
        if request.size or not request.input_pictures():  # Otherwise its size shows once its pictures are read.
            height, width = request.size or defaults.sizes[0]
            final_size = (round(height * (request.hires or 1)), round(width * (request.hires or 1)))
            self.require_size(final_size)
            require_enlargeable(final_size, request.hires or 1)
        return replace(request, steps=steps)

    def require_size(self, size: Size) -> None:
        if self.side:
            require_at_most(Message("the longer side"), max(size), self.side, Message("ask this server for less"))

    def require_count(self, requests: Sequence[Request]) -> None:
        count = sum(request.images for request in requests)
        require_at_most(Message("the number of images"), count, self.images, _FEWER)
