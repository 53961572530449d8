"""hydit's own attention kernels for Hopper GPUs, which `fa` and `trt` share."""

from hydit.host.installation import source_digest

HEAD_SIZE = 88
MASKED_HEAD_SIZE = 128
CUBINS = "cubins"
"""Their folder within the engine folder."""


def kernel_digest() -> str:
    return source_digest(__package__)
