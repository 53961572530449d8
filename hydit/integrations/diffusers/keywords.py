"""Errors in the words of `accelerate`'s arguments. The rest of hydit words its remedies as flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydit.errors import HyditError
from hydit.request.settings import ATTENTIONS, DECODERS, MODES, PRECISIONS, PROFILES, SETTING_FLAGS

_KEYWORDS = {flag: name for name, flag in SETTING_FLAGS.items()} | {"load-key": "load_key"}
_VALUES = sorted({*MODES, *PRECISIONS, *ATTENTIONS, *DECODERS, *PROFILES}, key=len, reverse=True)
_FLAG = re.compile(rf"--({'|'.join(_KEYWORDS)})(?: ({'|'.join(_VALUES)})\b)?")


def as_keywords(message: str) -> str:
    """A command that the message quotes keeps its flags."""

    def keyword(flag: re.Match[str]) -> str:
        is_in_a_command = re.search(
            r"hydit (build|calibrate|download|engines|verify)[^`;\n]*$", message[: flag.start()]
        )
        if is_in_a_command:
            return flag[0]
        return f'{_KEYWORDS[flag[1]]}="{flag[2]}"' if flag[2] else f"`{_KEYWORDS[flag[1]]}`"

    return _FLAG.sub(keyword, message).replace("--low-vram", "pipe.enable_model_cpu_offload()")


@contextmanager
def with_keywords() -> Iterator[None]:
    try:
        yield
    except HyditError as error:
        error.args = (as_keywords(str(error)),)
        raise
