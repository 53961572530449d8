"""A released home of these names. They are defined in `hydit.components.rewriting`."""

from hydit.components.rewriting import DEFAULT_REWRITER, MAX_TOKENS, enhance

__all__ = ["DEFAULT_REWRITER", "MAX_TOKENS", "enhance"]
