"""The ComfyUI node. Only `node` imports ComfyUI."""
