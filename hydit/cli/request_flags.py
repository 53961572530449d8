"""The flags that describe a picture, made from the table of request fields, and lists of prompts."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydit.errors import InputError, require_at_most
from hydit.request.fields import BY_COLUMN, SIDES, join_sides, request_arguments
from hydit.request.request import Request, settled_seed


def add_request(parser: argparse.ArgumentParser, without: Sequence[str] = ("prompt",)) -> argparse._ArgumentGroup:
    """Add the flags of a request's fields but those named, and return the group of the plain ones.

    Some commands take prompts in a way of their own.
    """
    plain = parser.add_argument_group("picture")
    pictures = parser.add_argument_group("input pictures (see docs/pictures.md)")
    for field in BY_COLUMN.values():
        if field.name not in without:
            group = pictures if field.is_about_a_picture else plain
            group.add_argument(*field.flags, help=field.option.help, **field.option.kind.flag_options())
    for side in SIDES:
        plain.add_argument(f"--{side}", type=int, metavar="N", help="give both, in the place of --image-size")
    return plain


def request_values(options: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags that were given, but for the prompt."""
    values = {side: getattr(options, side) for side in SIDES if getattr(options, side) is not None}
    for column, field in BY_COLUMN.items():
        if field.name != "prompt" and getattr(options, column, None) is not None:
            values[column] = field.option.kind.from_flag(field.flags[0], getattr(options, column))
    return join_sides(values)


def make_request(options: argparse.Namespace, prompt: str) -> Request:
    return Request(prompt, **request_arguments(request_values(options)))


MAX_PROMPTS = 500


def add_prompts(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="repeatable (default: eight built-in ones)")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=f"UTF-8, a prompt a line, up to {MAX_PROMPTS}")


def read_prompts(options: argparse.Namespace) -> list[str]:
    prompts = list(options.prompt or ())
    if options.prompts:
        try:
            lines = [line.strip() for line in options.prompts.read_text(encoding="utf-8-sig").split("\n")]
        except OSError as error:
            raise InputError(f"cannot read {options.prompts}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{options.prompts} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
        if not any(lines) or any("\0" in line for line in lines):
            raise InputError(f"{options.prompts} holds no prompts in UTF-8; write one on each line")
        prompts += filter(None, lines)
    require_at_most("the number of prompts", len(prompts), MAX_PROMPTS, "give fewer")
    for prompt in prompts:
        Request(prompt)
    return prompts


def seeded_requests(request: Request, prompts: Sequence[str]) -> list[Request]:
    """Return a request for each prompt, with seeds that count on.

    A random seed is drawn once, so that runs can be compared.
    """
    first = replace(request, seed=settled_seed(request.seed))
    return [replace(first.after(index), prompt=prompt) for index, prompt in enumerate(prompts)]
