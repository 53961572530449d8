"""`--filter`: an image classifier of transformers' sees each picture before anyone else does."""

import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from PIL import Image

from hydit.errors import InputError, first_line, require_choice
from hydit.host.files import user_path
from hydit.messages import Message
from hydit.pictures.colour import flattened

HARMLESS = ("normal", "neutral", "safe", "sfw", "drawing", "drawings")
"""The labels that such classifiers give to pictures that may pass."""
THRESHOLD = 0.5
SIDE = 512  # A processor would crop a picture that is not square.


class FlaggedError(InputError):
    def __init__(self) -> None:
        super().__init__(Message("this server's safety filter held the result back; try another prompt or seed"))


class ContentFilter:
    def __init__(self, model: str | Path, labels: Collection[str] = ()) -> None:
        """It holds back `labels`, or else all but the HARMLESS. It runs on the CPU, and takes nothing of the GPU."""
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        name = user_path(model).as_posix()
        try:
            self._processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
            self._model, loaded = AutoModelForImageClassification.from_pretrained(
                name, dtype="float32", trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # The hub and each kind of file have errors of their own.
            raise InputError(
                "cannot load {name} as an image classifier ({cause}); give --filter a hub id or a folder",
                name=name,
                cause=first_line(error),
            ) from error
        known = {index: label.lower() for index, label in self._model.config.id2label.items()}
        for label in labels:
            require_choice("--filter-label", label.lower(), list(known.values()))
        chosen = set(map(str.lower, labels)) or set(known.values()) - set(HARMLESS)
        self._flagged = [index for index, label in known.items() if label in chosen]
        if loaded["missing_keys"]:
            raise InputError("{name} has no trained classifier; give --filter one that has", name=name)
        if not labels and len(self._flagged) in (0, len(known)):
            raise InputError(
                "the labels of {name} do not say which pictures to hold back; name each with --filter-label", name=name
            )
        self._lock = threading.Lock()

    def require_harmless(self, images: Iterable[Image.Image]) -> None:
        """The colours beneath a transparent part are in the file too."""
        for image in images:
            views = [image.convert("RGB"), *([flattened(image)] if image.mode == "RGBA" else [])]
            if not all(self._score(view) < THRESHOLD for view in views):
                raise FlaggedError

    def _score(self, image: Image.Image) -> float:
        import torch

        with self._lock, torch.no_grad():
            inputs = self._processor(image.resize((SIDE, SIDE)), return_tensors="pt")
            (logits,) = self._model(**inputs).logits
        if len(logits) == 1 or self._model.config.problem_type == "multi_label_classification":
            return float(logits.sigmoid()[self._flagged].max())
        return float(logits.softmax(0)[self._flagged].sum())
