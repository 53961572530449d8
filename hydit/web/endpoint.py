"""`/generate`, the one endpoint that gradio_client sees."""

import dataclasses
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

import gradio as gr

from hydit.errors import HyditError
from hydit.request.fields import API_FIELDS, SIDES
from hydit.request.request import Request
from hydit.server.service import API_DEFAULTS, GenerationRequest, GenerationService

_CHOICES = ("backend", "preset", "checkpoint")
_RELEASED_ORDER = ("prompt", "negative", *SIDES, "steps", "guidance", "sampler", "seed", "images", "loras", *_CHOICES)
"""Clients may pass these by position, so further fields come after them."""

Reply = tuple[list[gr.FileData], list[dict[str, Any]]]


def _parameters() -> list[Parameter]:
    defaults = {field.name: field.default for field in dataclasses.fields(Request)} | API_DEFAULTS
    types = {name: field.option.kind.json_type for name, field in API_FIELDS.items() if name != "size"}
    types |= dict.fromkeys(SIDES, int) | dict.fromkeys(_CHOICES, str)
    parameters = []
    for name in dict.fromkeys([*_RELEASED_ORDER, *types]):
        parameter = Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=types[name])
        if isinstance(defaults.get(name), int):
            parameter = parameter.replace(default=defaults[name])
        elif name != "prompt":
            parameter = parameter.replace(default=None, annotation=types[name] | None)
        parameters.append(parameter)
    return parameters


def _to_request(service: GenerationService, arguments: Mapping[str, Any]) -> GenerationRequest:
    given = {name: value for name, value in arguments.items() if value is not None or name == "prompt"}
    choices = {name: given.pop(name, None) for name in _CHOICES}
    usual_height, usual_width = service.model(choices["checkpoint"]).defaults.sizes[0]
    size = (given.pop("height", usual_height), given.pop("width", usual_width))
    return GenerationRequest(Request(size=size, **(API_DEFAULTS | given)), **choices)


def add_endpoint(service: GenerationService) -> None:
    signature = Signature(_parameters(), return_annotation=Reply)

    async def generate(*values: Any) -> Reply:
        """Make pictures. Returns their files and their settings. A LoRA is given as NAME or NAME:STRENGTH."""
        try:
            ticket = service.submit(_to_request(service, signature.bind(*values).arguments))
            async for _ in ticket.waiting():
                pass
            pictures = ticket.result()
        except HyditError as error:
            raise gr.Error(str(error), print_exception=False) from error
        files = [gr.FileData(path=str(picture.path), orig_name=picture.path.name) for picture in pictures]
        return [file.model_dump() for file in files], [picture.settings for picture in pictures]

    # Gradio reads the parameters from the one, and their types from the other.
    generate.__signature__ = signature  # type: ignore[attr-defined]
    generate.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    generate.__annotations__["return"] = Reply
    gr.api(generate, api_name="generate")
