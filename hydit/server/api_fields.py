"""The request's fields as both APIs take them, from the one table."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from hydit.errors import InputError
from hydit.request.fields import BY_API_NAME, request_arguments
from hydit.request.kinds import PictureFile
from hydit.request.request import Request

API_DEFAULTS: dict[str, Any] = {"seed": -1}
"""Where the APIs differ from `Request`."""
PICTURE_FIELDS = [name for name, field in BY_API_NAME.items() if isinstance(field.option.kind, PictureFile)]
CHOICES: dict[str, type] = {"backend": str, "preset": str, "checkpoint": str, "enhance": bool}
"""The fields of `GenerationRequest` that choose what runs."""


def picture_bytes(name: str, text: str) -> bytes:
    """Decode base64, bare or in a data URL."""
    encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(
            f"{name} is {text[:40]!r}; send the file in base64 or as a data URL. The server opens no URL or path"
        ) from error


def make_request(values: Mapping[str, Any]) -> Request:
    """`values` go by `Field.api_name`, and None is the same as no value."""
    given = dict(API_DEFAULTS)
    for name, value in values.items():
        if name in PICTURE_FIELDS and value is not None and not isinstance(value, bytes):
            value = picture_bytes(name, str(value))
        if name == "edit" and isinstance(value, list):
            value = [one if isinstance(one, bytes) else picture_bytes(name, str(one)) for one in value]
        if value is not None or name == "prompt":
            given[name] = value
    return Request(**request_arguments(given, BY_API_NAME))
