"""The web page and its HTTP API. The same as `hydit app`; see --help."""

import sys

from hydit.cli import main
from hydit.install.activation import enter_installed_environment

if __name__ == "__main__":
    enter_installed_environment()
    sys.exit(main(["app", *sys.argv[1:]]))
