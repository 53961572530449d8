"""`--server URL`: having a running hydit make the pictures. Nothing here imports PyTorch."""

import argparse
import base64
import io
import json
import logging
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.cli import options as shared
from hydit.errors import HyditError, InputError
from hydit.host.files import home
from hydit.request.fields import BY_API_NAME
from hydit.request.kinds import PictureFile
from hydit.request.request import Request
from hydit.request.settings import SCHEDULE_OPTIONS

if TYPE_CHECKING:
    from hydit.pictures.png import Picture

log = logging.getLogger(__name__)

_THE_SERVERS_OWN = (
    "demo",
    "dit_weight",
    "dit_only",
    "text_encoder_weight",
    "vae_weight",
    "load_key",
    "release",
    "device",
    "precision",
    "scales",
    *SCHEDULE_OPTIONS.values(),
)


class Remote:
    def __init__(self, options: argparse.Namespace) -> None:
        stated = [name for name in _THE_SERVERS_OWN if shared.is_stated(getattr(options, name))]
        for name in stated + ["models_dir"] * bool(options.models_dirs):
            raise InputError(f"--{name.replace('_', '-')} cannot go with --server; give it to the server itself")
        address = options.server if "://" in options.server else f"http://{options.server}"
        if not address.startswith(("http://", "https://")) or "@" in address:
            raise InputError("--server takes http://HOST:PORT, with any password in $HYDIT_AUTH as USER:PASSWORD")
        self._address = address.rstrip("/").removesuffix("/v1")
        self.choices = {
            "backend": options.infer_mode if shared.is_stated(options.infer_mode) else None,
            "preset": options.preset if shared.is_stated(options.preset) or options.source else None,
            "checkpoint": None if options.model_root == home() else str(options.model_root),
            "enhance": options.enhance,
        }

    def models(self) -> list[dict[str, Any]]:
        """The first is the server's usual one."""
        return list(self._call("/v1/models")["data"])

    def generate(self, request: Request) -> list["Picture"]:
        from PIL import Image

        from hydit.pictures.png import KEY, Picture, read_settings

        reply = self._call("/v1/images/generations", _body(request) | self.choices)
        for warning in reply["warnings"]:
            log.warning("%s", warning)
        files = [base64.b64decode(entry["b64_json"]) for entry in reply["data"]]
        pictures = []
        for data in files:
            image = Image.open(io.BytesIO(data))
            pictures.append(Picture(image, read_settings(io.BytesIO(data)) if KEY in image.info else {}))
        return pictures

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            data = None if body is None else json.dumps(body).encode()
            call = urllib.request.Request(self._address + route, data, {"Content-Type": "application/json"})
            if os.environ.get("HYDIT_AUTH"):
                token = base64.b64encode(os.fsencode(os.environ["HYDIT_AUTH"])).decode()
                call.add_unredirected_header("Authorization", f"Basic {token}")
            with urllib.request.urlopen(call) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise _refusal(error) from error
        except (OSError, ValueError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise HyditError(f"no hydit answers at {self._address} ({cause}); start one with `hydit app`") from error


def _refusal(reply: urllib.error.HTTPError) -> HyditError:
    if reply.code == 401:
        return InputError("the server needs a password; set HYDIT_AUTH to USER:PASSWORD")
    try:
        message = json.load(reply)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"status {reply.code}, in words that are not hydit's"
    return (InputError if reply.code in (400, 413) else HyditError)(f"the server says: {message}")


def _body(request: Request) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for name, field in BY_API_NAME.items():
        record = getattr(request, field.group) if field.group else request
        value = getattr(record, field.name) if record else None
        if value is not None and isinstance(field.option.kind, PictureFile):
            value = _file_as_text(value, field.option.what)
        body[name] = str(value) if isinstance(value, Path) else value
    body["edit"] = [_file_as_text(path, "a picture to edit") for path in body["edit"]] or None
    body["n"] = body.pop("images")
    body["size"] = request.size and f"{request.size[1]}x{request.size[0]}"
    body["loras"] = [f"{name}:{strength}" for name, strength in body["loras"]]
    return body


def _file_as_text(path: str | Path, what: str) -> str:
    try:
        return base64.b64encode(Path(path).read_bytes()).decode()
    except OSError as error:
        raise InputError(f"{what}, {path}, cannot be read ({error.strerror}); give a whole file") from error
