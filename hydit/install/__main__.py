"""Install hydit and the TensorRT that fits this machine, into the active environment or else into .venv."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

from hydit.errors import HyditError, InputError
from hydit.host.gpu import TITLES, find_gpu
from hydit.install.activation import ACTIVATE, ROOT, write_scripts
from hydit.install.choice import Asset, Choice, Torch, choose, unpack, usable_assets, usual_flavor

DEFAULT_ASSETS = ROOT / "ckpts/t2i/model_trt"
BUILD_BACKEND = "setuptools>=70.1"


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin/python"

    def create(self) -> None:
        if not (self.folder / "bin/pip").exists() and not self._has("pip"):
            print(f"Setting up {self.folder}")
            module = ["ensurepip"] if self.python.exists() else ["venv", str(self.folder)]
            command = [sys.executable, "-m", *module]
            if subprocess.run(command, check=False).returncode:
                raise InputError(f"cannot set up {self.folder}. On Debian and Ubuntu, install python3-venv")

    def _has(self, module: str) -> bool:
        return self.python.exists() and not self._ask(f"import {module}").returncode

    def _ask(self, code: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.python, "-c", code], capture_output=True, text=True, check=False)

    def torch(self) -> Torch | None:
        if not self.python.exists():
            return None
        reply = self._ask("import torch, importlib.metadata as m; print(m.version('torch'), torch.version.cuda)")
        if "No module named 'torch'" in reply.stderr:
            return None
        if reply.returncode:
            raise InputError(f"the installed PyTorch does not load: {reply.stderr.splitlines()[-1]}. Mend or remove it")
        version, cuda = reply.stdout.split()[-2:]
        return Torch(version, None if cuda == "None" else int(cuda.split(".")[0]))

    def pip(self, *arguments: str | Path, quiet: bool = False) -> bool:
        # Our own PYTHONPATH would show pip the checkout as if it were installed.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
        return not subprocess.run(command, env=variables, capture_output=quiet, check=False).returncode


def _install_hydit(environment: Environment, choice: Choice, folder: Path | None) -> None:
    needs: list[str | Path] = [
        choice.torch,
        BUILD_BACKEND,
        "-r",
        ROOT / "requirements.txt",
        "-r",
        ROOT / "trt/requirements.txt",
    ]
    links = ["--find-links", str(folder)] if folder else []
    if not environment.pip("--no-index", *links, *needs, quiet=True):
        print("Fetching Python packages" + (f" that {folder} lacks" if folder else ""), flush=True)
        if not environment.pip(*links, *needs):
            raise HyditError(
                "pip could not install hydit's requirements; see above. docs/install.md covers offline hosts"
            )
    if not environment.pip("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--editable", ROOT):
        raise HyditError("pip could not install hydit itself; see above")


def _install_tensorrt(environment: Environment, choice: Choice, asset: Asset | None) -> Path | None:
    """Install TensorRT, and return the folder of shared libraries if the loader has to be told of one."""
    if asset is None:
        if not environment.pip(choice.tensorrt, choice.torch):
            other = "--flavor rtx installs TensorRT-RTX instead" if choice.flavor == "tensorrt" else "check the network"
            raise HyditError(f"{choice.tensorrt} could not be fetched; {other}, or give a folder that holds TensorRT")
        return None
    wheel, libraries = unpack(asset, environment.folder / "opt") if asset.is_archive else (None, None)
    offline = ["--no-index", "--no-build-isolation", "--find-links", str(asset.path.parent)]
    if not environment.pip(*offline, wheel or asset.requirement, choice.torch):
        raise InputError(f"pip could not install {asset.path}; its folder must also hold all that it depends on")
    return libraries


def install(options: argparse.Namespace) -> int:
    environment = Environment(options.environment)
    gpu = find_gpu()
    torch = environment.torch()
    assets = usable_assets(options.folder or DEFAULT_ASSETS, explicit=options.folder is not None)
    at_hand = {asset.flavor for asset in assets}
    default_flavor = at_hand.pop() if len(at_hand) == 1 else usual_flavor(gpu)
    choice = choose(gpu, torch, options.flavor or default_flavor)
    # With no GPU and no CUDA build of PyTorch, either CUDA major will do.
    majors = (None, choice.cuda) if gpu or (torch and torch.cuda) else (None, 12, 13)
    asset = next((asset for asset in assets if asset.flavor == choice.flavor and asset.cuda in majors), None)
    if assets and not asset:
        mismatch = f"{assets[0].path.parent} holds no {TITLES[choice.flavor]} for CUDA {choice.cuda}"
        if options.folder:
            raise InputError(f"{mismatch}. Put one there, or give no folder to download it")
        print(f"Skipped: {mismatch}.")

    print(f"System:      {platform.system()} {platform.machine()}, Python {platform.python_version()}")
    print(f"Environment: {environment.folder}")
    print(f"GPU:         {gpu or 'none; engines can be built here but not run'}")
    print(f"PyTorch:     {f'{torch.version}, left as it is' if torch else choice.torch}")
    print(f"TensorRT:    {asset.path if asset else choice.tensorrt}")
    print("".join(f"Note: {note}\n" for note in choice.notes), end="", flush=True)
    if options.dry_run:
        return 0

    environment.create()
    _install_hydit(environment, choice, asset.path.parent if asset else None)
    libraries = _install_tensorrt(environment, choice, asset)
    write_scripts(environment.folder, choice.flavor, libraries)
    print(f"Installed. For the hydit command, run: . {os.path.relpath(ACTIVATE)}", flush=True)
    return subprocess.run(["sh", "-c", '. "$0" && exec hydit doctor', ACTIVATE], check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser("sh trt/install.sh", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="install offline, from wheels or an archive"
    )
    parser.add_argument(
        "--flavor", choices=TITLES, help="default: rtx for RTX cards from Ampere on, and with no GPU, else tensorrt"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the choice and change nothing")
    parser.add_argument("--environment", type=Path, required=True, help=argparse.SUPPRESS)
    try:
        return install(parser.parse_args())
    except HyditError as error:
        return error.report()


if __name__ == "__main__":
    sys.exit(main())
