"""Packages that only some commands need."""

from importlib.util import find_spec
from pathlib import Path

from hydit.errors import InputError
from hydit.host.advice import pip_install

_FOLDERS = {"gradio": "web", "ray": "batch"}
SERVER_PACKAGES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")
_FOLDERS |= dict.fromkeys(SERVER_PACKAGES, "server")


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        requirements = Path(__file__).parents[1] / _FOLDERS[package] / "requirements.txt"
        wanted = requirements.read_text(encoding="utf-8").split()
        command = pip_install(*wanted)
        raise InputError(f"{purpose} needs {package.title()}, which is not installed. Run: {command}")
