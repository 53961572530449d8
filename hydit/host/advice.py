"""Commands to advise, in the words that work for this installation. Only a checkout has trt/install.sh."""

import shlex
import sys
from pathlib import Path

_REQUIREMENTS = {"rtx": "tensorrt-rtx-cu13", "tensorrt": "tensorrt-cu13"}


def is_checkout() -> bool:
    return (Path(__file__).parents[2] / "trt/install.sh").is_file()


def pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def install_command(*requirements: str) -> str:
    """What brings these packages."""
    return "sh trt/install.sh" if is_checkout() else pip_install(*requirements)


def tensorrt_command(flavor: str | None = None, version: str | None = None) -> str:
    """What brings TensorRT and Polygraphy. The installer chooses the `version` by itself."""
    if is_checkout():
        return f"sh trt/install.sh --flavor {flavor}" if flavor else "sh trt/install.sh"
    requirement = _REQUIREMENTS[flavor or "rtx"]
    if version:
        requirement += f"=={version}"
    return pip_install("polygraphy", "onnxscript", requirement, "--upgrade")
