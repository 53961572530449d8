"""Another program's picture has AUTOMATIC1111's `parameters` or ComfyUI's graph. hydit follows what it can."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydit.errors import InputError
from hydit.prompts import as_text, take_lora_tags
from hydit.request.comfyui_graph import Workflow, read_workflow
from hydit.request.features import Features
from hydit.request.kinds import Lora
from hydit.request.request import Request
from hydit.request.sizes import MAX_ENLARGED_SIDE, PIXELS_PER_TOKEN, nearest_side

_FACT = re.compile(r'\s*(\w[\w /+-]{0,80}):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_NEGATIVE = "Negative prompt:"
_NUMBERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "Steps": ("steps", int),
    "CFG scale": ("guidance", float),
    "Seed": ("seed", int),
    "Hires upscale": ("hires", float),
    "Shift": ("shift", float),
}
_ONLY_DESCRIBE = re.compile(r"Version|.* hash(es)?|Hashes|Hires upscaler|User|(Negative )?Template")
_TEMPLATES = re.compile(r"\n(Template|Negative Template): ")
"""Dynamic Prompts may put these on lines of their own, after the facts. The prompt is what came of them."""
_SPACINGS = {"Simple": "auto", "Beta": "beta"}
_TWO_STRENGTHS = re.compile(r"<lora:([^:<>]+):([^:<>]+):([^:<>]+)>")
_ENDING = re.compile(r"\.(safetensors|sft|gguf|ckpt|pt)( as .*)?$", re.IGNORECASE)
_THEIR_SYNTAX = re.compile(r"(?<!\\)(\([^():]*(?<!\\)\)|\[[^\[\]]*\])|\b(BREAK|AND)\b|<hypernet:[^<>]*>")
"""There plain brackets change a weight or schedule a word. Here they are text."""


@dataclass(frozen=True)
class ForeignRecipe:
    request: Request
    facts: dict[str, str]
    """All that the text's last line states."""
    unfollowed: tuple[str, ...]
    """What `request` leaves out or changes, in the picture's own words."""

    @classmethod
    def parse(cls, text: str) -> "ForeignRecipe | None":
        """Return None for a text of another kind, as other programs keep under the same name."""
        before, steps, after = f"\n{text.strip()}".replace("\r\n", "\n").rpartition("\nSteps: ")
        after, *templates = _TEMPLATES.split(after)
        prompts, _, last = f"{before}{steps}{after}".strip().rpartition("\n")
        facts = {name: _unquoted(value.strip()) for name, value in _FACT.findall(last[:10_000])}
        if "Steps" not in facts:
            return None
        prompt, _, negative = (part.strip() for part in f"\n{prompts}".partition(f"\n{_NEGATIVE}"))
        return cls._of(prompt, negative, facts | dict(zip(templates[::2], templates[1::2], strict=True)))

    @classmethod
    def of_workflow(cls, workflow: Workflow) -> "ForeignRecipe":
        recipe = cls._of(workflow.prompt, workflow.negative, workflow.facts)
        request = recipe.request
        unfollowed = [*recipe.unfollowed, *(f"the node {kind}" for kind in workflow.other_nodes)]
        for name, strength, on_encoder in workflow.loras:
            try:
                request = replace(request, loras=[*request.loras, Lora.of((name, strength))])
            except InputError:
                unfollowed.append(f"<lora:{name[:80]}>")
            if on_encoder not in (None, strength):
                unfollowed.append(_on_encoder(name, on_encoder))
        return cls(request, recipe.facts, tuple(unfollowed))

    @property
    def model(self) -> str:
        """The name of its DiT's file, or nothing."""
        return self.facts.get("Model", "")

    @classmethod
    def _of(cls, prompt: str, negative: str, facts: dict[str, str]) -> "ForeignRecipe":
        request, unfollowed = _with_prompts(prompt, negative)
        others = dict(facts)
        for name, arguments in _readings(facts).items():
            with suppress(ValueError, KeyError):  # An InputError is one of those.
                request = replace(request, **arguments())
                others.pop(name, None)
        if request.size and facts["Size"] != f"{request.size[1]}x{request.size[0]}":
            others["Size"] = facts["Size"]
        unfollowed += [f"{name}: {value[:80]}" for name, value in others.items() if not _ONLY_DESCRIBE.fullmatch(name)]
        return cls(request, facts, tuple(unfollowed))

    def on_model(self, name: str, features: Features, lora_here: Callable[[str], str | None]) -> "ForeignRecipe":
        """Return what is left of it on the model of this name. `lora_here` gives the name that a LoRA has here."""
        request = self.request
        is_own = _bare(name) == _bare(self.model)
        unfollowed = [line for line in self.unfollowed if not (is_own and line == f"Model: {self.model[:80]}")]
        plain = str(request.sampler).removesuffix("_karras")
        if request.sampler not in features.samplers and plain in features.samplers:
            unfollowed.append("Schedule type: Karras")
            request = replace(request, sampler=plain)
        if "spacing" not in features.fields and self.facts.get("Schedule type") in _SPACINGS:
            unfollowed.append(f"Schedule type: {self.facts['Schedule type']}")
            request = replace(request, spacing=Request.spacing)
        if "shift" not in features.fields and request.shift:
            unfollowed.append(f"Shift: {request.shift:g}")
            request = replace(request, shift=None)
        if request.sampler not in (None, *features.samplers):
            unfollowed.append(f"Sampler: {self.facts['Sampler']}")
            request = replace(request, sampler=None)
        if request.size and not all(side in features.sides for side in request.size):
            unfollowed.append(f"Size: {self.facts['Size']}")
            request = replace(request, size=_size(self.facts["Size"], features.sides.step))
        if request.hires and request.size and request.hires * max(request.size) > MAX_ENLARGED_SIDE:
            unfollowed.append(f"Hires upscale: {request.hires:g}")
            request = replace(request, hires=None)
        loras = [(lora, lora_here(lora.name)) for lora in map(Lora.of, request.loras)]
        unfollowed += [f"<lora:{lora.name}:{lora.strength:g}>" for lora, here in loras if not here]
        request = replace(request, loras=[Lora(here, lora.strength) for lora, here in loras if here])
        return ForeignRecipe(request, self.facts, tuple(dict.fromkeys(unfollowed)))


def _bare(model: str) -> str:
    return _ENDING.sub("", re.split(r"[/\\]", model)[-1]).casefold()


def _on_encoder(lora: str, strength: object) -> str:
    return f"{lora[:80]} at {strength!s:.20} on the text encoder"


def _unquoted(value: str) -> str:
    with suppress(ValueError):
        return json.loads(value) if value.startswith('"') else value
    return value


def _with_prompts(prompt: str, negative: str) -> tuple[Request, list[str]]:
    """Return a request of the two, and those parts of them that mean something else here."""
    unfollowed = [match[0][:80] for match in _THEIR_SYNTAX.finditer(f"{prompt}\n{negative}")]
    unfollowed += [_on_encoder(name, own) for name, own, dit in _TWO_STRENGTHS.findall(prompt) if own != dit]
    prompt = _TWO_STRENGTHS.sub(r"<lora:\1:\3>", prompt)
    try:
        negative, tags = take_lora_tags(negative)
        return Request(prompt, negative=negative), unfollowed + [f"<lora:{name}>" for name, _ in tags]
    except InputError as error:
        return Request(as_text(prompt), negative=as_text(negative)), [*unfollowed, str(error)]


def _readings(facts: dict[str, str]) -> dict[str, Callable[[], dict[str, Any]]]:
    """For each fact, return what gives its fields of a request. That raises if hydit cannot follow it."""
    from hydit.pictures.metadata import SAMPLER_NAMES

    def number(name: str) -> Callable[[], dict[str, Any]]:
        field, kind = _NUMBERS[name]
        return lambda: {field: kind(facts[name])}

    samplers = {theirs: ours for ours, theirs in SAMPLER_NAMES.items()}
    schedule = facts.get("Schedule type", "").replace("Automatic", "")
    readings: dict[str, Callable[[], dict[str, Any]]] = {
        "Size": lambda: {"size": _size(facts["Size"], PIXELS_PER_TOKEN)},
        "Sampler": lambda: {"sampler": samplers[facts["Sampler"]]},
        "Schedule type": lambda: (
            {"spacing": _SPACINGS[schedule]}
            if schedule in _SPACINGS
            else {"sampler": samplers[f"{facts['Sampler']} {schedule}".strip()]}
        ),
        **{name: number(name) for name in _NUMBERS},
    }
    if "Hires upscale" in facts:  # Otherwise it is that of an input picture, which the file does not hold.
        readings["Denoising strength"] = lambda: {"hires_strength": float(facts["Denoising strength"])}
    return readings


def _size(text: str, step: int) -> tuple[int, int]:
    width, height = (nearest_side(int(side[:9]), step) for side in text.split("x"))
    return height, width


def read_foreign(path: str | Path) -> ForeignRecipe | None:
    """Return the recipe of another program's picture, or None if it has none or has hydit's own settings."""
    from hydit.pictures.metadata import read_parameters
    from hydit.pictures.png import has_record

    if has_record(Path(path)):
        return None
    if recipe := ForeignRecipe.parse(read_parameters(path) or ""):
        return recipe
    graph = read_parameters(path, key="prompt") or ""
    if '"class_type"' not in graph:
        return None
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if workflow := read_workflow(graph):
            return ForeignRecipe.of_workflow(workflow)
    raise InputError(
        "{path} is ComfyUI's, and hydit finds no KSampler or SamplerCustom in its graph; give its settings by hand",
        path=path,
    )
