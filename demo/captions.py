"""What a scene can hold, which scenes are held out of training, and how scenes are described."""

import itertools
import random
from typing import NamedTuple

# English name, then Chinese.
SHAPES = {"circle": "圆形", "square": "正方形", "triangle": "三角形", "star": "星形"}
COLOURS = {
    "red": "红色",
    "green": "绿色",
    "blue": "蓝色",
    "yellow": "黄色",
    "orange": "橙色",
    "purple": "紫色",
    "black": "黑色",
    "white": "白色",
}
PLACES = {
    "in the center": "中间",
    "on the left": "左边",
    "on the right": "右边",
    "at the top": "上方",
    "at the bottom": "下方",
}
SIZES = {"small": "小", "medium": "中等", "large": "大"}

VOCABULARY = {
    "shapes": [*SHAPES, *SHAPES.values()],
    "colours": [*COLOURS, *COLOURS.values()],
    "places": [*PLACES, *PLACES.values()],
    "sizes": [*SIZES, *SIZES.values()],
    "other words": ["a", "an", "on", "background", "一个", "背景", "上", "的"],
}


class Scene(NamedTuple):
    """Indexes into the tables above. In a caption, a place or size of -1 goes unsaid."""

    shape: int
    colour: int
    background: int
    place: int = -1
    size: int = -1

    @property
    def held_out(self) -> bool:
        """One in seven combinations of shape, colour and background, spread evenly."""
        return (self.background - self.colour) % len(COLOURS) == 1 + (2 * self.shape + self.colour) % 7


def combinations(held_out: bool) -> list[Scene]:
    pairs = list(itertools.permutations(range(len(COLOURS)), 2))
    scenes = (Scene(shape, *pair) for shape in range(len(SHAPES)) for pair in pairs)
    return [scene for scene in scenes if scene.held_out == held_out]


def training_scenes() -> list[Scene]:
    details = list(itertools.product(range(len(PLACES)), range(len(SIZES))))
    return [scene._replace(place=place, size=size) for scene in combinations(False) for place, size in details]


def _names(scene: Scene, language: int) -> list[str]:
    tables = (SHAPES, COLOURS, COLOURS, PLACES, SIZES)
    return [list(table.items())[i][language] if i >= 0 else "" for table, i in zip(tables, scene, strict=True)]


def _with_article(phrase: str) -> str:
    return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


def english(scene: Scene, form: int = 0) -> str:
    shape, colour, background, place, size = _names(scene, 0)
    thing = f"{size} {colour} {shape}".strip()
    ground = f"{background} background"
    forms = (
        f"{_with_article(thing)} {place} on {_with_article(ground)}",
        f"{_with_article(thing)} on {_with_article(ground)} {place}",
        f"{thing} {place} on {background}",
        f"{ground}, {thing} {place}",
    )
    return " ".join(forms[form].split())


def chinese(scene: Scene, form: int = 0) -> str:
    shape, colour, background, place, size = _names(scene, 1)
    thing = f"{size and size + '的'}{colour}{shape}"
    where = place and place + "的"
    forms = (
        f"{background}背景上{place}的{thing}",
        f"{background}背景上{place}的一个{size}{colour}{shape}",
        f"{where}{thing}，{background}背景",
        f"{background}背景，{where}一个{thing}",
    )
    return forms[form]


def varied_caption(scene: Scene, rng: random.Random) -> tuple[Scene, str]:
    """A caption as someone might type it, and the part of the scene that it mentions."""
    said = scene._replace(place=rng.choice((scene.place, -1)), size=rng.choice((scene.size, -1)))
    form = rng.choice((0, 0, 0, 1, 2, 3))
    if rng.random() < 0.5:
        return said, chinese(said, form) + rng.choice(("", "", "", "。"))
    case = rng.choice((str.lower,) * 5 + (str.capitalize,) * 2 + (str.title,))
    return said, case(english(said, form)) + rng.choice(("", "", "", "."))
