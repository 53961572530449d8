"""What a family gives the rest of hydit. docs/architecture.md says how to add one.

A `Family` is plain data, and imports no PyTorch until it is asked for a `Checkpoint` or a `Conditioner`. The DiT itself
is a `stages.stage.DiT`, which the checkpoint makes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from hydit.catalog.configs import ModelFolder, require_unquantized
from hydit.catalog.layout import DIFFUSERS_DIT, Layout, Shapes, count_matches, has_ldm_names, read_header, tensor_names
from hydit.errors import InputError
from hydit.host.records import read_json
from hydit.host.system import command_line
from hydit.messages import Message
from hydit.request.features import Defaults, Features
from hydit.request.request import Job
from hydit.request.sizes import Size


class Adapter(NamedTuple):
    """A released adapter that `hydit download` fetches."""

    repository: str
    files: tuple[str, ...]
    folder: str
    """Where it goes, below hydit's home."""
    advice: str = ""


class SingleFile(NamedTuple):
    """One of ComfyUI's files that has been chosen by itself, with all that the user has said beside it."""

    path: Path
    models_dirs: tuple[Path, ...] = ()
    text_encoder: Path | None = None
    vae: Path | None = None
    dit_only: bool = False
    release: str | None = None


class VaeKind(NamedTuple):
    class_name: str
    """Its class in diffusers."""
    channels: int
    has_engine: bool
    """Whether the backends have an engine and kernels for its decoder."""
    decode_values: int = 1160
    encode_values: int = 1100
    """These two are its measured peaks on a GPU, in numbers for each pixel. The encoder's are in float32."""
    decoder_class: str = "hydit.components.vae:VaeDecoder"
    """What wraps it, as "module:name"."""
    scale: int = 8
    """Pixels to a side of one latent."""
    has_shift: bool = False
    """Whether the latents of an `AutoencoderKL` go with a `shift_factor`."""
    lookalikes: tuple[str, ...] = ()
    """How ModelSpec's names begin for the models whose VAEs have the same shapes, and other latents."""
    patch: int = 1
    """The sampler's latents have a square of so many of the VAE's folded into their channels."""
    is_sampled: bool = True
    """Whether a flow starts from a sample of an input picture's latents, and not from their mean."""

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        """Return that of the sampler's latents."""
        height, width = (side // (self.scale * self.patch) for side in size)
        return self.channels * self.patch**2, height, width

    def config(self, widths: Sequence[int], layers: int, groups: int) -> dict[str, Any]:
        """Return the sizes in the config of an `AutoencoderKL` whose levels have these widths."""
        levels = len(widths)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
        sizes = {"block_out_channels": list(widths), "layers_per_block": layers, "norm_num_groups": groups}
        return {**blocks, **sizes, "latent_channels": self.channels, "sample_size": 1024}

    def config_of_shapes(self, shapes: Shapes) -> dict[str, Any]:
        """Return what the tensors of an `AutoencoderKL` tell of its config. ComfyUI's have 32 groups."""
        resnet = "encoder.down.{}.block.{}" if has_ldm_names(shapes) else "encoder.down_blocks.{}.resnets.{}"
        conv = f"{resnet}.conv1.weight"
        widths = [shapes[conv.format(level, 0)][0] for level in range(count_matches(shapes, conv.format(r"\d+", 0)))]
        return {
            "_class_name": self.class_name,
            **self.config(widths, count_matches(shapes, conv.format(0, r"\d+")), groups=math.gcd(32, *widths)),
            "latent_channels": shapes["decoder.conv_in.weight"][1],
        }


class Family(ABC):
    name: str
    licence: str
    """A notice that is shown before a download."""
    asks_for_filter = False
    """Whether that licence asks a service to filter its pictures."""
    features: Features
    defaults: Defaults
    layouts: tuple[Layout, ...]
    """The first is diffusers'."""
    encoders: Mapping[str, str]
    """For each text encoder that LoRAs reach, in a layout's order: its key in a LoRA, and its class in transformers."""
    models: Mapping[str, str]
    """Its releases' repositories, by the names that `hydit download` takes. The first is the default."""
    larger_models: tuple[str, ...] = ()
    """Those of `models` that have other sizes than the first, and so other engines."""
    adapters: Mapping[str, Adapter]
    stock_pipeline: str
    """The class in diffusers that benchmarks compare with."""
    stock_loader: str | None = None
    """What benchmarks load in its place, as "module:name"."""
    is_flow_matching: bool
    """Whether its schedule is a `FlowSchedule`, and not the `Schedule` of diffusion."""
    vae: VaeKind
    packed: Mapping[str, str]
    """For the folder of each component that ComfyUI's files may hold beside the DiT, the prefix of its tensors."""
    checkpoint_class: str
    """Its `Checkpoint`, as "module:name". That has `from_state`."""

    def checkpoint(self, state: Mapping[str, Any], source: str) -> Any:
        """Return the `Checkpoint` that these tensors make, under any naming. Raises an InputError if they make none."""
        return resolve_name(self.checkpoint_class).from_state(state, source)

    def released_checkpoint(self) -> Any:
        """Return a checkpoint with the released models' sizes and no tensors, to build engines for."""
        kind = resolve_name(self.checkpoint_class)
        return kind(kind.architecture(), {})

    def load_conditioner(self, config: Any) -> Any:
        """Return the `Conditioner` for a `ModelConfig`, on its device."""
        return self.part("conditioner").Conditioner(config)

    @abstractmethod
    def stock_arguments(self, job: Job) -> Mapping[str, Any]:
        """Return what `stock_pipeline` needs to do a job's work, beside its prompts, size, steps and count.

        None stands for one of those that it does not take.
        """

    @abstractmethod
    def folder_for_single_file(self, file: SingleFile, fetch: bool) -> Path:
        """Return a folder in diffusers' layout that stands for one of ComfyUI's files, or raise an InputError."""

    def lacks(self, file: SingleFile) -> tuple[str, ...]:
        """Name what the user has to add before this file can run. hydit fetches whatever else it needs."""
        return ()

    def possible_releases(self, file: SingleFile) -> Sequence[str]:
        """Return those of `models` that this file may be, if they are sampled differently."""
        return ()

    def require_configs(self, files: ModelFolder) -> None:
        """Refuse a model that its configs alone rule out. Its weights need not be there."""
        self.schedule_of(files)
        config = files.root / DIFFUSERS_DIT / "config.json"
        if files.own_dit and config.is_file():
            resolve_name(self.checkpoint_class).require_config(read_json(config), config)
        for folder in (*files.layout.encoders, files.layout.vae):
            if folder not in files.layout.without_weights:
                require_unquantized(files.root / folder)

    def require_runnable(self, dit: Path) -> None:
        """Refuse a lone DiT that has the family's tensors, and says that it is a variant which hydit lacks."""
        return

    def reference_tokens(self, job: Job, defaults: Defaults) -> int:
        """Return the length of the stream that the job's pictures to edit make in each step, if they make one."""
        return 0

    def prefix_tokens(self, job: Job) -> int:
        """Return about the most tokens of one of the job's prompts, if its DiT's `prompt_memory` goes by that."""
        return 0

    def packed_in(self, path: Path) -> dict[str, str]:
        """Return the entries of `packed` that this file holds."""
        names = tensor_names(path)
        return {folder: start for folder, start in self.packed.items() if any(one.startswith(start) for one in names)}

    def require_component(self, folder: str, path: Path) -> None:
        """Refuse a file for this folder of a model that says it is another model's, though its shapes may fit."""
        stated = read_header(path).metadata.get("modelspec.architecture", "")
        if folder == self.layouts[0].vae and stated.lower().startswith(self.vae.lookalikes):
            raise InputError(
                "{path} says that it is of {stated!r:.60}, and {family} takes another VAE; give its own",
                path=path,
                stated=stated,
                family=self.name,
            )

    def require_release(self, files: ModelFolder) -> None:
        """Refuse a lone DiT that says it is of another release than the model that gives it its defaults."""
        return

    def schedule_of(self, files: ModelFolder) -> Mapping[str, Any]:
        """Return the fields of its schedule that one of its models' configs state."""
        return files.scheduler_config(self.is_flow_matching).schedule

    def features_of(self, files: ModelFolder) -> Features:
        """Return those of its features that one of its models has."""
        return self.features

    def defaults_of(self, files: ModelFolder) -> Defaults:
        """Return the defaults of one of its models, before that model's card and scheduler have their say."""
        return self.defaults

    def how_to_fetch(self, files: ModelFolder, missing: Sequence[Path]) -> str:
        """Return advice for a folder of the user's that lacks these files."""
        if not files.card.repository:
            return Message("Fetch them from where this folder came.")
        command = f"hydit download {files.card.repository} --to {command_line(files.root)}"
        return Message("Get them with: {command}", command=command)

    def part(self, name: str) -> Any:
        """Import a module of its folder, which needs PyTorch or more.

        Those are `conditioner`, `diffusers_models`, `comfyui` and `random_model`.
        """
        return import_module(f"{type(self).__module__}.{name}")

    def __reduce__(self) -> str:
        return "FAMILY"  # It is pickled by its name, so that a worker has the same one.
