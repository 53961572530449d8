"""Fetch a model or an adapter from the Hugging Face hub, ahead of its first use."""

import argparse
from pathlib import Path

from hydit.catalog import every_family, family_of_folder
from hydit.catalog.layout import LOAD_KEYS, layout_of
from hydit.errors import InputError
from hydit.host.files import home
from hydit.weights.download import download, download_adapter, folder_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="a name from --list, or a model's hub id (default: the first listed)")
    parser.add_argument("--list", action="store_true", help="print the names of the released models and adapters")
    parser.add_argument("--to", type=Path, metavar="DIR", help="default: where hydit looks for it")
    parser.add_argument("--load-key", choices=LOAD_KEYS, help="which DiT of a repository in upstream's layout")


def run(options: argparse.Namespace) -> None:
    families = {name: family for family in every_family() for name in (*family.models, *family.adapters)}
    options.name = options.name or next(iter(families))
    family = families.get(options.name)
    if options.list:
        for name, owner in families.items():
            print(f"{name:{max(map(len, families)) + 2}}{owner.models.get(name) or owner.adapters[name].repository}")
    elif family and options.name in family.adapters:
        adapter = family.adapters[options.name]
        folder = options.to or home() / adapter.folder
        download_adapter(family, options.name, folder)
        print(f"{options.name} is complete in {folder}\n{adapter.advice}".strip())
    else:
        repository = family.models[options.name] if family else options.name
        if "/" not in repository:
            raise InputError(f"{options.name!r} is neither a hub id nor one of {', '.join(families)}")
        folder = options.to or folder_for(repository, home())
        layout = layout_of(folder, family_of_folder(folder).layouts)
        if layout is None or layout.missing(folder, options.load_key, with_dit=True):
            download(repository, folder, options.load_key)
        print(f"The model is complete in {folder}")
