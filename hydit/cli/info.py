"""Print the settings that pictures were made with."""

import argparse
import json
from pathlib import Path
from typing import Any

from hydit.errors import InputError, printable
from hydit.request.fields import RECORDED_FIELDS
from hydit.request.foreign import read_foreign
from hydit.request.recipe import is_sheet, read_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    picture_help = "a PNG, JPEG or WebP that hydit, ComfyUI, Forge or AUTOMATIC1111 wrote"
    parser.add_argument("picture", type=Path, metavar="PICTURE", help=picture_help)
    parser.add_argument("others", type=Path, nargs="*", default=[], metavar="PICTURE", help="more of them")
    parser.add_argument(
        "--json", action="store_true", help="print them as stored; of several pictures, one on each line"
    )


def _settings(path: Path) -> dict[str, Any]:
    from hydit.pictures.png import read_settings

    foreign = read_foreign(path)
    if foreign:
        request = {field.name: getattr(foreign.request, field.name) for field in RECORDED_FIELDS}
        stated = {name: value for name, value in request.items() if value != getattr(type(foreign.request), name, None)}
        return {"request": stated, "parameters": foreign.facts, "not_followed": foreign.unfollowed}
    settings = read_settings(path)
    if is_sheet(settings):
        return settings | {"sheet": "It shows the pictures of a sweep, and each of those has its own settings."}
    read_recipe(path)
    return settings


def _print_table(path: Path, settings: dict[str, Any]) -> None:
    facts = {"file": str(path)} | settings.pop("request", {}) | settings
    for name, value in facts.items():
        if value not in (None, [], (), {}):
            text = value if isinstance(value, str) and "\n" not in value else json.dumps(value, ensure_ascii=False)
            print(printable(f"{name:18} {text}"))


def run(options: argparse.Namespace) -> int:
    """A file that cannot be read is reported, and the others are still printed."""
    status = 0
    for index, path in enumerate([options.picture, *options.others]):
        try:
            settings = _settings(path)
        except InputError as error:
            status = error.report()
            continue
        if options.json:
            print(json.dumps({"file": str(path)} | settings) if options.others else json.dumps(settings, indent=1))
        else:
            print(end="\n" if index else "")
            _print_table(path, settings)
    return status
