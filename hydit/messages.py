"""Messages that keep their template and their values, so that the page can say them in another language."""

import logging
from collections.abc import Callable, Iterable
from pathlib import PurePath
from string import Formatter


class Message(str):
    """It is the English text. Its template is the key in gettext's catalogue, where each field is a bare name."""

    template: str
    parts: dict[str, str]
    """Each field as the text shows it. Those that are messages themselves can be translated too."""

    def __new__(cls, template: str, /, **values: object) -> "Message":
        """With no values the template is taken as it stands, braces and all."""
        message = super().__new__(cls, template.format(**values) if values else template)
        message.template = str(template)
        message.parts = {}
        for _, name, spec, conversion in Formatter().parse(template) if values else ():
            if name:
                message.parts[name] = _part(values[name], spec or "", conversion)
        return message

    def translated(self, gettext: Callable[[str], str], plain: Callable[[str], str] = str) -> str:
        """Return it in another language. `plain` may change each part that is not a message."""
        parts = {
            name: part.translated(gettext, plain) if isinstance(part, Message) else plain(part)
            for name, part in self.parts.items()
        }
        template = gettext(self.template)
        if not parts:
            return plain(template)
        return "".join(text + (parts[name] if name else "") for text, name, _, _ in Formatter().parse(template))


class PathText(str):
    """A part of a message that is a path."""


def _part(value: object, spec: str, conversion: str | None) -> str:
    if isinstance(value, Exception) and len(value.args) == 1 and isinstance(value.args[0], Message):
        value = value.args[0]
    if isinstance(value, Message) and not conversion:
        return value
    text = format(Formatter().convert_field(value, conversion), spec)
    return PathText(text) if isinstance(value, PurePath) else text


def as_message(value: object) -> Message:
    """Return the message of an error, or of anything else that has a text."""
    return Message("{text}", text=value)


def joined(separator: str, messages: Iterable[object]) -> Message:
    """Join messages, so that each can still be translated."""
    values = {f"part{index}": message for index, message in enumerate(messages)}
    return Message(separator.join(f"{{{name}}}" for name in values), **values)


def warn(template: str, /, **values: object) -> None:
    """Log a warning that the page can translate. The arguments are those of a `Message`."""
    logging.getLogger("hydit").warning(Message(template, **values))


def listed(names: Iterable[object]) -> Message:
    """Join names with commas, which another language may write otherwise."""
    return joined(", ", names)
