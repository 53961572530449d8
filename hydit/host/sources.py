"""Digests of hydit's own source, which tell whether a stored engine or verdict is still that of this code."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def _file_of(module: str) -> Path | None:
    """None for another package's module, and for a name within a module."""
    package, *parts = module.split(".")
    if package != PACKAGE.name:
        return None
    path = PACKAGE.joinpath(*parts)
    for candidate in (path.with_suffix(".py"), path / "__init__.py"):
        if candidate.is_file():
            return candidate
    return None


def _imported_files(path: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                file = _file_of(f"{node.module}.{alias.name}") or _file_of(str(node.module))
                if file:
                    yield file


def source_files(module: str) -> list[Path]:
    """The module's file, and every file of hydit's that it imports from, at any depth."""
    first = _file_of(module)
    assert first is not None
    found = {first}
    unread = [first]
    while unread:
        new = set(_imported_files(unread.pop())) - found
        found |= new
        unread += new
    return sorted(found)


@cache
def source_digest(module: str) -> str:
    digest = hashlib.sha256()
    for path in source_files(module):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
