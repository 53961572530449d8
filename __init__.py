"""ComfyUI imports this file when the repository is cloned into its custom_nodes folder. See docs/comfyui.md."""

import sys
from pathlib import Path

if "comfy" in sys.modules:
    sys.path.append(str(Path(__file__).parent))  # Last, so that it hides nothing. Engine builders inherit it.

    from hydit.integrations.comfyui.node import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
