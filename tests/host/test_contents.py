"""Digests of files, whole and sampled."""

import os
from pathlib import Path

import pytest

from hydit.host import contents
from hydit.host.contents import file_digest


@pytest.mark.parametrize(("size", "changed"), [(1000, 1), (2 * contents.WHOLE_UP_TO, contents.STRIDE)])
def test_a_digest_follows_contents_and_not_names_or_times(size, changed):
    paths = [Path(name) for name in "abc"]
    for path in paths:
        path.touch()
        os.truncate(path, size)
    with paths[2].open("r+b") as file:
        file.seek(size // 3)
        file.write(b"x" * changed)
    first, same, other = map(file_digest, paths)
    assert first == same != other
