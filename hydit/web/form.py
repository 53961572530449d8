"""The controls that describe a picture, and the request that their values make."""

import json
from dataclasses import replace
from typing import Any

import gradio as gr

from hydit.errors import InputError
from hydit.host.files import home
from hydit.request.features import Defaults
from hydit.request.kinds import Lora
from hydit.request.request import Request
from hydit.request.settings import ALL_TIMESTEPS, preset_names
from hydit.request.sizes import MAX_IMAGES
from hydit.request.table import MAX_CACHE_INTERVAL, MAX_STEPS
from hydit.server.service import GenerationRequest, GenerationService
from hydit.web.controls import QUIETLY, Fold, Part, Updates, Values, choice, hidden_text, slider
from hydit.web.picture_inputs import PictureInputs
from hydit.web.translator import Translator
from hydit.weights.layout import LORAS

LORA_ROWS = 4
FREE_SIZE = "free_size"
PICTURE_SIZE = "picture_size"
_FOLLOW_THE_MODEL = ("steps", "guidance", "negative", "sampler")


class Form:
    def __init__(self, service: GenerationService, say: Translator) -> None:
        self._service = service
        self._say = say
        self._defaults = service.files.defaults
        self._features = service.files.family.features
        self.prompt = gr.Textbox(
            label=say("Prompt"),
            placeholder=say("Describe the picture, in English or Chinese"),
            lines=2,
            elem_id="prompt",
        )
        self.enhance = gr.Checkbox(
            label=say("Rewrite the prompt first"), visible=bool(service.rewriter), container=False
        )

    def lay_out_settings(self) -> None:
        say = self._say
        defaults = self._defaults
        settings = self._service.info.settings
        caps = self._service.caps
        samplers = self._features.samplers
        sampler = defaults.sampler if defaults.sampler in samplers else samplers[0]
        self.negative = gr.Textbox(defaults.negative, label=say("Negative prompt"))
        self._lay_out_size()
        with gr.Row():
            self.steps = slider(say("Steps"), 1, max(caps.steps, 2), min(defaults.steps, caps.steps), 1)
            self.guidance = slider(say("Guidance"), 0, 30, defaults.guidance, 0.1)
        with gr.Row():
            self.sampler = choice(say("Sampler"), samplers, sampler)
            self.preset = choice(say("Speed"), say.choices(preset_names()), settings.preset)
            self.backend = choice(say("Backend"), self._service.backends, settings.mode)
        with gr.Row(elem_id="seeds"):
            self.seed = gr.Number(-1, label=say("Seed (-1 is random)"), precision=0, min_width=150, scale=3)
            random = gr.Button(say("Random"), size="md", min_width=70)
            self.reuse = gr.Button(say("Reuse"), size="md", min_width=70)
        random.click(None, outputs=self.seed, js="() => -1", **QUIETLY)
        self._lay_out_models()
        self.pictures = PictureInputs(say)
        uploads = [box.html.upload for field, box in self.pictures.boxes.items() if field != "reference"]
        gr.on(uploads, None, outputs=self.size, js=f"() => '{PICTURE_SIZE}'", **QUIETLY)
        self._lay_out_short_cuts()
        for name, blocks in self._optional_blocks().items():
            for block in blocks:
                block.visible = name in self._features.fields
        optional = {block for blocks in self._optional_blocks().values() for block in blocks}
        self.checkpoint.change(self._follow_family, self.checkpoint, optional, trigger_mode="always_last", **QUIETLY)

    def _optional_blocks(self) -> dict[str, list[Any]]:
        """Return what sets each of the request's fields that a family may lack."""
        plain = ("negative", "guidance", "sampler", "cache_interval", "evaluations")
        return {
            **{name: [getattr(self, name)] for name in plain},
            **{name: [accordion] for name, accordion in self.pictures.accordions.items()},
            "guidance_interval": [self.own_interval, self.low, self.high],
            "loras": [self._lora_accordion],
        }

    def _lay_out_size(self) -> None:
        say = self._say
        height, width = self._defaults.sizes[0]
        trained = {self.size_name(*size): size for size in self._defaults.sizes}
        with gr.Row():
            choices = [
                *((name, name) for name in trained),
                (say("Other"), FREE_SIZE),
                (say("As the input picture"), PICTURE_SIZE),
            ]
            self.size = choice(say("Size (height x width)"), choices, self.size_name(height, width))
            self.images = slider(say("Pictures"), 1, MAX_IMAGES, 1, 1)
        lengths = self._features.sides
        with gr.Row():
            self.height = slider(say("Height"), lengths[0], lengths[-1], height, lengths.step)
            self.width = slider(say("Width"), lengths[0], lengths[-1], width, lengths.step)
        # In the browser, so that no press of Generate can come between a choice and its effect.
        sides = [self.height, self.width]
        known = json.dumps(trained)
        to_sides = f"(name, height, width) => ({known})[name] ?? [height, width]"
        self.size.input(None, [self.size, *sides], sides, js=to_sides, **QUIETLY)
        to_name = (
            f"(height, width) => `${{height}} x ${{width}}` in {known} ? `${{height}} x ${{width}}` : '{FREE_SIZE}'"
        )
        gr.on([side.input for side in sides], None, sides, self.size, js=to_name, **QUIETLY)

    def size_name(self, height: int, width: int) -> str:
        return f"{height} x {width}" if (height, width) in self._defaults.sizes else FREE_SIZE

    def _lay_out_models(self) -> None:
        say = self._say
        usual = self._service.files.name
        fold = Fold(say("Checkpoint"), say)
        with fold.accordion:
            self.checkpoint = choice(say("Checkpoint"), self._service.checkpoints.names(), usual)
        fold.mark_when(f"values[0] !== {json.dumps(usual)}", [self.checkpoint])
        self.last_checkpoint = hidden_text(usual)
        follows = [self.last_checkpoint, *(getattr(self, name) for name in _FOLLOW_THE_MODEL)]
        self.checkpoint.input(self._follow_model, [self.checkpoint, *follows], follows, **QUIETLY)

        self.loras: list[tuple[gr.Dropdown, gr.Slider]] = []
        fold = Fold(say("LoRAs"), say)
        self._lora_accordion = fold.accordion
        with fold.accordion:
            gr.Markdown(say("Files in {folder} appear here.", folder=f"`{home().name}/{LORAS}`"))
            for number in range(1, LORA_ROWS + 1):
                with gr.Row():
                    name = choice(say("LoRA {number}", number=number), self._lora_choices(), "")
                    self.loras.append((name, slider(say("Strength"), -2, 2, 1, 0.05)))
        fold.mark_when(f"values.slice(0, {LORA_ROWS}).some(Boolean)", [name for name, _ in self.loras])

    def _lay_out_short_cuts(self) -> None:
        say = self._say
        fold = Fold(say("Caching and guidance"), say)
        with fold.accordion:
            self.cache_interval = slider(say("Cache interval (0 follows the speed)"), 0, MAX_CACHE_INTERVAL, 0, 1)
            self.evaluations = slider(
                say("Run the model at only this many steps (0 follows the speed)"), 0, MAX_STEPS, 0, 1
            )
            self.own_interval = gr.Checkbox(label=say("Guide only between these timesteps"))
            self.low = slider(say("From"), *ALL_TIMESTEPS, ALL_TIMESTEPS[0], 1)
            self.high = slider(say("To"), *ALL_TIMESTEPS, ALL_TIMESTEPS[1], 1)
        fold.mark_when("values.slice(0, 3).some(Boolean)", [self.cache_interval, self.evaluations, self.own_interval])

    def _lora_choices(self) -> list[tuple[str, str]]:
        return [(self._say("None"), ""), *((name, name) for name in self._service.adapters.loras())]

    def _follow_model(self, checkpoint: str, last: str, *values: Any) -> tuple[Any, ...]:
        """A value becomes the new model's default only where it was still the old one's, or the new one lacks it."""
        try:
            old = self._capped(self._service.checkpoints.files(last).defaults)
            files = self._service.checkpoints.files(checkpoint)
            new = self._capped(files.defaults)
        except InputError:
            return gr.skip()  # Generating says what is wrong with it.
        updates = []
        for name, value in zip(_FOLLOW_THE_MODEL, values, strict=True):
            is_lacking = name == "sampler" and value not in files.family.features.samplers
            follows = is_lacking or value == getattr(old, name) != getattr(new, name)
            updates.append(getattr(new, name) if follows else gr.skip())
        return checkpoint, *updates

    def _capped(self, defaults: Defaults) -> Defaults:
        return replace(defaults, steps=min(defaults.steps, self._service.caps.steps))

    def _follow_family(self, checkpoint: str) -> Updates:
        """Show the controls and the samplers that this model's family takes."""
        try:
            features = self._service.checkpoints.files(checkpoint).family.features
        except InputError:
            return gr.skip()
        optional = self._optional_blocks().items()
        updates = {block: gr.update(visible=name in features.fields) for name, blocks in optional for block in blocks}
        updates[self.sampler]["choices"] = list(features.samplers)
        return updates

    def choices(self, visitor: str) -> list[Part]:
        """Files that are added while the server runs appear by themselves."""
        lists: Updates = dict.fromkeys((name for name, _ in self.loras), self._lora_choices())
        lists[self.checkpoint] = self._service.checkpoints.names()
        lists[self.preset] = self._say.choices(preset_names())
        updates = {control: gr.update(choices=choices) for control, choices in lists.items()}
        return [Part("choices", list(lists.values()), lambda: updates)]

    def controls(self) -> set[Any]:
        members = [*vars(self).values(), *self.pictures.controls(), *(one for row in self.loras for one in row)]
        return {member for member in members if isinstance(member, gr.components.Component)} - {self.reuse}

    def to_request(self, values: Values) -> GenerationRequest:
        taken = self._service.checkpoints.files(values[self.checkpoint]).family.features.fields
        pictures = {name: value for name, value in self.pictures.request_fields(values).items() if name in taken}
        follows_picture = values[self.size] == PICTURE_SIZE and pictures.keys() & {"control", "image", "edit"}
        shown = dict(
            prompt=values[self.prompt] or "",
            negative=values[self.negative] or "",
            size=None if follows_picture else (values[self.height], values[self.width]),
            seed=-1 if values[self.seed] is None else values[self.seed],
            cache_interval=values[self.cache_interval] or None,
            evaluations=values[self.evaluations] or None,
            guidance_interval=(values[self.low], values[self.high]) if values[self.own_interval] else None,
            loras=[Lora(values[name], values[strength]) for name, strength in self.loras if values[name]],
            steps=values[self.steps],
            guidance=values[self.guidance],
            sampler=values[self.sampler],
            images=values[self.images],
            **pictures,
        )
        request = Request(**{name: value for name, value in shown.items() if name in taken})
        choices = (values[self.backend], values[self.preset], values[self.checkpoint], bool(values[self.enhance]))
        return GenerationRequest(request, *choices)
