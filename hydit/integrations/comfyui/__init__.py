"""The ComfyUI node. Only `node` and `patcher` import ComfyUI."""
