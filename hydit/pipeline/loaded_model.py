"""What a pipeline will load, all that it then keeps on its device, and what of that passes to the next model."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from hydit.backends.base import Backend
from hydit.backends.choose import choose_backend, require_runnable, runnable_modes
from hydit.backends.denoiser import Denoiser
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.memory_plan import MemoryPlan, MemoryPlanner, Workload
from hydit.backends.residency import Residency, held_by, place_weights
from hydit.components.encoder_weights import EncoderWeights
from hydit.components.precision import resolve_precision, working_dtype
from hydit.components.vae import FullVae, VaeDecoder
from hydit.host.devices import synchronize
from hydit.host.hashing import hashing
from hydit.host.imports import beside_imports, import_classes, is_command_starting
from hydit.host.private_torch import triton_key_function
from hydit.host.stamps import Stamp, require_unchanged, stamps
from hydit.models.adapters import AdapterFiles, AdapterReader
from hydit.models.identity import adapter_identity, model_identity, remember_adapters
from hydit.models.locate import ModelFiles
from hydit.pipeline.workload import workload_of
from hydit.request.features import Defaults
from hydit.request.recipe import IDENTITY_FORMAT, Identity, Setup, has_int8_attention
from hydit.request.request import Job, Request
from hydit.request.settings import EIGHT_BIT_PRECISIONS, WHOLE, FlowSchedule, Preset, Schedule, Settings, find_preset
from hydit.stages.stage import Conditioning
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.lora import Updates, by_weight
from hydit.weights.naming import DIT

LARGEST_VAE = 0.5e9  # Bytes of a decoder. Its file may hold a whole model.


class ModelStamps(NamedTuple):
    dit: tuple[Stamp, ...]
    """These include that of a calibration file which the settings name."""
    components: tuple[Stamp, ...]
    """Those of the text encoders and the VAE."""
    configs: tuple[Stamp, ...]

    @classmethod
    def of(cls, files: ModelFiles, settings: Settings) -> "ModelStamps":
        parts = files.parts()
        calibration = [Path(settings.scales)] if settings.scales else []
        return cls(stamps(parts.dit + calibration), stamps(parts.text_encoders + parts.vae), stamps(parts.configs))

    @property
    def all(self) -> tuple[Stamp, ...]:
        return self.dit + self.components + self.configs


@dataclass(frozen=True)
class ModelConfig:
    files: ModelFiles
    settings: Settings
    device: torch.device
    precision: str
    preset: Preset
    checkpoint: Checkpoint
    """It is without its tensors, and tells the DiT's sizes."""
    schedule: Schedule | FlowSchedule
    schedule_overrides: Mapping[str, Any]
    defaults: Defaults
    stamps: "ModelStamps"

    @classmethod
    def resolve(
        cls, files: ModelFiles, settings: Settings, device: torch.device, schedule: Mapping[str, Any]
    ) -> "ModelConfig":
        """`schedule` overrides the fields of the model's own."""
        features = files.family.features
        require_runnable(settings.mode, device)
        before_reading = ModelStamps.of(files, settings)
        checkpoint = files.read_checkpoint()
        precision = resolve_precision(settings, device, features, checkpoint.stored_precision)
        config = cls(
            files=files,
            settings=settings,
            device=device,
            precision=precision,
            preset=find_preset(settings.preset, features.presets),
            checkpoint=replace(checkpoint, weights={}),
            schedule=files.schedule(checkpoint, schedule),
            schedule_overrides=schedule,
            defaults=files.defaults,
            stamps=before_reading,
        )
        config.planner.require_room()
        return config

    @cached_property
    def planner(self) -> MemoryPlanner:
        """Any calibration that is stored later leaves a few layers in 16 bits, which it does not count."""
        checkpoint = (
            self.read_checkpoint()
            if self.files.family.features.calibrates
            else self.checkpoint.quantized(self.precision)
        )
        return MemoryPlanner(replace(checkpoint, weights={}), self.dtype, self.device, self.settings)

    def workloads(self, job: Job, vae_dtype: torch.dtype, unloaded: float, graphs: bool) -> tuple[Workload, Workload]:
        """Return the job's, without tiles and with them."""
        whole, tiled = (
            workload_of(job, self.files.family, self.defaults, vae_dtype, is_tiled)._replace(
                unloaded=unloaded, wants_graphs=graphs
            )
            for is_tiled in (False, True)
        )
        return whole, tiled

    @cached_property
    def identity(self) -> Identity:
        """The digests of the files as they were stamped. Loading computes them, beside its other work."""
        identity = model_identity(self.files, self.settings.scales)
        require_unchanged(self.stamps.all)
        return identity

    @cached_property
    def is_tuned_for_other_weights(self) -> bool:
        """A preset knows its DiT by a digest of format 2, or of format 1."""
        known_as = (model_identity(self.files, version=version)["dit"] for version in (2, 1))
        return self.preset.is_tuned and self.preset.dit_digest not in known_as

    @property
    def is_outdated(self) -> bool:
        """Whether a file has changed or come since. One that has only gone leaves what is loaded as it is."""
        return not set(ModelStamps.of(self.files, self.settings).all) <= set(self.stamps.all)

    @property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.precision, self.device, self.files.family.features)

    def read_checkpoint(self) -> Checkpoint:
        """Return the checkpoint with its tensors, as it loads in this precision."""
        return self.files.read_checkpoint().quantized(self.precision, self.settings)

    def needs_calibration(self) -> bool:
        return self.precision in EIGHT_BIT_PRECISIONS and self.read_checkpoint().needs_calibration

    def setup(self, backend: str, version: int, plan: MemoryPlan) -> Setup:
        """`version` is the format of the identity."""
        is_own_format = version == IDENTITY_FORMAT
        identity = self.identity if is_own_format else model_identity(self.files, self.settings.scales, version)
        schedule = asdict(self.schedule)
        return Setup(
            self.files.name,
            backend,
            self.precision,
            schedule,
            identity,
            plan.tiled,
            plan.pieces,
            has_int8_attention(self.settings),
        )

    # Two configs with the same key can share that component.

    @property
    def encoders_key(self) -> Hashable:
        """This key serves for the VAE too."""
        return self.stamps.components, self.checkpoint.text_sizes, self.dtype

    @property
    def weights_key(self) -> Hashable:
        return self.encoders_key, self.stamps.dit, self.checkpoint.load_key, self.precision, self.files.models_dirs

    @property
    def backend_key(self) -> Hashable:
        """Presets differ in precision and in the steps that run, and neither makes another backend."""
        settings = replace(self.settings, preset="exact", precision=self.precision, max_vram=None, pieces=WHOLE)
        attention = self.files.family.features.has_int8_attention and self.settings.attention_precisions
        return settings, attention, self.defaults.sizes[0]


class Conditioner(Protocol):
    """The part of a model that runs once for a prompt: its text encoders, and whatever prepares a DiT's inputs."""

    weights: list[EncoderWeights]

    def change(self, updates: Mapping[str, Updates]) -> None:
        """Give each text encoder its own weights with these LoRAs' updates."""

    def warm_up(self) -> None:
        """Load the kernels that a first prompt will need."""

    def record_graphs(self) -> None:
        """Prepare for many prompts. It is called for each job whose steps are graphs."""

    def condition(self, job: Job, dit: Any, adapters: AdapterFiles, vae: FullVae) -> Conditioning:
        """Return a sample for each image of the negative branch, if there is one, and then for each of the prompt's."""

    def calibrate(self, config: ModelConfig, precision: str, prompts: Sequence[str], path: Path | None = None) -> Path:
        """Measure and store what this 8-bit precision needs, if the family's features say `calibrates`."""


class ActiveAdapters:
    """The adapters that are on the device, which are exactly those of the last job."""

    def __init__(self, reader: AdapterReader, loaded: LoadedDiT, conditioner: Conditioner) -> None:
        self.loaded = loaded
        self.dit = loaded.dit
        """The same object for as long as only LoRAs change, so that its graphs stay."""
        self.identity: Identity = {}
        self.attached = AdapterFiles()
        self.reader = reader
        self._conditioner = conditioner
        self._merged: AdapterFiles | None = None

    def unloaded_bytes(self, wanted: AdapterFiles) -> int:
        """Return at most what the networks that run beside the DiT will add to the GPU."""
        networks = {wanted.controlnet, wanted.ip_adapter} if self.attached != wanted._replace(loras=()) else set()
        return sum(file.size for network in networks if network for file in network.stamps)

    def use(self, wanted: AdapterFiles) -> None:
        with hashing(file.path for file in wanted.stamps):
            self._load(wanted)
        self.identity = adapter_identity(wanted)
        require_unchanged(wanted.stamps)
        remember_adapters(wanted, self.identity)

    def _load(self, wanted: AdapterFiles) -> None:
        checkpoint = self.reader.checkpoint
        controlnet = wanted.controlnet and wanted.controlnet.path
        ip_adapter = wanted.ip_adapter and wanted.ip_adapter.path
        to_merge = AdapterFiles(wanted.loras, ip_adapter=wanted.ip_adapter)
        if self._merged != to_merge:
            self._merged = None  # So that a failure half way is mended by the next job.
            updates = by_weight((self.reader.lora(file.path), strength) for file, strength in wanted.loras)
            self.loaded.change(checkpoint.read_network("ip_adapter", ip_adapter) if ip_adapter else {}, updates[DIT])
            self._conditioner.change(updates)
            self._merged = to_merge
        to_attach = wanted._replace(loras=())
        if self.attached != to_attach:
            self.dit = checkpoint.attach(self.loaded.dit, controlnet, ip_adapter)
            self.attached = to_attach


@dataclass(frozen=True)
class Reusable:
    """The components that pass from one loaded model to the next. All else is freed first."""

    conditioner: Conditioner | None = None
    vae: VaeDecoder | None = None
    full_vae: FullVae | None = None
    backends: Mapping[Hashable, Backend] = field(default_factory=dict)
    """They hold decoders, and so go with the VAE."""
    adapters: ActiveAdapters | None = None
    """They hold the DiT's weights."""
    denoiser: Denoiser | None = None
    residency: Residency | None = None
    """With it stays the last job's plan, and so do the graphs on a full card."""

    def shared_by(self, old: ModelConfig, new: ModelConfig) -> "Reusable":
        """Of components that were made for `old`, return those that suit `new` too."""
        if old.encoders_key != new.encoders_key:
            return Reusable()
        if old.weights_key != new.weights_key:
            return replace(self, adapters=None, denoiser=None, residency=None)
        if old.backend_key != new.backend_key:
            return replace(self, denoiser=None, residency=None)
        if (old.settings.max_vram, old.settings.pieces) != (new.settings.max_vram, new.settings.pieces):
            return replace(self, residency=None)
        return self


class LoadedModel:
    def __init__(self, config: ModelConfig, kept: Reusable) -> None:
        self.config = config
        files = config.files
        plan = MemoryPlan() if kept.adapters else _plan_loading(config, kept)
        is_starting = is_command_starting()
        with _early_upload(config, plan) if is_starting else nullcontext() as upload:
            load_conditioner = _load_beside_imports if is_starting else _load_conditioner
            self.conditioner: Conditioner = kept.conditioner or load_conditioner(config, plan)
            self.vae = kept.vae or VaeDecoder.load(files.vae, config.device, config.dtype, files.family.vae)
        self.full_vae = kept.full_vae or FullVae(files.vae, self.vae, config.device)
        self.adapters = kept.adapters or self._load_dit(upload.result() if upload else None, plan)
        self.residency = kept.residency or Residency(config.planner, self.adapters.loaded, self.conditioner.weights)
        self._backends = dict(kept.backends)
        if config.backend_key not in self._backends:
            usual_size = config.defaults.sizes[0]
            self._backends[config.backend_key] = choose_backend(config.settings, self.adapters.dit, usual_size)
        self.backend = self._backends[config.backend_key]
        self.denoiser = kept.denoiser or self._new_denoiser()

    def components(self) -> Reusable:
        return Reusable(
            self.conditioner, self.vae, self.full_vae, self._backends, self.adapters, self.denoiser, self.residency
        )

    def plan_for(self, job: Job) -> MemoryPlan:
        """Return the plan of memory that a job would get now."""
        return self.residency.plan_for(*self.config.workloads(job, self.vae.dtype, unloaded=0, graphs=False))

    @contextmanager
    def room_for(self, job: Job, is_only_job: bool = False) -> Iterator[MemoryPlan]:
        """Move the weights to where the job needs them. It runs within."""
        wanted = self.adapters.reader.find(job)
        graphs = self.adapters.dit.is_launch_bound or not is_only_job
        workloads = self.config.workloads(job, self.vae.dtype, self.adapters.unloaded_bytes(wanted), graphs)
        with self.residency.job(*workloads, wanted) as plan:
            self.full_vae.tiled = plan.tiled
            self.full_vae.is_short = self.residency.is_short
            self.backend.keep_free(plan.work)
            yield plan

    def use_adapters(self, job: Job) -> None:
        self.adapters.use(self.adapters.reader.find(job))
        if self.denoiser.dit is not self.adapters.dit:
            synchronize(self.config.device)  # The old one's graphs may still be running.
            self.denoiser = self._new_denoiser()
        strengths = (
            [lora.strength for lora in job.loras],
            job.control and job.control.weights,
            job.reference and job.reference.scale,
        )
        model = [self.config.identity[part] for part in ("dit", "text_encoders")]
        self.adapters.loaded.context = (*model, self.adapters.identity, strengths)

    def _load_dit(self, loaded: LoadedDiT | None, plan: MemoryPlan) -> ActiveAdapters:
        config = self.config
        self.conditioner.change({})  # It may still hold the last model's LoRAs.
        place_weights(plan, None, self.conditioner.weights)
        if loaded is None and config.needs_calibration():
            self.conditioner.calibrate(config, config.precision, config.defaults.prompts)
            torch.cuda.empty_cache()
        return ActiveAdapters(
            AdapterReader(config.files, config.checkpoint), loaded or _upload(config, plan), self.conditioner
        )

    def _new_denoiser(self) -> Denoiser:
        """Its graphs serve one DiT on one backend."""
        engine_dir = self.config.settings.engine_dir
        return self.adapters.loaded.denoiser(self.adapters.dit, self.backend, engine_dir)


def _plan_loading(config: ModelConfig, kept: Reusable) -> MemoryPlan:
    """Weights are loaded to where a usual job would want them."""
    job = Request("", sampler=config.files.family.features.samplers[0]).resolve(config.defaults, config.preset)
    vae = 0 if kept.vae else sum(path.stat().st_size for path in config.files.parts().vae)
    held = held_by(None, kept.conditioner.weights if kept.conditioner else ())
    return config.planner.plan(*config.workloads(job, config.dtype, min(vae, LARGEST_VAE), graphs=True), held)


def _upload(config: ModelConfig, plan: MemoryPlan) -> LoadedDiT:
    """The thread that loads the model holds its `device_guard`, so another one here would wait for ever."""
    checkpoint = config.read_checkpoint()
    with torch.cuda.device(config.device if config.device.type == "cuda" else -1):
        loaded = LoadedDiT(checkpoint, config.device, config.dtype, plan.placement)
        torch.cuda.empty_cache()
    return loaded


def _early_upload(config: ModelConfig, plan: MemoryPlan) -> AbstractContextManager[Future[LoadedDiT] | None]:
    """Send the DiT to the device while the libraries import, unless it has yet to be calibrated."""
    return nullcontext() if config.needs_calibration() else beside_imports(partial(_upload, config, plan))


def _load_conditioner(config: ModelConfig, plan: MemoryPlan) -> Conditioner:
    conditioner = config.files.family.load_conditioner(config)
    place_weights(plan, None, conditioner.weights)
    return conditioner


def _load_beside_imports(config: ModelConfig, plan: MemoryPlan) -> Conditioner:
    """Triton hashes its own library while transformers imports, and the encoders warm up while diffusers does."""
    family = config.files.family
    with ExitStack() as stack:
        if config.settings.mode in ("fa", "auto") and "fa" in runnable_modes(config.device):
            with suppress(Exception):  # A broken Triton is reported when the backend is made.
                stack.enter_context(beside_imports(triton_key_function()))
        import_classes("transformers", *family.encoders.values())
        conditioner = _load_conditioner(config, plan)
    is_resident = all(one.is_on_gpu for one in conditioner.weights)
    with beside_imports(conditioner.warm_up) if is_resident else nullcontext():
        import_classes("diffusers", family.vae.class_name)
    return conditioner
