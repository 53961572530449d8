"""The DiT as pure functions of tensors: its architecture, stages and conditioning."""
