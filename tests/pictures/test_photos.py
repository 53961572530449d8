"""Pictures as people have them, image to image, and inpainting."""

import copy
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from adapter_files import photo
from PIL import Image, ImageCms, ImageDraw
from support import QUICK, hydit, pixels

from demo.captions import COLOURS, Scene, english
from demo.checker import read_scene
from hydit import InputError, Request
from hydit.families.hunyuandit import DEFAULTS
from hydit.pictures.fitting import fitted
from hydit.pictures.reading import read_mask, read_photo, register_formats
from hydit.request.table import DIFFUSION_SAMPLERS

CLEAN = photo(96, 144)


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.rotate(90, expand=True).save(path, exif=exif, quality=98, subsampling=0)


def sideways_heic(path):
    register_formats()
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.rotate(90, expand=True).save(path, exif=exif.tobytes(), quality=-1, chroma=444)


def sixteen_bits(path):
    Image.fromarray(np.asarray(CLEAN.convert("L")).astype(np.uint16) * 257).save(path)


@pytest.mark.parametrize(
    ("name", "save", "grey"),
    [
        ("turned.JPG", sideways, False),
        ("turned.webp", lambda path: CLEAN.save(path, lossless=True), False),
        ("phone.HEIC", sideways_heic, False),
        ("browser.avif", lambda path: CLEAN.save(path, quality=100, subsampling="4:4:4"), False),
        (
            "depth.jpg",
            lambda path: CLEAN.save(path, "MPO", save_all=True, append_images=[photo(9, 9)], quality=98, subsampling=0),
            False,
        ),
        ("print.jpg", lambda path: CLEAN.convert("CMYK").save(path, quality=98), False),
        ("palette.png", lambda path: CLEAN.quantize(64).save(path), False),
        ("palette.gif", lambda path: CLEAN.quantize(64).save(path), False),
        ("scan.tif", lambda path: CLEAN.save(path), False),
        ("alpha.png", lambda path: CLEAN.convert("RGBA").save(path), False),
        ("misnamed.png", lambda path: CLEAN.save(path, "BMP"), False),
        ("grey.png", lambda path: CLEAN.convert("LA").save(path), True),
        ("deep.png", sixteen_bits, True),
        ("deep.tif", sixteen_bits, True),
    ],
)
def test_each_form_gives_the_clean_picture(name, save, grey):
    save(name)
    expected = CLEAN.convert("L").convert("RGB") if grey else CLEAN
    once = read_photo(name, "it")
    assert abs(pixels(once) - pixels(expected)).mean() < 1
    assert (pixels(read_photo(copy.deepcopy(once), "it")) == pixels(once)).all()


def test_transparency_shows_white():
    assert read_photo(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "it").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_truncated_file_is_refused(kind, capsys):
    register_formats()
    buffer = io.BytesIO()
    CLEAN.save(buffer, kind)
    Path("half").write_bytes(buffer.getvalue()[: buffer.tell() // 2])
    assert hydit("sample", "--image", "half") == 2
    assert "the image, half," in capsys.readouterr().err
    assert not Path("ckpts").exists()


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    buffer = io.BytesIO()
    CLEAN.save(buffer, "PNG")
    data = bytearray(buffer.getvalue())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(InputError, match="limit of 150,000,000 pixels"):
        read_photo("huge.png", "it")


def test_fits():
    wide = Image.new("RGB", (400, 100), "red")
    wide.paste("blue", (150, 0, 250, 100))
    corners = {fit: fitted(wide, (64, 64), fit).getpixel((4, 4)) for fit in ("resize", "crop", "pad")}
    assert corners == {"resize": (255, 0, 0), "crop": (0, 0, 255), "pad": (0, 0, 0)}
    assert {fitted(Image.new("RGB", (9000, 1)), (256, 272), fit).size for fit in corners} == {(272, 256)}


def test_the_size_follows_the_picture():
    shapes = {(1024, 768): (1024, 768), (3000, 4000): (880, 1184), (1, 1): (1024, 1024), (1, 9000): (256, 2048)}
    assert {shape: DEFAULTS.size_like(*shape) for shape in shapes} == shapes


def boxed(mode, outside, inside, size=CLEAN.size):
    mask = Image.new(mode, size, outside)
    mask.paste(inside, (size[0] // 2, size[1] // 2, *size))
    return mask


def test_masks_as_editors_save_them():
    masks = [
        boxed("1", 0, 1),
        boxed("RGB", "black", "white", (288, 192)),
        boxed("RGBA", (0, 0, 0, 255), (0, 0, 0, 0)),
        boxed("RGBA", (200, 90, 40, 255), (200, 90, 40, 0)),
        boxed("RGBA", (0, 0, 0, 0), (255, 255, 255, 255)),
    ]
    assert [read_mask(mask, CLEAN) == boxed("L", 0, 255) for mask in masks] == [True] * len(masks)
    for mask, message in ((Image.new("L", CLEAN.size), "all black"), (Image.new("L", (9, 9), 255), "one shape")):
        with pytest.raises(InputError, match=message):
            read_mask(mask, CLEAN)


@pytest.fixture(scope="module")
def start(demo):
    return demo("a red circle on a blue background", steps=8).pictures[0].image


@pytest.mark.parametrize("sampler", DIFFUSION_SAMPLERS)
def test_strength_sets_the_steps_and_the_noise(sampler, demo, start):
    done = []
    request = Request(
        "a red circle on a blue background", image=start, strength=0.25, steps=12, sampler=sampler, seed=1
    )
    made = demo.generate(request, lambda step, total: done.append(total)).pictures[0].image
    assert done == [3, 3, 3]
    assert abs(pixels(made) - pixels(start)).mean() < 6


def test_full_strength_is_text_to_image(pipeline):
    assert torch.equal(pipeline("a", image=CLEAN, strength=1, **QUICK).latents, pipeline("a", **QUICK).latents)


@pytest.mark.parametrize("sampler", DIFFUSION_SAMPLERS)
def test_a_strength_that_rounds_to_every_step_still_uses_the_picture(sampler, pipeline):
    options = {**QUICK, "sampler": sampler}
    assert not torch.equal(
        pipeline("a", image=CLEAN, strength=0.8, **options).latents, pipeline("a", **options).latents
    )


def test_an_inpainted_photo_is_saved_with_its_pixels_and_colour_profile(pipeline):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    CLEAN.save("photo.png", icc_profile=profile)
    (made,) = pipeline("a", image="photo.png", mask=Image.new("L", CLEAN.size, 99), steps=1).pictures
    with Image.open(made.save("out")) as saved:
        assert (pixels(saved) == pixels(made.image)).all()
        assert saved.info["icc_profile"] == profile


def centre(image):
    colours = pixels(image)
    return np.argwhere(abs(colours - np.median(colours, axis=(0, 1))).sum(axis=2) > 120).mean(axis=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [("an orange square on the right", Scene(1, 1, 6)), ("a small red square at the top", Scene(1, 5, 7))],
)
@pytest.mark.slow
def test_the_place_stays_and_the_colour_follows_the_prompt(before, after, demo):
    start = demo(f"{before} on a {list(COLOURS)[after.background]} background").pictures[0].image
    made = demo(english(after), image=start, strength=0.5, seed=7).pictures[0].image
    assert read_scene(start).colour != after.colour
    assert read_scene(made) == after
    assert abs(centre(made) - centre(start)).max() < 8 < abs(centre(start) - 128).max() / 3


@pytest.mark.slow
def test_inpainting_paints_the_mask_and_nothing_else(demo):
    start = demo("a small red square on the left on a black background").pictures[0].image.resize((301, 301))
    mask = Image.new("L", start.size)
    ImageDraw.Draw(mask).rectangle((0, 0, 170, 300), 255)
    start.save("start.png")
    mask.save("mask.png")
    prompt = "a small yellow star on the left on a black background"
    assert hydit("sample", "--demo", "--prompt", prompt, "--image", "start.png", "--mask", "mask.png") == 0
    made = Image.open("results/0.png")
    assert (pixels(made) == pixels(start))[:, 173:].all()  # The soft edge is 2 pixels wide here.
    assert read_scene(made.resize((256, 256))) == Scene(3, 3, 6)


def test_inpainting_at_a_given_size_keeps_latents_and_pixels(pipeline):
    start = photo()
    mask = boxed("L", 0, 255, (256, 256))
    result = pipeline("a cat", image=start, mask=mask, soft_edge=0, images=2, **QUICK)
    assert torch.equal(result.latents[1, :, :16], pipeline.model.full_vae.encode(start)[0, :, :16])
    same = (pixels(result.pictures[1].image) == pixels(start)).all(axis=2)
    assert same[pixels(mask) == 0].all()
    assert same[pixels(mask) > 0].mean() < 0.01
