"""Print the settings that a picture was made with."""

import argparse
import json
from pathlib import Path

from hydit.errors import printable
from hydit.request.recipe import read_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", type=Path, metavar="PICTURE", help="a PNG, JPEG or WebP that hydit wrote")
    parser.add_argument("--json", action="store_true", help="print them as they are stored")


def run(options: argparse.Namespace) -> None:
    from hydit.pictures.png import read_settings

    read_recipe(options.picture)
    settings = read_settings(options.picture)
    if options.json:
        print(json.dumps(settings, indent=1))
        return
    facts = settings.pop("request") | settings
    for name, value in facts.items():
        if value not in (None, [], {}):
            text = value if isinstance(value, str) and "\n" not in value else json.dumps(value, ensure_ascii=False)
            print(printable(f"{name:18} {text}"))
