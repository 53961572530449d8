"""Finding LoRAs by name, and what their headers say: which model they fit, and their trigger words."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from hydit.catalog.layout import LORAS, PEFT_WEIGHTS, Header, first_file, read_header
from hydit.errors import InputError
from hydit.host.files import home, user_path
from hydit.messages import Message
from hydit.models import folders
from hydit.models.folders import NamedFiles, name_some, named_files
from hydit.models.locate import ModelFiles

MAX_TRIGGER_LENGTH = 300
READING_SECONDS = 0.5
"""The longest that one call reads headers for."""


def lora_names(
    files: ModelFiles | None, models_dirs: folders.ModelsDirs = (), customers_own: Path | None = None
) -> NamedFiles:
    """Return the LoRAs in a customer's folder, in the model's folder, in hydit's home and in ComfyUI's folders."""
    roots = [files.root, home()] if files else [home()]
    places = [root / LORAS for root in roots]
    return named_files(files.models_dirs if files else models_dirs, folders.LORAS, places, customers_own)


def find_lora(name: str, files: ModelFiles) -> Path:
    """`name` may be a path too."""
    path = user_path(name)
    file = path if path.is_file() else first_file(path, PEFT_WEIGHTS) or lora_names(files).find(name)
    if file:
        return file
    if name in files.family.adapters:
        raise InputError(
            "the LoRA {name} is not in {folder}. Get it with: hydit download {name}", name=name, folder=home() / LORAS
        )
    places = [home() / LORAS, *folders.subfolders(files.models_dirs, folders.LORAS)]
    raise InputError(
        "there is no LoRA at {name}; give a file, a folder with {peft_weights}, or the name of one in "
        "{folder} ({known})",
        name=name,
        peft_weights=PEFT_WEIGHTS[0],
        folder=", ".join(map(str, places)),
        known=name_some(list(lora_names(files).by_name)) or Message("there are none"),
    )


def recorded_as(recorded: str, loras: NamedFiles) -> list[Path]:
    """Return the LoRAs that a picture may mean by this name. Its file may have moved, or changed its format."""
    last = re.split(r"[/\\]", recorded)[-1]
    return loras.every_match(recorded) or loras.every_match(last) or loras.every_match(Path(last).stem)


def sole_name(loras: NamedFiles, recorded: str) -> str | None:
    """Return the name here of the LoRA that another program's picture names, unless there is none or no telling."""
    with suppress(InputError):
        file = loras.find(recorded) or loras.find(re.split(r"[/\\]", recorded)[-1])
        return loras.name_of(file) if file else None
    return None


def trigger_words(metadata: Mapping[str, str]) -> str:
    """kohya's trainers count the captions' tags, and ai-toolkit writes its trigger word as the only one of them."""
    words = metadata.get("modelspec.trigger_phrase") or metadata.get("instance_prompt") or ""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        counts = json.loads(metadata.get("ss_tag_frequency", "{}")).values()
        words = words or ", ".join(dict.fromkeys(tag.strip() for tags in counts if len(tags) == 1 for tag in tags))
    return words[:MAX_TRIGGER_LENGTH]


class FittingLoras:
    """Which LoRAs fit one model. A header is read once, and one that there was no time for yet counts as fitting."""

    def __init__(self, could_fit: Callable[[Header], bool]) -> None:
        self._could_fit = could_fit
        self._verdicts: dict[Path, tuple[object, str | None]] = {}

    def __call__(self, loras: NamedFiles) -> dict[str, str]:
        """Return the name of each, with its trigger words."""
        deadline = time.monotonic() + READING_SECONDS
        offered = {}
        for name, file in loras.by_name.items():
            version, words = self._verdicts.get(file, (None, ""))
            if version != loras.versions[file] and time.monotonic() < deadline:
                words = self._read(file)
                self._verdicts[file] = (loras.versions[file], words)
            if words is not None:
                offered[name] = words
        return offered

    def _read(self, file: Path) -> str | None:
        try:
            header = read_header(file)
        except OSError:  # Using it says what is wrong.
            return ""
        return trigger_words(header.metadata) if self._could_fit(header) else None
