"""The web page and its HTTP API. The same as `hydit app`; see --help."""

import sys

from hydit.cli import run_program
from hydit.install.activation import enter_installed_environment

if __name__ == "__main__":
    enter_installed_environment()
    run_program(["app", *sys.argv[1:]])
