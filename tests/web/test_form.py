"""The page's form against the table of request fields."""

import json
from operator import attrgetter

import gradio as gr
import pytest

from hydit.request.fields import FIELDS
from hydit.request.kinds import OneOf
from hydit.web.form import Form
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads

NOT_ON_THE_PAGE = {
    "original_prompt": "rewriting sets it",
    "size_cond": "v1.2 ignores it",
    "soft_edge": "the usual width suits a brush",
    "levels": "a painted mask has no greys",
    "background": "it shows only for a model that draws transparency, and has a test of its own",
    "control.edges": "it is told from the picture",
    "control.model": "visitors never give a path",
    "reference.model": "visitors never give a path",
}


@pytest.fixture
def form(make_service):
    with gr.Blocks() as page:
        form = Form(make_service(), Translator("en"), Uploads(page, None))
        form.lay_out_settings()
    return form


def controls_by_field(form):
    return {
        "prompt": [form.prompt],
        "negative": [form.negative],
        "size": [form.height, form.width],
        "steps": [form.steps],
        "guidance": [form.guidance],
        "sampler": [form.sampler],
        "shift": [form.shift],
        "spacing": [form.spacing],
        "only_masked": [form.pictures.only_masked],
        "seed": [form.seed],
        "images": [form.images],
        "cache_interval": [form.cache_interval],
        "guidance_interval": [form.low, form.high],
        "evaluations": [form.evaluations],
        "loras": [form.loras[0][0]],
        "control.image": [form.pictures.boxes["control"].html],
        "control.type": [form.pictures.control_type],
        "control.weight": [form.pictures.control_weight],
        "reference.image": [form.pictures.boxes["reference"].html],
        "reference.scale": [form.pictures.reference_scale],
        "image": [form.pictures.boxes["image"].html],
        "strength": [form.pictures.strength],
        "mask": [form.pictures.boxes["mask"].html],
        "edit": [form.pictures.boxes["edit"].html],
        "outpaint": [form.pictures.boxes["outpaint"].html],
        "hires": [form.pictures.hires],
        "hires_strength": [form.pictures.hires_strength],
        "fit": [form.pictures.fit],
    }


def dotted(field):
    return f"{field.group}.{field.name}" if field.group else field.name


def holding(path):
    return json.dumps({"paths": [path]})


def other_value(control):
    if isinstance(control, gr.HTML):
        return holding("other.png")
    if isinstance(control, gr.Slider):
        return control.maximum if control.value != control.maximum else control.minimum + 1
    if isinstance(control, gr.Dropdown):
        return next(value for _, value in control.choices if value != control.value)
    return 7 if isinstance(control, gr.Number) else "other"


def test_every_field_has_a_control_or_a_reason(form):
    assert sorted(map(dotted, FIELDS)) == sorted([*controls_by_field(form), *NOT_ON_THE_PAGE])


def test_controls_keep_within_the_tables_limits_and_offer_its_choices(form):
    for field in FIELDS:
        kind = field.option.kind
        for control in controls_by_field(form).get(dotted(field), ()):
            if control is form.sampler:  # It offers the model's own.
                assert {value for _, value in control.choices} <= set(kind.choices)
            elif isinstance(kind, OneOf):
                assert tuple(value for _, value in control.choices) == kind.choices
            elif isinstance(control, gr.Slider):
                lowest = (
                    1 if control in (form.cache_interval, form.evaluations, form.shift) else control.minimum
                )  # 0 is unset.
                assert kind.low <= lowest < control.maximum <= kind.high, field


def test_each_control_changes_its_own_field(form, monkeypatch):
    monkeypatch.setattr(Uploads, "picture", lambda self, path: path)
    usual = {control: control.value for control in form.controls()}
    usual |= {
        form.pictures.boxes["control"].html: holding("c.png"),
        form.pictures.boxes["reference"].html: holding("r.png"),
        form.pictures.boxes["image"].html: holding("i.png"),
        form.own_interval: True,
    }

    def fields_of(values):
        request = form.to_request(values).request
        return {dotted(field): attrgetter(dotted(field))(request) for field in FIELDS}

    before = fields_of(usual)
    for name, controls in controls_by_field(form).items():
        is_for_a_browser = name in ("mask", "only_masked", "outpaint", "edit", "shift", "spacing")
        for control in () if is_for_a_browser else controls:
            after = fields_of(usual | {control: other_value(control)})
            assert [key for key in before if after[key] != before[key]] == [name]
