"""Make pictures from a prompt. The same as `hydit sample`; see --help."""

import sys
from typing import Any

from hydit.cli import run_program
from hydit.install.activation import enter_installed_environment


def inferencer() -> Any:
    """For programs that import upstream's script. See docs/upstream.md."""
    from hydit import inference

    return inference.inferencer()


if __name__ == "__main__":
    enter_installed_environment()
    run_program(["sample", *sys.argv[1:]])
