"""Flags of Tencent's script that hydit does not need: each is honoured, checked against the weights, or refused."""

import argparse
import logging
from typing import Any

from hydit.errors import InputError

log = logging.getLogger(__name__)

_IDLE = {
    "--load-4bit": "it applies to upstream's prompt rewriter",
    "--onnx-workdir": "graphs are kept in --engine-dir, and `hydit export` writes them out",
    "--lang": "it applies to the web page",
    "--is-ipa": "--ref-image-path alone turns the IP-Adapter on",
}
_SIZES = {
    "--text-states-dim": "bert_dim",
    "--text-len": "bert_length",
    "--text-states-dim-t5": "t5_dim",
    "--text-len-t5": "t5_length",
}
_FACTS = {**_SIZES, "--use-style-cond": "style", "--learn-sigma": "learns_sigma", "--model": "size_name"}
"""For each flag that describes the weights, the attribute of their architecture that tells."""


def add_arguments(parser: argparse.ArgumentParser, for_app: bool = False) -> None:
    """The app has a --lang of its own."""
    group = parser.add_argument_group("upstream's other flags (see docs/upstream.md)")
    for flag in ("--load-4bit", "--use-style-cond", "--learn-sigma", "--qk-norm", "--use-fp16"):
        group.add_argument(flag, action="store_true", default=None)
    for flag, name in (("--no-learn-sigma", "learn_sigma"), ("--no-fp16", "use_fp16")):
        group.add_argument(flag, dest=name, action="store_false", default=None)
    group.add_argument("--extra-fp16", action="store_true")
    for flag in _IDLE:
        if flag != "--load-4bit" and not (for_app and flag == "--lang"):
            group.add_argument(flag, metavar="X")
    for flag in _SIZES:
        group.add_argument(flag, type=int, metavar="N")
    group.add_argument("--model", choices=("DiT-g/2", "DiT-XL/2"))
    group.add_argument("--norm", choices=("layer", "rms"))


def _value(options: argparse.Namespace, flag: str) -> object:
    return getattr(options, flag.removeprefix("--").replace("-", "_"))


def apply(options: argparse.Namespace, uses_lang: bool = False) -> None:
    """Settle all that can be settled before the weights are read."""
    for flag, reason in _IDLE.items():
        if _value(options, flag) and not (uses_lang and flag == "--lang"):
            log.warning("%s has no effect: %s.", flag, reason)
    if options.norm == "rms":
        raise InputError("--norm rms cannot be honoured: every release of upstream's uses layer norms")
    if options.use_fp16 is False:
        if options.precision not in (None, "fp32"):
            raise InputError(f"--no-fp16 means fp32, and contradicts --precision {options.precision}; drop one")
        options.precision = "fp32"


def check_against(options: argparse.Namespace, arch: Any) -> None:
    """Refuse a flag that describes other weights than those of this architecture."""
    for flag, attribute in _FACTS.items():
        value = _value(options, flag)
        fact = getattr(arch, attribute, "nothing of it")
        if value not in (None, fact):
            raise InputError(
                f"{flag} cannot be honoured: it says {value} and these {arch.version} weights say {fact}. "
                "Drop it, since the architecture is read from the weights"
            )
