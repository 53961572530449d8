"""Joining a Ray cluster, or starting one that stays on this machine."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydit.errors import InputError, first_line

# Without the second, Ray listens on the machine's outer address, which it finds by aiming a socket at 8.8.8.8.
LOOPBACK_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def _home_at(folder: str) -> Iterator[None]:
    before = os.environ.get("HOME")
    os.environ["HOME"] = folder
    try:
        yield
    finally:
        if before is None:
            del os.environ["HOME"]
        else:
            os.environ["HOME"] = before


@contextmanager
def cluster(address: str | None, workers: int) -> Iterator[None]:
    # Ray reads its variables as it is imported. Under `uv run` it would upload the working folder, weights and all.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if address is None:
        # Left alone, it would keep its token in a home that workers do not share.
        os.environ.update(LOOPBACK_ONLY, RAY_AUTH_TOKEN=secrets.token_hex())
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with tempfile.TemporaryDirectory() as home:
        try:
            if address:
                ray.init(address, **quiet)
            else:
                # Even with statistics off, Ray asks the clouds' metadata addresses where it is, unless this file says.
                (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
                for_workers = {"env_vars": {"HOME": str(Path.home())}}
                cpus = max(workers, len(os.sched_getaffinity(0)))
                with _home_at(home):
                    ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=for_workers, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            remedy = f"check --ray-address {address}" if address else "drop --workers"
            raise InputError(f"Ray cannot be reached ({first_line(error)}); {remedy}") from error
        try:
            yield
        finally:
            ray.shutdown()
