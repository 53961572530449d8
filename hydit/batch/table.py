"""Prompt files, as Excel, Notepad and scripts save them, read one row at a time.

A row's cells are values of request fields, under their own names or under AUTOMATIC1111's.
"""

import csv
import itertools
import logging
import re
import shlex
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from hydit.errors import InputError, require_choice
from hydit.host.records import loads_finite
from hydit.request.fields import BY_COLUMN, SIDES, join_sides
from hydit.request.kinds import File, Integer, Kind, PictureFiles
from hydit.request.sizes import MAX_SIDE, MIN_SIDE

log = logging.getLogger(__name__)

NOTE = "#"
"""Starts the name of a column that is only copied to the record."""

_KINDS: dict[str, Kind] = {column: field.option.kind for column, field in BY_COLUMN.items()}
_KINDS |= dict.fromkeys(SIDES, Integer(MIN_SIDE, MAX_SIDE))
_SYNONYMS = {other: column for column, field in BY_COLUMN.items() for other in field.other_columns}
_SYNONYMS["prompts"] = "prompt"
PATHS = tuple(column for column, kind in _KINDS.items() if isinstance(kind, File | PictureFiles))


def column_name(heading: str) -> str:
    """Return an option's column, a note's that starts with NOTE, or nothing for a blank heading."""
    heading = heading.strip()
    if not heading or heading.startswith(NOTE):
        return heading
    name = re.sub(r"[\s_-]+", "_", heading.lower()).strip("_")
    name = _SYNONYMS.get(name, name)
    if name in _KINDS:
        return name
    meant = _near_miss(name)
    if meant:
        raise InputError(f"{heading[:40]!r} is no option; start it with {NOTE} to keep it as a note, or write {meant}")
    return NOTE + heading


def _near_miss(name: str) -> str | None:
    """Return the option that a name misspells or cuts short."""
    if name.endswith("_id"):
        return None
    options = [*_KINDS, *_SYNONYMS]
    begun = [option for option in options if len(name) >= 3 and option.startswith(name)]
    return next(iter(get_close_matches(name, options, 1, cutoff=0.8) + begun), None)


def parse_cell(column: str, cell: object) -> Any:
    kind = _KINDS[column]
    try:
        if isinstance(cell, list):
            return kind.from_list(cell)
        if isinstance(cell, dict) or (isinstance(cell, bool) and kind.json_type is not bool):
            raise ValueError(cell)
        return kind.from_cell(str(cell).strip())
    except InputError:
        raise
    except ValueError as error:
        shown = str(cell)[:40] if isinstance(cell, bool | dict | list) else repr(str(cell)[:40])
        raise InputError(f"{column} is {shown}; give {kind.form}") from error


def row_values(cells: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for column, cell in cells.items():
        is_blank = cell is None or (cell == "" and column != "negative")
        if not is_blank and not column.startswith(NOTE):
            values[column] = parse_cell(column, cell)
    if not values.get("prompt"):
        raise InputError("the prompt is empty; write one, or remove the row")
    return join_sides(values)


_COLUMNS = {
    "prompt": "prompt",
    "negative_prompt": "negative",
    "seed": "seed",
    "steps": "infer_steps",
    "cfg_scale": "cfg_scale",
    "width": "width",
    "height": "height",
    "batch_size": "batch_size",
    "sampler_name": "sampler",
}

_BACKSLASH = re.compile(r"(?P<escaped>\\\\)|\\(?=\w)")
"""One before a letter is part of a path on Windows, and shlex would drop it."""
_MARK = "\ud800"  # No text holds it.


def is_options(line: str) -> bool:
    return re.match(r"\s*--[A-Za-z]", line) is not None


def option_cells(line: str) -> dict[str, str]:
    """As a row of a table would have them."""
    try:
        marked = _BACKSLASH.sub(lambda match: match["escaped"] or _MARK, line)
        words = [word.replace(_MARK, "\\") for word in shlex.split(marked)]
    except ValueError as error:
        raise InputError(f"these AUTOMATIC1111 options cannot be read ({error}); put text in double quotes") from error
    values: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name = word.removeprefix("--")
            values[name] = []
        else:
            values[name].append(word)

    others = [f"--{name[:40]}" for name in values if name not in _COLUMNS]
    if others:
        taken = ", ".join(f"--{name}" for name in _COLUMNS)
        raise InputError(f"hydit has no {', '.join(others)}; of AUTOMATIC1111's options it takes {taken}")
    for name, value in values.items():
        if not value:
            raise InputError(f"--{name} has no value; give one, or remove it")
    cells = {_COLUMNS[name]: " ".join(value) for name, value in values.items()}
    if "sampler" in cells:
        cells["sampler"] = _sampler(cells["sampler"].lower())
    return cells


def _sampler(their_name: str) -> str:
    from hydit.pictures.metadata import SAMPLER_NAMES

    samplers = {theirs.lower(): ours for ours, theirs in SAMPLER_NAMES.items()}
    require_choice("--sampler_name", their_name, samplers)
    return samplers[their_name]


MAX_LINE = 100_000
Cells = dict[str, Any]
Entry = tuple[int, Cells | InputError]
"""A row's first line, and its cells or what is wrong with it."""

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"
_PROMPT_STAND_INS = ("#caption", "#text")  # What other data sets call it.
_MAX_NAMED = 20


class _Headings:
    """Names columns, and keeps those that became notes unasked."""

    def __init__(self) -> None:
        self.unknown: dict[str, None] = {}

    def names(self, headings: Iterable[str]) -> list[str]:
        headings = [heading.strip() for heading in headings]
        names = [column_name(heading) for heading in headings]
        if "prompt" not in names:
            names = ["prompt" if name.lower() in _PROMPT_STAND_INS else name for name in names]
        twice = [name for name, count in Counter(names).items() if name and count > 1]
        if twice:
            raise InputError(f"there are two columns for {twice[0]}; keep one")
        for heading, name in zip(headings, names, strict=True):
            if name == NOTE + heading and len(self.unknown) < _MAX_NAMED:
                self.unknown[heading[:40]] = None
        return names


def read_table(path: Path) -> Iterator[Entry]:
    readers = {".txt": _plain, ".csv": _separated, ".tsv": _separated, ".jsonl": _json_lines}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} is none of {', '.join(readers)}; save it as one of those")
    headings = _Headings()
    try:
        yield from reader(path, headings)
    except InputError as error:
        raise InputError(f"{path}, {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if headings.unknown:
        log.warning("These columns of %s are no options, and are kept as notes: %s", path, ", ".join(headings.unknown))


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise InputError(f'line {number}: the encoding is not UTF-8; save it as UTF-8 (in Excel, "CSV UTF-8")')
            if len(line) > MAX_LINE:
                raise InputError(f"line {number} is past the limit of {MAX_LINE:,} characters; put a row on each line")
            yield line


def _plain(path: Path, headings: _Headings) -> Iterator[Entry]:
    has_warned = False
    for number, line in enumerate(_lines(path), 1):
        if is_options(line):
            try:
                yield number, option_cells(line)
            except InputError as error:
                yield number, error
        elif line.strip():
            option = re.search(r"\s(--[A-Za-z]\w{0,30})\s", line)
            if option and not has_warned:
                has_warned = True
                log.warning("%s, line %d: %s is drawn as words. Options need --prompt first.", path, number, option[1])
            yield number, {"prompt": line}


def _json_lines(path: Path, headings: _Headings) -> Iterator[Entry]:
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            cells = loads_finite(line)
            if not isinstance(cells, dict):
                raise InputError('this is not a JSON object; write {"prompt": "..."}')
            named = zip(headings.names(cells), cells.values(), strict=True)
            yield number, {name: value for name, value in named if name}
        except InputError as error:
            yield number, error
        except (ValueError, RecursionError) as error:
            yield number, InputError(f"this is not JSON ({str(error).partition(':')[0]}); put one object on each line")


def _from_header(path: Path) -> tuple[int, str, Iterator[str]]:
    """Return the header's line number, the separator, and the lines from the header on."""
    lines = _lines(path)
    for number, line in enumerate(lines, 1):
        # Blank rows may come before the header, and so may Excel's "sep=;".
        if not re.fullmatch(rf'"?sep=.*\s*|[\s"{_SEPARATORS}]*', line):
            # A lone column is never split: where the separator is a semicolon, Excel leaves commas unquoted.
            separator = max(_NO_SEPARATOR + _SEPARATORS, key=line.count)
            return number, separator, itertools.chain([line], lines)
    return 1, _NO_SEPARATOR, iter(["prompt"])


def _rows(lines: Iterable[str], separator: str, quoted: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)


def _uses_quoting(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV. In plain TSV, as data sets are published, a quote is just a letter."""
    _, separator, lines = _from_header(path)
    is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and path.suffix.lower() == ".tsv")
    if is_tsv:
        try:
            deque(_rows(lines, separator, quoted=True), maxlen=0)
        except csv.Error:
            return False
    return True


def _separated(path: Path, headings: _Headings) -> Iterator[Entry]:
    first, separator, lines = _from_header(path)
    rows = _rows(lines, separator, _uses_quoting(path))
    number = first
    try:
        names = _header(next(rows), first, headings)
        blank = f" {_SEPARATORS}" if len(names) == 1 else None
        number = first + rows.line_num
        for row in rows:
            if "".join(row).strip(blank):
                yield number, _cells(names, row, separator)
            number = first + rows.line_num
    except csv.Error as error:
        raise InputError(f'line {number}: a quote is out of place ({error}); inside quotes, write one as ""') from error


def _header(row: list[str], line: int, headings: _Headings) -> list[str]:
    try:
        names = headings.names(row)
        if "prompt" not in names:
            raise InputError(f"{', '.join(row)[:80]!r} has no column named prompt; make the first row a header")
    except InputError as error:
        raise InputError(f"line {line}: {error}") from error
    return names


def _cells(names: list[str], row: list[str], separator: str) -> Cells | InputError:
    pairs = list(itertools.zip_longest(names, row, fillvalue=""))
    stray = [cell for name, cell in pairs if cell.strip() and not name]
    if stray:
        return InputError(f"{stray[0][:40]!r} is under no heading; put a cell that holds {separator!r} in quotes")
    return {name: cell for name, cell in pairs if cell.strip()}
