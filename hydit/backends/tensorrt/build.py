"""From a DiT's outline to plans in the engine folder, through Polygraphy."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.library import load_library, reporting
from hydit.backends.tensorrt.profiles import Ranges
from hydit.backends.tensorrt.recipes import graph_digest
from hydit.backends.tensorrt.signature import Signature
from hydit.backends.tensorrt.store import Recipe, Store, digest
from hydit.devices import DTYPES
from hydit.errors import InputError
from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.eight_bit import FORMATS
from hydit.model.layers import Weights
from hydit.model.stages import BEFORE_ATTENTION, SECOND_HALVES, Stage

log = logging.getLogger(__name__)

TURING = (7, 5)


def stage_signatures(stage: Stage, arch: Architecture, weights: Weights, attention: str) -> list[Signature]:
    parts = [stage]
    if stage in SECOND_HALVES:
        halves = [BEFORE_ATTENTION, SECOND_HALVES[stage]]
        parts = {"engine": parts, "split": halves, "auto": parts + halves}[attention]
    return [Signature.of(part, arch, weights) for part in parts]


def signatures(dit: DiT, attention: str = "auto") -> list[Signature]:
    """One for each engine that a step of `dit` may call."""
    found = (one for stage, weights in dit.calls() for one in stage_signatures(stage, dit.arch, weights, attention))
    return list(dict.fromkeys(found))


class Builder:
    """`device` is None on a host with no GPU, where only TensorRT-RTX can build."""

    def __init__(self, folder: Path, device: torch.device | None) -> None:
        self.library = load_library()
        self.store = Store(folder)
        self.device = device
        capability = torch.cuda.get_device_capability(device) if device else None
        # RTX's default target leaves Turing out. Elsewhere it is kept: naming the GPU made slower engines.
        self._turing = capability == TURING
        if self.library.is_rtx:
            self.target = "Turing" if self._turing else "Ampere and later"
        elif capability:
            self.target = f"{torch.cuda.get_device_name(device)}, compute capability {capability[0]}.{capability[1]}"
        else:
            raise InputError(
                f"{self.library.title} builds on the GPU that will run the engines, and PyTorch sees none. "
                "TensorRT-RTX needs no GPU to build: sh trt/install.sh --flavor rtx"
            )

    def recipe(self, signature: Signature, ranges: Ranges) -> Recipe:
        types = {port.dtype for port in signature.weights}
        names = {form.dtype: form.name for form in FORMATS.values()} | {dtype: name for name, dtype in DTYPES.items()}
        return Recipe(
            stage=signature.stage.name,
            precision=next(name for dtype, name in names.items() if dtype in types),
            ports=[str(port) for port in signature.ports],
            profiles=str(ranges),
            source=signature.source,
            graph=graph_digest(),
            library=self.library.title,
            target=self.target,
            platform=self.library.platform,
        )

    def ensure(self, wanted: Iterable[tuple[Signature, Ranges]]) -> int:
        """Build what the folder lacks, and return how many engines that was."""
        lacking = [engine for engine in wanted if self.store.damage(self.recipe(*engine).name)]
        built = 0
        for number, engine in enumerate(lacking, 1):
            label = f"engine {number} of {len(lacking)}, {engine[0].stage.name}"
            built += self.store.ensure(self.recipe(*engine), partial(self._build, *engine, label))
        return built

    def _build(self, signature: Signature, ranges: Ranges, label: str) -> bytes:
        log.info("Building %s ...", label)
        start = time.perf_counter()
        plan = self.build(signature, ranges)
        log.info("  %.1f MB in %.1f s", len(plan) / 1e6, time.perf_counter() - start)
        return plan

    def build(self, signature: Signature, ranges: Ranges) -> bytes:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
        from polygraphy.backend.trt import CreateConfig, EngineBytesFromNetwork, NetworkFromOnnxBytes, Profile

        profiles = []
        for triple in ranges.triples():
            profiles.append(profile := Profile())
            for port in signature.inputs + signature.weights:
                profile.add(port.name, *map(port.at, triple))
        timings = None
        if self.library.is_rtx:
            config = CreateConfigRTX(profiles=profiles, compute_capabilities=[TURING] if self._turing else None)
        else:
            timings = self.store.folder / f"timing-{digest(self.library.title + self.target)[:12]}.cache"
            config = CreateConfig(profiles=profiles, load_timing_cache=str(timings) if timings.exists() else None)
        network = NetworkFromOnnxBytes(export(signature), strongly_typed=True)
        failure = f"{self.library.title} could not build the {signature.stage.name} engine"
        with reporting(failure), torch.cuda.device(self.device or -1):
            return bytes(EngineBytesFromNetwork(network, config, save_timing_cache=timings and str(timings))())
