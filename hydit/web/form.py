"""The controls that describe a picture, and the request that their values make."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gradio as gr

from hydit.catalog.layout import LORAS
from hydit.errors import InputError
from hydit.host.files import home
from hydit.messages import joined
from hydit.request.features import Defaults, Features
from hydit.request.kinds import Lora
from hydit.request.request import Request
from hydit.request.settings import ALL_TIMESTEPS, preset_names
from hydit.request.sizes import MAX_IMAGES, Size
from hydit.request.table import BACKGROUNDS, MAX_CACHE_INTERVAL, MAX_STEPS
from hydit.server.service import GenerationRequest, GenerationService
from hydit.web.controls import QUIETLY, Fold, Part, Updates, Values, choice, hidden_text, on_values, slider
from hydit.web.picture_inputs import PictureInputs
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads

LORA_ROWS = 4
FREE_SIZE = "free_size"
PICTURE_SIZE = "picture_size"
_FOLLOW_THE_MODEL = ("steps", "guidance", "negative", "sampler")
_TO_SIDES = "(name, height, width, trained) => JSON.parse(trained)[name] ?? [height, width]"
_TO_NAME = f"""(height, width, trained) => {{
    const name = `${{height}} x ${{width}}`
    return name in JSON.parse(trained) ? name : '{FREE_SIZE}'
}}"""


def _size_name(size: Size, defaults: Defaults) -> str:
    return f"{size[0]} x {size[1]}" if size in defaults.sizes else FREE_SIZE


def _trained_sizes(defaults: Defaults) -> str:
    return json.dumps({_size_name(size, defaults): size for size in defaults.sizes})


def _note(label: str) -> gr.Textbox:
    """It shows a file's own words, which stay text."""
    return gr.Textbox(label=label, interactive=False, visible=False, max_lines=8)


class Form:
    def __init__(self, service: GenerationService, say: Translator, uploads: Uploads) -> None:
        self._service = service
        self._uploads = uploads
        self._say = say
        self._defaults = service.files.offered_defaults
        self._features = service.files.features
        self.prompt = gr.Textbox(
            label=say("Prompt"),
            placeholder=say("Describe the picture, in English or Chinese"),
            lines=2,
            elem_id="prompt",
        )
        self.spent_prompt = hidden_text()
        """The last one that was drawn, or that came from a picture. Any other is the visitor's, and is kept."""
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
        with gr.Row() as self._sigmas_row:
            self.shift = slider(say("Shift (0 follows the model)"), 0, 12, 0, 0.05)
            spacings = [(say("the model's own"), "auto"), (say("beta"), "beta")]
            self.spacing = choice(say("Spacing"), spacings, "auto")
        with gr.Row(elem_id="seeds"):
            self.seed = gr.Number(-1, label=say("Seed (-1 is random)"), precision=0, min_width=150, scale=3)
            random = gr.Button(say("Random"), size="md", min_width=70)
            self.reuse = gr.Button(say("Reuse"), size="md", min_width=70)
        random.click(None, outputs=self.seed, js="() => -1", **QUIETLY)
        self.background = choice(say("Background"), say.choices(BACKGROUNDS), BACKGROUNDS[0])
        self._lay_out_models()
        self.pictures = PictureInputs(say, self._uploads)
        uploads = [box.html.upload for field, box in self.pictures.boxes.items() if field != "reference"]
        gr.on(uploads, None, outputs=self.size, js=f"() => '{PICTURE_SIZE}'", **QUIETLY)
        self._lay_out_short_cuts()
        shown = self._shown_blocks(self._features)
        for block, is_shown in shown.items():
            block.visible = is_shown
        offers = {*shown, self.size, self.trained_sizes, self.height, self.width}
        self.checkpoint.change(self._follow_family, self.checkpoint, offers, trigger_mode="always_last", **QUIETLY)
        self.menus_of_files = [self.checkpoint, self.preset, *(name for name, _ in self.loras)]
        self.notes_on_files = list(self._notes.values())

    def _shown_blocks(self, features: Features) -> dict[Any, bool]:
        optional = self._optional_blocks().items()
        shown = {block: name in features.fields for name, blocks in optional for block in blocks}
        return shown | {self.background: features.draws_alpha}

    def _optional_blocks(self) -> dict[str, list[Any]]:
        """Return what sets each of the request's fields that a family may lack."""
        plain = ("negative", "guidance", "sampler", "cache_interval", "evaluations")
        return {
            **{name: [getattr(self, name)] for name in plain},
            **{name: [accordion] for name, accordion in self.pictures.accordions.items()},
            "guidance_interval": [self.own_interval, self.low, self.high],
            "shift": [self._sigmas_row],
            "loras": [self._lora_accordion],
        }

    def _lay_out_size(self) -> None:
        say = self._say
        height, width = self._defaults.sizes[0]
        self.trained_sizes = hidden_text(_trained_sizes(self._defaults))
        with gr.Row():
            choices = self._size_choices(self._defaults)
            self.size = choice(say("Size (height x width)"), choices, _size_name((height, width), self._defaults))
            self.images = slider(say("Pictures"), 1, MAX_IMAGES, 1, 1)
        lengths = self._features.sides
        with gr.Row():
            self.height = slider(say("Height"), lengths[0], lengths[-1], height, lengths.step)
            self.width = slider(say("Width"), lengths[0], lengths[-1], width, lengths.step)
        # In the browser, so that no press of Generate can come between a choice and its effect.
        sides = [self.height, self.width]
        self.size.input(None, [self.size, *sides, self.trained_sizes], sides, js=_TO_SIDES, **QUIETLY)
        gr.on([side.input for side in sides], None, [*sides, self.trained_sizes], self.size, js=_TO_NAME, **QUIETLY)

    def _size_choices(self, defaults: Defaults) -> list[tuple[str, str]]:
        names = [_size_name(size, defaults) for size in defaults.sizes]
        others = [(self._say("Other"), FREE_SIZE), (self._say("As the input picture"), PICTURE_SIZE)]
        return [*zip(names, names, strict=True), *others]

    def size_updates(self, size: Size, defaults: Defaults, follows_picture: bool = False) -> Updates:
        """Return what shows this size, for a model with these defaults."""
        name = PICTURE_SIZE if follows_picture else _size_name(size, defaults)
        menu = gr.update(value=name, choices=self._size_choices(defaults))
        return {self.height: size[0], self.width: size[1], self.size: menu}

    def _lay_out_models(self) -> None:
        say = self._say
        usual = self._service.files.name
        fold = Fold(say("Checkpoint"), say)
        with fold.accordion:
            self.checkpoint = choice(say("Checkpoint"), self._service.checkpoints.names(), usual)
            self._notes = {self.checkpoint: _note(say("These lack a file"))}
        fold.mark_when(f"values[0] !== {json.dumps(usual)}", [self.checkpoint])
        self.last_checkpoint = hidden_text(usual)
        follows = {self.last_checkpoint, self.size, self.height, self.width}
        follows |= {getattr(self, name) for name in _FOLLOW_THE_MODEL}
        on_values([self.checkpoint.input], self._follow_model, {self.checkpoint, *follows}, follows)

        self.loras: list[tuple[gr.Dropdown, gr.Slider]] = []
        fold = Fold(say("LoRAs"), say)
        self._lora_accordion = fold.accordion
        with fold.accordion:
            folder = f"`{home().name}/{LORAS}`"
            gr.Markdown(
                say("The files in {folder} and in `--models-dir` that fit the model appear here.", folder=folder)
            )
            choices = self._lora_choices(self._fitting_loras(usual))
            for number in range(1, LORA_ROWS + 1):
                with gr.Row():
                    name = choice(say("LoRA {number}", number=number), choices, "")
                    name.filterable = True
                    self.loras.append((name, slider(say("Strength"), -2, 2, 1, 0.05)))
                self._notes[name] = _note(say("Trigger words"))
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

    def _fitting_loras(self, checkpoint: str) -> dict[str, str]:
        with suppress(InputError):  # Generating says what is wrong with the model.
            return self._service.fitting_loras(self._service.checkpoints.files(checkpoint))
        return dict.fromkeys(self._service.loras.by_name, "")

    def _lora_choices(self, names: Iterable[str]) -> list[tuple[str, str]]:
        return [(self._say("None"), ""), *((name, name) for name in names)]

    def _follow_model(self, values: Values) -> Updates:
        """A value becomes the new model's default only where it was still the old one's, or the new one lacks it."""
        try:
            files = self._service.checkpoints.files(values[self.checkpoint])
            new = self._capped(files.offered_defaults)
        except InputError:
            return gr.skip()  # Generating says what is wrong with it.
        old = self._defaults
        with suppress(InputError):  # Its file may have gone.
            old = self._capped(self._service.checkpoints.files(values[self.last_checkpoint]).offered_defaults)
        updates: Updates = {self.last_checkpoint: values[self.checkpoint]}
        for name in _FOLLOW_THE_MODEL:
            value = values[getattr(self, name)]
            is_lacking = name == "sampler" and value not in files.features.samplers
            if is_lacking or value == getattr(old, name) != getattr(new, name):
                updates[getattr(self, name)] = getattr(new, name)
        size = (values[self.height], values[self.width])
        is_old_ones = size == old.sizes[0] or (size in old.sizes and size not in new.sizes)
        if is_old_ones or not all(side in files.features.sides for side in size):
            size = new.sizes[0]
        return updates | self.size_updates(size, new, follows_picture=values[self.size] == PICTURE_SIZE)

    def _capped(self, defaults: Defaults) -> Defaults:
        return replace(defaults, steps=min(defaults.steps, self._service.caps.steps))

    def _follow_family(self, checkpoint: str) -> Updates:
        """Offer the controls, the samplers and the sizes that this model takes."""
        try:
            files = self._service.checkpoints.files(checkpoint)
            defaults = files.offered_defaults
        except InputError:
            return gr.skip()
        features = files.features
        updates = {block: gr.update(visible=is_shown) for block, is_shown in self._shown_blocks(features).items()}
        updates[self.sampler]["choices"] = list(features.samplers)
        updates[self.size] = gr.update(choices=self._size_choices(defaults))
        updates[self.trained_sizes] = _trained_sizes(defaults)
        return updates | {side: gr.update(step=features.sides.step) for side in (self.height, self.width)}

    def choices(self, values: Values) -> list[Part]:
        """Files that are added while the server runs appear by themselves. A chosen one that has gone says so."""
        say = self._say
        loras = self._fitting_loras(values[self.checkpoint])
        lists: Updates = dict.fromkeys((name for name, _ in self.loras), self._lora_choices(loras))
        lists[self.checkpoint] = [(name, name) for name in self._service.checkpoints.names()]
        lists[self.preset] = say.choices(preset_names())
        for menu, offered in lists.items():
            chosen = values[menu]
            if chosen and all(chosen != value for _, value in offered):
                lists[menu] = [*offered, (self._not_offered(menu, chosen), chosen)]
        updates = {control: gr.update(choices=choices) for control, choices in lists.items()}
        texts = {name: loras.get(values[name], "") for name, _ in self.loras}
        texts[self.checkpoint] = "\n".join(
            say("{name} lacks {what}", name=offer.name, what=joined("; ", offer.lacks))
            for offer in self._service.checkpoints.unavailable()
        )
        notes = {self._notes[menu]: gr.update(value=text, visible=bool(text)) for menu, text in texts.items()}
        return [
            Part("choices", list(lists.values()), lambda: updates),
            Part("notes", list(texts.values()), lambda: notes),
        ]

    def _not_offered(self, menu: Any, name: str) -> str:
        if menu not in (self.checkpoint, self.preset) and name in self._service.loras.by_name:
            return self._say("{name} (for another model)", name=name)
        return self._say("{name} (its file is gone)", name=name)

    def controls(self) -> set[Any]:
        members = [*vars(self).values(), *self.pictures.controls(), *(one for row in self.loras for one in row)]
        return {member for member in members if isinstance(member, gr.components.Component)} - {self.reuse}

    def to_request(self, values: Values) -> GenerationRequest:
        features = self._service.checkpoints.files(values[self.checkpoint]).features
        taken = features.fields
        pictures = self.pictures.request_fields(values, taken)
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
            shift=values[self.shift] or None,
            spacing=values[self.spacing],
            images=values[self.images],
            background=values[self.background] if features.draws_alpha else BACKGROUNDS[0],
            **pictures,
        )
        request = Request(**{name: value for name, value in shown.items() if name in taken})
        choices = (values[self.backend], values[self.preset], values[self.checkpoint], bool(values[self.enhance]))
        return GenerationRequest(request, *choices)
