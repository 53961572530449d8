"""A released home of these names. They are defined in `hydit.integrations.diffusers`."""

from hydit.integrations.diffusers import Transformer, accelerate, load_transformer

__all__ = ["Transformer", "accelerate", "load_transformer"]
