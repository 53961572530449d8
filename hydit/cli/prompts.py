"""Lists of prompts, for the commands that measure."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydit.errors import InputError
from hydit.request.request import Request, settled_seed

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
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"there are {len(prompts)} prompts and the limit is {MAX_PROMPTS}; give fewer")
    return [Request(prompt).prompt for prompt in prompts]


def seeded_requests(request: Request, prompts: Sequence[str]) -> list[Request]:
    """One for each prompt, with seeds that count on. A random seed is drawn once, so that runs can be compared."""
    first = replace(request, seed=settled_seed(request.seed))
    return [replace(first.after(index), prompt=prompt) for index, prompt in enumerate(prompts)]
