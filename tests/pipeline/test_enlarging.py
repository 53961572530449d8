"""--hires, --outpaint and the soft edge of a mask. The errors are measured on the demo model, which is trained."""

from pathlib import Path

import numpy as np
import pytest
from adapter_files import photo
from PIL import Image
from stream_models import KREA, QWEN
from support import QUICK, hydit, pixels

from hydit import InputError, Request
from hydit.pictures import read_settings
from hydit.pictures.fitting import softened
from hydit.pictures.metrics import psnr
from hydit.pipeline.image_input import Refinement, paste_back
from hydit.sampling import loop

STAR = {"prompt": "a white star at the top on a purple background", "seed": 4, "steps": 20}
DEMO = ("sample", "--demo", "--device", "cpu")


@pytest.fixture(scope="module")
def draft(demo):
    return demo(**STAR).pictures[0].image


def seam(picture):
    """The largest step in levels between neighbouring columns, averaged down the background below the star."""
    below = pixels(picture)[picture.height * 7 // 8 :]
    return abs(np.diff(below.mean(axis=0), axis=0)).max()


@pytest.mark.slow
def test_hires_keeps_the_picture_and_its_tiles_leave_no_seam(demo, draft, monkeypatch):
    shapes = set()
    call = type(demo.model.denoiser).__call__
    monkeypatch.setattr(
        type(demo.model.denoiser), "__call__", lambda self, x, *rest: shapes.add(x.shape) or call(self, x, *rest)
    )
    steps = []
    (picture,) = demo.generate(Request(**STAR, hires=2.5), lambda *step: steps.append(step)).pictures
    enlarged = draft.resize((640, 640), Image.Resampling.LANCZOS)
    kept = psnr(picture.image.resize(draft.size, Image.Resampling.LANCZOS), draft)
    print(f"hires: {kept:.1f} dB, and a seam of {seam(picture.image):.2f} against the draft's {seam(draft):.2f}")
    assert picture.image.size == (640, 640)
    assert shapes == {(2, 4, 32, 32)}
    assert steps == [(done, 26) for done in range(1, 27)]
    assert kept > 32
    assert seam(picture.image) < 1.5

    def sharpest(image):
        return np.sort(abs(np.diff(pixels(image), axis=1)).max(axis=(1, 2)))[-200:].mean()

    assert sharpest(picture.image) > 1.2 * sharpest(enlarged)


@pytest.mark.slow
def test_outpainting_keeps_the_photo_and_leaves_no_seam(demo, draft):
    (picture,) = demo(**STAR, image=draft, outpaint=(0, 64)).pictures
    by_hand = Image.new("RGB", (384, 256))
    by_hand.paste(draft, (64, 0))
    mask = Image.new("L", by_hand.size, 255)
    mask.paste(0, (64, 0, 320, 256))
    (hard,) = demo(**STAR, image=by_hand, mask=mask, soft_edge=0).pictures
    print(f"outpainting: a seam of {seam(picture.image):.2f}, against {seam(hard.image):.2f} for a canvas made by hand")
    assert picture.image.size == (384, 256)
    assert (pixels(picture.image)[:, 70:314] == pixels(draft)[:, 6:250]).all()
    assert seam(picture.image) < 2 < seam(hard.image) / 4


def test_a_soft_edge_lies_round_the_mask_and_no_pixel_past_it_changes(demo):
    mask = Image.new("L", (256, 256))
    mask.paste(255, (0, 64, 80, 192))
    row = pixels(softened(mask, 8))[128]
    assert (row[:80] == 255).all() and (np.diff(row[79:89]) < 0).all() and not row[88:].any()

    options = {"image": photo(256, 256), "mask": mask, "steps": 2}
    hard, soft = (pixels(demo("a star", soft_edge=edge, **options).pictures[0].image) for edge in (0, 8))
    changed = (hard != soft).any(axis=2)
    assert changed[64:192, 80:84].mean() > 0.5
    assert not changed[(pixels(mask) == 255) | (pixels(softened(mask, 8)) == 0)].any()


@pytest.mark.parametrize(("length", "tile"), [(32, 32), (33, 32), (512, 128), (200, 48)])
def test_tiles_cover_everything_and_overlap_by_a_quarter(length, tile):
    starts = loop.tile_starts(length, tile)
    assert (starts[0], starts[-1] + tile) == (0, length)
    assert all(np.diff(starts) <= 0.75 * tile + 0.5)


def test_the_plan_is_whole_within_the_models_range_and_in_the_drafts_tiles_past_it(z_pipeline):
    defaults = z_pipeline.config.defaults

    def plan(scale, low_vram=False):
        refinement = Refinement.of(Request("", hires=scale).resolve(defaults), defaults, low_vram)
        return refinement.size[0], refinement.job.size[0]

    assert [plan(2), plan(2, low_vram=True), plan(4)] == [(2048, 2048), (2048, 1024), (4096, 1024)]
    with pytest.raises(InputError, match="side is 4198, and the limit is 4096"):
        plan(4.1)


@pytest.mark.parametrize("name", ["Z-Image", KREA, QWEN])
def test_each_flow_family_enlarges_and_extends(name, z_pipeline, small_model):
    pipeline = z_pipeline if name == "Z-Image" else small_model(name).pipeline
    assert pipeline("a fox", **QUICK, hires=1.4).pictures[0].image.size == (358, 358)
    wider = pipeline("a fox", **QUICK, image=photo(256, 200), outpaint=[0, 56, 0, 0]).pictures[0].image
    assert (pixels(wider)[:, :190, :3] == pixels(photo(256, 200))[:, :190]).all()


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (("--hires", 1.25), (320, 320)),
        (("--image", "photo.png", "--hires", 2), (302, 200)),
        (("--image", "photo.png", "--hires", 1.25, "--strength", 0.5), (480, 320)),
        (("--image", "photo.png", "--outpaint", 10, 20, 30, 40, "--soft-edge", 2), (211, 140)),
    ],
)
def test_each_is_recorded_and_drawn_again(flags, size):
    photo(100, 151).save("photo.png")
    assert hydit(*DEMO, "--steps", 3, *flags) == 0
    assert hydit(*DEMO, "--from", "results/0.png") == 0
    first, again = (Image.open(f"results/{number}.png") for number in (0, 1))
    assert first.size[0] == pytest.approx(size[0], abs=20 if "--strength" in flags else 0)
    assert first.size[1] == size[1]
    assert first.tobytes() == again.tobytes()


def test_from_a_draft_to_a_print_and_a_batch_of_both():
    assert hydit(*DEMO, "--steps", 8, "--seed", 3) == 0
    assert hydit(*DEMO, "--from", "results/0.png", "--hires", 1.5) == 0
    small, large = (Image.open(f"results/{number}.png") for number in (0, 1))
    assert psnr(large.resize(small.size), small) > 28
    assert "Hires upscale: 1.5" in large.text["parameters"]

    Path("rows.csv").write_text("prompt,image,hires,outpaint\na,results/0.png,1.25,\na,results/0.png,,0 16\n")
    batch = ("batch", "rows.csv", "--demo", "--device", "cpu", "--steps", 2, "--results-dir", "out")
    assert hydit(*batch) == hydit(*batch) == 0
    assert sorted(Image.open(path).size for path in Path("out").glob("*.png")) == [(288, 256), (320, 320)]
    assert read_settings(min(Path("out").glob("*.png")))["request"]["hires"] == 1.25


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--outpaint 64", "give the image too"),
        ("--image a.png --outpaint 1 2 3", "give one, two or four numbers"),
        ("--hires 0.5", "give a number from 1.0 to 16.0"),
        ("--image-size 2048 --hires 3", "is 6144, and the limit is 4096"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, message, capsys):
    assert hydit(*DEMO, *flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("size", "width"), [(None, 2), ((256, 1024), 2), ((512, 2048), 4)])
def test_the_soft_edge_goes_by_the_photo_and_is_recorded(size, width, demo):
    job = demo.resolve(Request("a star", image=photo(301, 301), outpaint=(0, 4096), size=size))
    assert job.record()["pictures_used"]["image"]["soft_edge"] == width
    if size is None:
        result = paste_back(job, Image.new("RGB", job.size[::-1], "magenta")).crop((4096, 0, 4397, 301))
        assert (pixels(result) != pixels(job.image)).any(axis=(0, 2)).sum() == 2 * width
