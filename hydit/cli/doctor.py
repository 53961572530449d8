"""Check the GPU, the libraries, the weights and the engines, and say how to mend each fault."""

import argparse

from hydit.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_engine_dir(parser)


def run(options: argparse.Namespace) -> int:
    from hydit.tools.doctor import FAULT, examine

    faults = 0
    for finding in examine(lambda: shared.model_files(options, fetch=False), options.engine_dir):
        print(finding, flush=True)
        if finding.level == FAULT:
            faults += 1
    return int(faults > 0)
