"""Prompt files, as Excel, Notepad and scripts save them, read one row at a time."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hydit.batch.columns import column_name
from hydit.errors import InputError

MAX_LINE = 100_000
Cells = dict[str, Any]
Entry = tuple[int, Cells | InputError]
"""A row's first line, and its cells or what is wrong with it."""

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"


def read_table(path: Path) -> Iterator[Entry]:
    readers = {".txt": _plain, ".csv": _separated, ".tsv": _separated, ".jsonl": _json_lines}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} is none of {', '.join(readers)}; save it as one of those")
    try:
        yield from reader(_lines(path))
    except InputError as error:
        raise InputError(f"{path}, {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise InputError(f'line {number}: the encoding is not UTF-8; save it as UTF-8 (in Excel, "CSV UTF-8")')
            if len(line) > MAX_LINE:
                raise InputError(f"line {number} is past the limit of {MAX_LINE:,} characters; put a row on each line")
            yield line


def _plain(lines: Iterable[str]) -> Iterator[Entry]:
    return ((number, {"prompt": line}) for number, line in enumerate(lines, 1) if line.strip())


def _names(headings: Iterable[str]) -> list[str]:
    names = [column_name(heading) for heading in headings]
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    if twice:
        raise InputError(f"there are two columns for {twice[0]}; keep one")
    return names


def _json_lines(lines: Iterable[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
            if not isinstance(cells, dict):
                raise InputError('this is not a JSON object; write {"prompt": "..."}')
            yield number, {name: value for name, value in zip(_names(cells), cells.values(), strict=True) if name}
        except InputError as error:
            yield number, error
        except (ValueError, RecursionError) as error:
            yield number, InputError(f"this is not JSON ({str(error).partition(':')[0]}); put one object on each line")


def _separated(lines: Iterator[str]) -> Iterator[Entry]:
    # Blank rows may come before the header, and so may Excel's "sep=;".
    filled = (pair for pair in enumerate(lines, 1) if not re.fullmatch(rf'"?sep=.*\s*|[\s"{_SEPARATORS}]*', pair[1]))
    first, header = next(filled, (1, "prompt"))
    # A lone column is never split: where the separator is a semicolon, Excel leaves commas unquoted.
    separator = max(_NO_SEPARATOR + _SEPARATORS, key=header.count)
    rows = csv.reader(itertools.chain([header], lines), delimiter=separator, strict=True, skipinitialspace=True)
    number = first
    try:
        names = _header(next(rows), first)
        number = first + rows.line_num
        for row in rows:
            blank = f" {_SEPARATORS}" if len(names) == 1 else None
            if "".join(row).strip(blank):
                yield number, _cells(names, row, separator)
            number = first + rows.line_num
    except csv.Error as error:
        raise InputError(f'line {number}: a quote is out of place ({error}); inside quotes, write one as ""') from error


def _header(headings: list[str], line: int) -> list[str]:
    try:
        if "prompt" not in (heading.strip().lower() for heading in headings):
            raise InputError(f"{', '.join(headings)[:80]!r} has no column named prompt; make the first row a header")
        return _names(headings)
    except InputError as error:
        raise InputError(f"line {line}: {error}") from error


def _cells(names: list[str], row: list[str], separator: str) -> Cells | InputError:
    pairs = list(itertools.zip_longest(names, row, fillvalue=""))
    stray = [cell for name, cell in pairs if cell.strip() and not name]
    if stray:
        return InputError(f"{stray[0][:40]!r} is under no heading; put a cell that holds {separator!r} in quotes")
    return {name: cell for name, cell in pairs if cell.strip()}
