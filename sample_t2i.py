"""Make pictures from a prompt. The same as `hydit sample`; see --help."""

import sys

from hydit.cli import run_program
from hydit.install.activation import enter_installed_environment

if __name__ == "__main__":
    enter_installed_environment()
    run_program(["sample", *sys.argv[1:]])
