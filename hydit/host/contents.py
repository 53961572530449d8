"""Telling files apart by what they hold."""

import hashlib
from functools import lru_cache
from pathlib import Path

from hydit.host.files import Stamp, stamp

WHOLE_UP_TO = 2**28  # Bytes.
STRIDE = 2**18
SAMPLE = 64


def file_digest(*paths: Path, stride: int = STRIDE) -> str:
    """A file past WHOLE_UP_TO is sampled all through, since hashing a model would add seconds to every start."""
    return hashlib.sha256(b"".join(_digest_of(stamp(path), stride) for path in paths)).hexdigest()[:16]


@lru_cache(maxsize=4096)
def _digest_of(file: Stamp, stride: int) -> bytes:
    with file.path.open("rb", buffering=0) as opened:
        if file.size <= WHOLE_UP_TO:
            return hashlib.file_digest(opened, "sha256").digest()
        digest = hashlib.sha256(str(file.size).encode())
        for start in range(0, file.size, stride):
            opened.seek(start)
            digest.update(opened.read(SAMPLE))
        return digest.digest()
