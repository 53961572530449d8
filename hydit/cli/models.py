"""List the models on this machine by family, with what each lacks."""

import argparse
import json

from hydit.catalog import every_family
from hydit.cli import options as shared
from hydit.errors import printable
from hydit.models.checkpoints import offers
from hydit.models.folders import checked_models_dirs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_models_dirs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with each model's path")


def run(options: argparse.Namespace) -> None:
    found = offers(checked_models_dirs(options.models_dirs))
    if options.json:
        rows = [{**offer._asdict(), "family": offer.family.name, "path": str(offer.path)} for offer in found]
        print(json.dumps(rows, indent=1))
        return
    width = max((len(offer.name) for offer in found), default=0)
    for family in every_family():
        print(family.name)
        own = [offer for offer in found if offer.family == family]
        for name, _, _, lacks in own:
            print(printable(f"  {name:{width}}  {'lacks ' + '; '.join(lacks) if lacks else 'ready'}"))
        if not own:
            print(f"  None is here. `hydit download {next(iter(family.models))}` fetches one.")
