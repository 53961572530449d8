"""HunyuanDiT's own attention kernel for Hopper GPUs."""

HEAD_DIM = 88
