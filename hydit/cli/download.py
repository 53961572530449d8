"""Fetch a model from the Hugging Face hub, ahead of its first use."""

import argparse
from pathlib import Path

from hydit.weights.download import DEFAULT_REPOSITORY, download, folder_for
from hydit.weights.layout import LOAD_KEYS, layout_of
from hydit.weights.locate import DEFAULT_ROOT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", default=DEFAULT_REPOSITORY, help=f"a hub id (default: {DEFAULT_REPOSITORY})")
    parser.add_argument("--to", type=Path, metavar="DIR", help="the model's folder (default: one under ckpts)")
    parser.add_argument("--load-key", choices=LOAD_KEYS, help="which DiT of a repository in upstream's layout")


def run(options: argparse.Namespace) -> None:
    folder = options.to or folder_for(options.name, DEFAULT_ROOT)
    layout = layout_of(folder)
    if layout is None or layout.missing(folder, options.load_key, with_dit=True):
        download(options.name, folder, options.load_key)
    print(f"The model is complete in {folder}")
