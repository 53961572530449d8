"""`/generate`, the one endpoint that gradio_client sees."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import gradio as gr

from hydit.errors import HyditError
from hydit.pictures.png import Picture
from hydit.request.fields import BY_API_NAME, SIDES
from hydit.request.request import Request
from hydit.server.api_fields import API_DEFAULTS, CHOICES, make_request
from hydit.server.queue import Ticket
from hydit.server.replies import public
from hydit.server.service import GenerationRequest, GenerationService, MadePicture
from hydit.web.uploads import Uploads
from hydit.web.viewer import ShownPicture, as_files

Reply = tuple[list[gr.FileData], list[dict[str, Any]]]


def _parameters() -> list[Parameter]:
    defaults = {field.name: field.default for field in dataclasses.fields(Request)} | API_DEFAULTS
    types: dict[str, Any] = {}
    for name, field in BY_API_NAME.items():
        types |= dict.fromkeys(SIDES, int) if name == "size" else {name: field.option.kind.json_type}
    types |= CHOICES
    parameters = []
    for name in types:
        parameter = Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=types[name])
        if isinstance(defaults.get(name), int):
            parameter = parameter.replace(default=defaults[name])
        elif name != "prompt":
            parameter = parameter.replace(default=None, annotation=types[name] | None)
        parameters.append(parameter)
    return parameters


def _to_request(service: GenerationService, arguments: Mapping[str, Any]) -> GenerationRequest:
    given = {name: value for name, value in arguments.items() if value is not None or name == "prompt"}
    choices = {name: given.pop(name) for name in CHOICES if name in given}
    if any(side in given for side in SIDES):
        usual_height, usual_width = service.checkpoints.files(choices.get("checkpoint")).defaults.sizes[0]
        given["size"] = (given.pop("height", usual_height), given.pop("width", usual_width))
    return GenerationRequest(make_request(given), **choices)


def add_endpoint(service: GenerationService, uploads: Uploads) -> None:
    signature = Signature(_parameters(), return_annotation=Reply)

    def finish(pictures: list[MadePicture]) -> list[ShownPicture]:
        if service.hides_settings:
            pictures = [made._replace(png=Picture(made.picture.image, {}).png(), path=None) for made in pictures]
        return as_files(pictures, uploads)

    def submit(values: tuple[Any, ...]) -> Ticket:
        order = _to_request(service, signature.bind(*values).arguments)
        return service.submit(order, finish=finish)

    async def generate(*values: Any) -> Reply:
        """Make pictures. Returns their files and their settings. A LoRA is NAME[:STRENGTH], and a picture base64."""
        try:
            ticket = service.follow("gradio_client", partial(submit, values))
            try:
                async for _ in ticket.waiting():
                    pass
            finally:
                ticket.stop()  # The client may have cancelled.
            pictures = ticket.result()
        except HyditError as error:
            raise gr.Error(public(error), print_exception=False) from error
        files = [gr.FileData(path=str(picture.path), orig_name=picture.path.name) for picture in pictures]
        return [file.model_dump() for file in files], [picture.settings for picture in pictures]

    # Gradio reads the parameters from the one, and their types from the other.
    generate.__signature__ = signature  # type: ignore[attr-defined]
    generate.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    generate.__annotations__["return"] = Reply
    gr.api(generate, api_name="generate")
