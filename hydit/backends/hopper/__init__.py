"""hydit's own attention kernel for Hopper GPUs, which `fa` and `trt` share."""
