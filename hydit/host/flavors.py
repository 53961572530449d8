"""The two TensorRT libraries: their names and versions. The installer reads this before either is there."""

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
OLDEST = {"tensorrt": (10, 8), "rtx": (1, 5)}
ADVISED = {"tensorrt": "10.15", "rtx": "1.6"}
"""Earlier TensorRT may reject large tensors or the VAE's norms. Earlier TensorRT-RTX sums linear layers in fp16."""
FLAVOR_VARIABLE = "POLYGRAPHY_USE_TENSORRT_RTX"
HOPPER = (9, 0)
RTX_ON_HOPPER = "1.5.0.114"


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
