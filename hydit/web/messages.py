"""The rest of hydit's messages, as the page shows them."""

import os
import re

from hydit.web.chinese import CHINESE

_BY_DETAIL = sorted((template for template in CHINESE if "{}" in template), key=len, reverse=True)
MAX_LENGTH = 4000


def without_upload_paths(text: str) -> str:
    """An upload goes by the name that its visitor gave it."""
    folder = os.environ.get("GRADIO_TEMP_DIR")
    return re.sub(re.escape(os.path.realpath(folder)) + "/[^/]+/", "", text) if folder else text


def in_chinese(text: str) -> str:
    """Its parts are translated too. What no template fits, such as a file's name, stays as it is."""
    text = text[:MAX_LENGTH]
    if text in CHINESE:
        return CHINESE[text]
    for template in _BY_DETAIL:
        parts = _parts(template, text)
        if parts is not None:
            return CHINESE[template].format(*map(in_chinese, parts))
    return text


def _parts(template: str, text: str) -> list[str] | None:
    """What `text` has in the places of the template's braces."""
    first, *middle, last = template.split("{}")
    if not (text.startswith(first) and text[len(first) :].endswith(last)):
        return None
    rest = text[len(first) : len(text) - len(last)]
    parts = []
    for words in middle:
        part, found, rest = rest.partition(words)
        if not found:
            return None
        parts.append(part)
    return [*parts, rest]
