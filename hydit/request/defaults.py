"""What a model fills in where a request is silent."""

import math
from dataclasses import dataclass

from hydit.request.sizes import MAX_SIDE, MIN_SIDE, Size, nearest_side

_LANDSCAPES = ((768, 1024), (864, 1152), (960, 1280), (768, 1280))
_PORTRAITS = tuple((width, height) for height, width in _LANDSCAPES)
_PROMPTS = (
    "一只小猫",
    "a portrait of an old fisherman in soft window light, photograph",
    "雨夜的城市街道，霓虹灯倒映在水面上",
    "a snowy mountain range at sunrise above a pine forest",
    "水墨画，江边的小船和远山，大片留白",
    "a bowl of strawberries on a white table, studio lighting",
    "动漫风格，一位穿着汉服的女孩站在樱花树下",
    "an astronaut riding a horse on the moon, oil painting in vivid colours",
)


@dataclass(frozen=True)
class Defaults:
    """The values here are those of Tencent's base models."""

    steps: int = 100
    guidance: float = 6.0
    sampler: str = "ddpm"
    prompts: tuple[str, ...] = _PROMPTS
    """Examples, for calibrating and verifying. The first is the default."""
    negative: str = "错误的眼睛，糟糕的人脸，毁容，糟糕的艺术，变形，多余的肢体，模糊的颜色，模糊，重复，病态，残缺，"
    sizes: tuple[Size, ...] = ((1024, 1024), (1280, 1280), *_LANDSCAPES, *_PORTRAITS)
    """The trained sizes, as height and width. The first is the default."""

    def is_far(self, size: Size) -> bool:
        """Whether every trained size differs from `size` by more than a quarter on some side."""
        return all(_stretch(size, trained) > math.log(1.25) for trained in self.sizes)

    def size_like(self, height: int, width: int) -> Size:
        """A picture's own size if the model suits it, or else its shape with the area of the usual size."""
        scale = 1.0
        if self.is_far((height, width)):
            scale = math.sqrt(math.prod(self.sizes[0]) / (height * width))
        scale = max(scale, MIN_SIDE / min(height, width))  # Both sides together, so that the shape stays.
        scale = min(scale, MAX_SIDE / max(height, width))
        return nearest_side(height * scale), nearest_side(width * scale)


def _stretch(size: Size, other: Size) -> float:
    """The larger of the two sides' ratios, as a logarithm."""
    return max(abs(math.log(size[0] / other[0])), abs(math.log(size[1] / other[1])))
