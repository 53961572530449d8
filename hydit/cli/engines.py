"""List, inspect or remove the engines that have been built."""

import argparse
import json
from contextlib import suppress
from typing import Any

from hydit.backends.findings import stored_timings
from hydit.backends.tensorrt.library import load_library
from hydit.backends.tensorrt.store import NEWER, READY, Store, remove_caches, remove_orphans, status, summary
from hydit.cli import options as shared
from hydit.errors import HyditError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "inspect", "remove"), default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="engines, by the start of their names")
    parser.add_argument("--stale", action="store_true", help="those that are stale or damaged")
    parser.add_argument("--all", action="store_true", help="every engine; with remove, the graphs and checks too")
    check_help = "end with status 1 unless there are engines, and all are ready for this machine's TensorRT"
    parser.add_argument("--check", action="store_true", help=check_help)
    parser.add_argument("--json", action="store_true", help="list them as JSON, with all that inspect prints")
    shared.add_engine_dir(parser)


def _select(store: Store, options: argparse.Namespace) -> list[str]:
    if options.action != "list" and not (options.names or options.stale or options.all):
        raise InputError(f"say which engines to {options.action}: names from `hydit engines`, --stale or --all")
    names = store.names()
    for start in options.names:
        if not start or not any(name.startswith(start) for name in names):
            raise InputError(f"no engine in {store.folder} starts with {start!r}; `hydit engines` lists them")
    names = [name for name in names if name.startswith(tuple(options.names) or "")]
    return [name for name in names if not options.stale or status(store, name) not in (READY, NEWER)]


def _details(store: Store, name: str) -> dict[str, Any]:
    details: dict[str, Any] = {"name": name, "status": status(store, name)}
    with suppress(InputError):  # The status says why there is no more.
        details |= store.manifest(name).record()
        kind = name.rpartition("-")[0]
        timings = stored_timings(store.folder).items()
        details["choices"] |= {
            key: {"choice": min(ms, key=ms.__getitem__), "ms": ms} for key, ms in timings if key.startswith(kind)
        }
    return details


def _require_ready(store: Store, names: list[str]) -> None:
    load_library()  # Without one, nothing could be found stale.
    if not names:
        raise HyditError(f"there are no engines in {store.folder}; run `hydit build`")
    faults = [f"{name} is {status(store, name)}" for name in names if status(store, name) != READY]
    if faults:
        raise HyditError(f"{'; '.join(faults)}. Run `hydit engines remove --stale`, and then `hydit build`")


def run(options: argparse.Namespace) -> None:
    if options.action == "remove" and (options.check or options.json):
        raise InputError("--check and --json go with list or inspect; drop them")
    store = Store(options.engine_dir)
    names = _select(store, options)
    if options.json:
        print(json.dumps([_details(store, name) for name in names], indent=1))
    else:
        _act(store, names, options)
    if options.check:
        _require_ready(store, names)


def _act(store: Store, names: list[str], options: argparse.Namespace) -> None:
    if not names:
        what = "stale engines" if options.stale else "engines"
        print(f"No {what} in {store.folder}.")
    for name in names:
        if options.action == "remove":
            store.remove(name)
            print(f"Removed {name}")
        elif options.action == "inspect":
            print(json.dumps(_details(store, name), indent=1))
        else:
            print(summary(store, name))
    if options.action == "remove" and not options.names:
        remove_orphans(store)
        if not options.stale:
            remove_caches(store)
