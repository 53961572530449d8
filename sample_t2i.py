"""Make pictures from a prompt. The same as `hydit sample`; see --help."""

import sys

from hydit.cli import main
from hydit.install.activation import enter_installed_environment

if __name__ == "__main__":
    enter_installed_environment()
    sys.exit(main(["sample", *sys.argv[1:]]))
