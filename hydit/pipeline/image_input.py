"""A picture to start from, the part of it that must stay, and the second pass that refines one at a larger size."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.components.vae import FullVae
from hydit.pictures.colour import flattened, in_colours_of
from hydit.pictures.fitting import centre_of, extended, fitted, softened
from hydit.request.features import Defaults
from hydit.request.request import Job
from hydit.request.sizes import MAX_DERIVED_SIDE, Size
from hydit.sampling.loop import InitImage


def _canvas(job: Job) -> tuple[Image.Image, Image.Image | None]:
    assert job.image is not None
    return extended(job.image, job.mask, job.outpaint) if job.outpaint else (job.image, job.mask)


def _pictures(job: Job) -> tuple[Image.Image, Image.Image | None]:
    """Return the picture and any mask in the job's size. Padding counts as masked, so that it is painted in."""
    canvas, mask = _canvas(job)
    image = fitted(canvas, job.size, job.fit)
    image.info = dict(canvas.info)  # Padding would drop its colour profile.
    return image, fitted(mask, job.size, job.fit, padding="white") if mask else None


def encode_init_image(job: Job, full_vae: FullVae, noise: Tensor | None) -> InitImage | None:
    """With `noise`, the latents are a sample for each of its rows."""
    if job.image is None:
        return None
    image, mask = _pictures(job)
    latents = full_vae.encode(flattened(image), noise)
    if mask is None:
        return InitImage(latents, None)
    masked = F.max_pool2d(torch.from_numpy(np.array(mask)).float()[None], job.size[0] // latents.shape[2])
    return InitImage(latents, (masked == 0).to(latents.device))


def paste_back(job: Job, generated: Image.Image) -> Image.Image:
    """The VAE alters every pixel a little, so those past the mask's soft edge are taken from the user's picture."""
    if not job.keeps_pixels:
        return generated
    image, mask = _pictures(job) if job.size_asked else _canvas(job)
    assert mask is not None
    edge = job.edge_width
    box = mask.getbbox()
    result = image.copy()
    if box:  # Only that part is scaled up, since the whole may be very large.
        left, top = (max(side - edge, 0) for side in box[:2])
        right, bottom = (min(side + edge, limit) for side, limit in zip(box[2:], mask.size, strict=True))
        box = (left, top, right, bottom)
        across = generated.width / image.width
        down = generated.height / image.height
        source = (left * across, top * down, min(right * across, generated.width), min(bottom * down, generated.height))
        patch = in_colours_of(image, generated if image.mode == generated.mode else flattened(generated)).resize(
            (right - left, bottom - top), Image.Resampling.LANCZOS, source
        )
        result.paste(patch, box, softened(mask.crop(box), edge))
    return result


def cropped(job: Job) -> Job:
    """Return the job that inpaints the crop of one with `only_masked`, and any other job as it is."""
    if job.crop is None:
        return job
    assert job.image is not None and job.mask is not None
    box = job.crop
    photo = job.image.size

    def part_of(picture: Any) -> Image.Image:
        return picture.resize(photo, Image.Resampling.LANCZOS).crop(box)

    return replace(
        job,
        image=job.image.crop(box),
        mask=job.mask.crop(box),
        edit=(*map(part_of, job.edit[:1]), *job.edit[1:]),
        control=job.control and replace(job.control, image=part_of(job.control.image)),
        fit="resize",
        soft_edge=job.edge_width,
        size_asked=False,
        only_masked=False,
        crop=None,
    )


def laid_back(job: Job, drawn: Image.Image) -> Image.Image:
    """Return the whole picture, given that of the `cropped` job."""
    if job.crop is None:
        return drawn
    assert job.image is not None
    whole = job.image.copy()
    whole.paste(drawn, job.crop)
    return whole


def trimmed(job: Job, drawn: Image.Image) -> Image.Image:
    """Return the picture without what was added round the one that it is an edit of."""
    return centre_of(drawn, job.trim) if job.trim else drawn


MAX_OUTLINE = 0.5
COLOUR_CELL = 32  # Pixels.


class Refinement(NamedTuple):
    job: Job
    """What the DiT is asked for. Its size is that of a tile."""
    size: Size
    """The size that is denoised: the final one, on the model's grid, and no smaller than a tile."""
    outline: float
    """See `InitImage.outline`. The frequencies that the draft has stay, or each tile would draw the subject again."""

    @classmethod
    def of(cls, job: Job, defaults: Defaults, tiled: bool) -> "Refinement":
        """Past the model's range, or in a job that is `tiled`, tiles have the draft's size, and so build nothing."""
        scale = max(1.0, *(own / final for own, final in zip(job.size, job.final_size, strict=True)))
        height, width = (defaults.step * round(scale * side / defaults.step) for side in job.final_size)
        is_whole = not (tiled or defaults.is_far((height, width)) or max(height, width) > MAX_DERIVED_SIDE)
        from_text = replace(job, image=None, mask=None, outpaint=None, control=None, hires=None, only_masked=False)
        if job.edit and not is_whole:  # A tile matches no picture to edit, and without those an instruction misleads.
            from_text = replace(from_text, edit=(), prompt="")
        tile = (height, width) if is_whole else job.size
        second = replace(from_text, size=tile, strength=job.hires_strength, cache_interval=1, evaluations=None)
        draft_height = job.final_size[0] / (job.hires or 1)
        return cls(second, (height, width), min(draft_height / height, MAX_OUTLINE))

    @property
    def is_tiled(self) -> bool:
        return self.size != self.job.size

    def enlarged(self, draft: Image.Image, fit: str) -> Image.Image:
        return fitted(flattened(draft), self.size, fit)


def _with_colours_of(draft: Image.Image, refined: Image.Image) -> Image.Image:
    """A VAE norms each tile by itself, which tints them. This takes the colour of every broad area from the draft."""
    import cv2

    cells = (refined.width // COLOUR_CELL, refined.height // COLOUR_CELL)
    wanted, given = (np.asarray(image.resize(cells, Image.Resampling.BOX), np.int16) for image in (draft, refined))
    tint = cv2.resize(wanted - given, refined.size, interpolation=cv2.INTER_CUBIC)
    return Image.fromarray((np.asarray(refined) + tint).clip(0, 255).astype(np.uint8))


def finished(job: Job, refined: Image.Image, enlarged: Image.Image, draft: Image.Image) -> Image.Image:
    """Return a refined picture in the job's final size, with the colours and the transparency of its draft."""
    import cv2

    picture = _with_colours_of(enlarged, flattened(refined))
    if draft.mode != "RGBA":
        return picture.resize(job.final_size[::-1], Image.Resampling.LANCZOS)
    # The model saw the draft on white. So only what it added goes onto the draft's own colours.
    detail = np.asarray(picture, np.int16) - np.asarray(enlarged)
    detail = cv2.resize(detail, job.final_size[::-1], interpolation=cv2.INTER_LANCZOS4)
    pixels = np.array(fitted(draft, job.final_size, job.fit if job.only_enlarges else "resize"))
    pixels[..., :3] = (pixels[..., :3] + detail).clip(0, 255)
    return Image.fromarray(pixels)


MEANT_ALPHA = 224
MEANT_ALPHA_IN_TILES = 176
"""Qwen-Image 2.1's VAE lets an opaque picture's alpha fall to 252, and where small tiles meet, to 181."""
STRAY_SHARE = 0.001


def settled_alpha(image: Image.Image, background: str, tiled: bool) -> Image.Image:
    """Return a decoded picture without its alpha channel, unless the model meant some of it to be transparent."""
    if image.mode == "RGB" or background == "transparent":
        return image
    meant = sum(image.getchannel("A").histogram()[: MEANT_ALPHA_IN_TILES if tiled else MEANT_ALPHA])
    return image if meant > STRAY_SHARE * image.width * image.height else image.convert("RGB")
