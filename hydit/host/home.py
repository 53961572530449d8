"""The folder for weights, adapters and engines."""

import os
from pathlib import Path

HOME_VARIABLE = "HYDIT_HOME"
LOCAL_HOME = Path("ckpts")


def home() -> Path:
    """$HYDIT_HOME, or else ./ckpts where that exists, or else one folder for the user."""
    if os.environ.get(HOME_VARIABLE):
        return Path(os.environ[HOME_VARIABLE]).expanduser()
    if LOCAL_HOME.is_dir():
        return LOCAL_HOME
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data) / "hydit"


def default_engine_dir() -> Path:
    return home() / "engines"
