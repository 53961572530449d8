"""The `parameters` text that AUTOMATIC1111 writes into its pictures, and that galleries and other tools read."""

import json
import re
from collections.abc import Mapping
from typing import Any

SAMPLER_NAMES = {
    "ddpm": "DDPM",
    "ddim": "DDIM",
    "dpmms": "DPM++ 2M",
    "euler": "Euler",
    "euler_a": "Euler a",
    "unipc": "UniPC",
    "dpmms_karras": "DPM++ 2M Karras",
    "euler_karras": "Euler Karras",
    "unipc_karras": "UniPC Karras",
}


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if re.search('[,:"\n]', text) else text


def parameters_text(settings: Mapping[str, Any]) -> str | None:
    """None for settings that are not those of a generated picture."""
    try:
        request = settings["request"]
        height, width = request["size"]
        facts = {
            "Steps": request["steps"],
            "Sampler": SAMPLER_NAMES[request["sampler"]],
            "CFG scale": f"{request['guidance']:g}",
            "Seed": request["seed"],
            "Size": f"{width}x{height}",
            "Model": settings["model"],
        }
        if "image" in settings["pictures_used"]:
            facts["Denoising strength"] = settings["pictures_used"]["image"]["strength"]
        facts["Version"] = f"hydit {settings['hydit']}"
        lines = [request["prompt"] + "".join(f" <lora:{name}:{strength:g}>" for name, strength in request["loras"])]
        if request["negative"]:
            lines.append(f"Negative prompt: {request['negative']}")
    except (KeyError, TypeError, ValueError):
        return None
    lines.append(", ".join(f"{name}: {_quoted(value)}" for name, value in facts.items()))
    return "\n".join(lines)
