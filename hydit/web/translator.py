"""The page's language. `zh.po` is gettext's catalogue of the page's words, and of all that a visitor can be told."""

import gettext
import io
import re
from collections.abc import Iterable
from pathlib import Path

from hydit.messages import Message
from hydit.server.replies import public

CHOICES = {
    "exact": Message("exact"),
    "fast": Message("fast"),
    "turbo": Message("turbo"),
    "auto": Message("as the model draws it"),
    "opaque": Message("opaque"),
    "transparent": Message("transparent"),
    "canny": Message("edges"),
    "depth": Message("depth map"),
    "pose": Message("pose map"),
    "resize": Message("resizing"),
    "crop": Message("cropping"),
    "pad": Message("padding"),
}
"""How the page words each choice of a list. A tuned preset has only the name that its maker gave it."""
_PUNCTUATION = {"zh": {", {source},": "“{source}”", ", ": "、", "; ": "；", ": ": "：", ". ": "。"}}


def _catalogue(language: str) -> gettext.NullTranslations:
    if language == "en":
        return gettext.NullTranslations()
    import polib

    return gettext.GNUTranslations(io.BytesIO(polib.pofile(Path(__file__).with_name(f"{language}.po")).to_binary()))


class Translator:
    def __init__(self, language: str) -> None:
        self._catalogue = _catalogue(language)
        self._punctuation = _PUNCTUATION.get(language, {})

    def __call__(self, template: str, /, **values: object) -> str:
        """Take the arguments of a `Message`."""
        return self.message(Message(template, **values))

    def message(self, message: object) -> str:
        """Say a message, or an error, from the rest of hydit."""
        return public(message, self._template)

    def _template(self, english: str) -> str:
        """One with no words only joins its parts, and so is not in the catalogue."""
        if re.search("[^\\W\\d]", re.sub("{[^}]*}", "", english)):
            return self._catalogue.gettext(english)
        for mark, own in self._punctuation.items():
            english = english.replace(mark, own)
        return english

    def choice(self, name: str) -> str:
        return self.message(CHOICES.get(name, name))

    def choices(self, names: Iterable[str]) -> list[tuple[str, str]]:
        return [(self.choice(name), name) for name in names]
