"""hydit's own attention kernel for Hopper GPUs, and the headers and loader that a family's own kernel may use too."""

HEAD_DIM = 128
CUBINS = "cubins"
"""The folder of compiled kernels within the engine folder."""
