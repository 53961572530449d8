"""What is fixed when a model is loaded: where and how it runs."""

from dataclasses import dataclass
from pathlib import Path

from hydit.errors import require_choice

MODES = ("auto", "torch", "fa", "trt")
PRECISIONS = ("fp16", "bf16", "fp32")
ATTENTIONS = ("auto", "engine", "split")
NOISE_SCHEDULES = ("scaled_linear", "linear", "squaredcos_cap_v2")
PREDICTIONS = ("v_prediction", "epsilon", "sample")
DEFAULT_ENGINE_DIR = Path("ckpts/engines")


@dataclass(frozen=True, kw_only=True)
class Settings:
    mode: str = "auto"
    device: str | None = None
    """None is the GPU if there is one."""
    precision: str | None = None
    """None is fp16 on a GPU and fp32 on the CPU."""
    engine_dir: str | Path = DEFAULT_ENGINE_DIR
    attention: str = "auto"
    """In trt mode: self-attention inside the block's engine, split out between two engines, or the faster way."""

    def __post_init__(self) -> None:
        require_choice("the mode", self.mode, MODES)
        require_choice("attention", self.attention, ATTENTIONS)
        if self.precision is not None:
            require_choice("precision", self.precision, PRECISIONS)
