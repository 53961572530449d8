"""HunyuanDiT's own attention kernel for Hopper GPUs, which beats PyTorch's kernels there."""

HEAD_DIM = 88
