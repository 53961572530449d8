"""The settings that a picture carries for other tools, and in JPEG and WebP.

Galleries read AUTOMATIC1111's `parameters` text. In a lossy file it is EXIF's user comment, and hydit's own are in XMP.
"""

import io
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from html import escape, unescape
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from hydit.errors import InputError
from hydit.pictures.colour import flattened

SAMPLER_NAMES = {
    "ddpm": "DDPM",
    "ddim": "DDIM",
    "dpmms": "DPM++ 2M",
    "euler": "Euler",
    "euler_a": "Euler a",
    "res_multistep": "Res Multistep",
    "unipc": "UniPC",
    "dpmms_karras": "DPM++ 2M Karras",
    "euler_karras": "Euler Karras",
    "unipc_karras": "UniPC Karras",
}
_SUFFIX = re.compile(r"\.(safetensors|sft|pt|bin|gguf)$", re.IGNORECASE)


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if re.search('[,:"\n]', text) else text


def parameters_text(settings: Mapping[str, Any]) -> str | None:
    """Return None for settings that are not those of a generated picture."""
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
        if request.get("spacing") == "beta":
            facts["Schedule type"] = "Beta"
        if "shift" in settings:
            facts["Shift"] = f"{settings['shift']:.4g}"
        if "image" in settings["pictures_used"]:
            facts["Denoising strength"] = settings["pictures_used"]["image"]["strength"]
        if request.get("hires"):
            facts |= {"Denoising strength": request["hires_strength"], "Hires upscale": f"{request['hires']:g}"}
        facts["Version"] = f"hydit {settings['hydit']}"
        tags = (f" <lora:{_SUFFIX.sub('', name)}:{strength:g}>" for name, strength in request["loras"])
        lines = [request["prompt"] + "".join(tags)]
        if request["negative"]:
            lines.append(f"Negative prompt: {request['negative']}")
    except (KeyError, TypeError, ValueError):
        return None
    lines.append(", ".join(f"{name}: {_quoted(value)}" for name, value in facts.items()))
    return "\n".join(lines)


def read_parameters(path: str | Path, key: str = "parameters") -> str | None:
    """Return the text that any program wrote into a picture, or None. A PNG may have several, each under its `key`."""
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        warnings.catch_warnings(action="ignore"),
        Image.open(path, formats=("PNG", "JPEG", "WEBP")) as image,
    ):
        if image.format == "PNG":
            return image.info.get(key)
        comment = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
        if isinstance(comment, bytes):
            return comment[8:].decode("utf-16-be" if comment.startswith(b"UNICODE") else "utf-8")
    return None


QUALITY = 95
JPEG_TEXT_LIMIT = 56_000  # Bytes of the prompts. A segment holds 65,533, and the other settings need room too.

_PACKET = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:hydit="urn:hydit"><hydit:settings>{}</hydit:settings></rdf:Description>'
    "</rdf:RDF></x:xmpmeta>"
)


def require_fits_jpeg(*texts: str | None) -> None:
    joined = "".join(filter(None, texts))
    as_xmp = escape(json.dumps(joined, ensure_ascii=False), quote=False).encode()
    size = max(len(as_xmp), len(joined.encode("utf-16-be")))
    if size > JPEG_TEXT_LIMIT:
        raise InputError(f"the prompts take {size:,} bytes, and a JPEG holds {JPEG_TEXT_LIMIT:,}; use PNG or WebP")


def encode_lossy(
    image: Image.Image, kind: str, quality: int, record: str, parameters: str | None, notice: str
) -> bytes:
    """`kind` is jpeg or webp, and `record` is the settings as JSON."""
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = notice
    if parameters:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + parameters.encode("utf-16-be")
    if kind == "jpeg" and image.mode != "RGB":
        image = flattened(image)
    xmp = _PACKET.format(escape(record, quote=False)).encode() if record else b""
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=quality, exif=exif, xmp=xmp, icc_profile=image.info.get("icc_profile"))
    return buffer.getvalue()


def xmp_record(image: Image.Image) -> str:
    """Return the record in a file's XMP, or raise KeyError."""
    match = re.search(rb"<hydit:settings>(.*?)</hydit:settings>", image.info["xmp"], re.DOTALL)
    if match is None:
        raise KeyError("hydit:settings")
    return unescape(match[1].decode())
