"""hydit inside diffusers' HunyuanDiT pipelines."""

from hydit.integrations.diffusers.pipeline import accelerate, unaccelerate
from hydit.integrations.diffusers.transformer import Transformer, load_transformer

__all__ = ["Transformer", "accelerate", "load_transformer", "unaccelerate"]
