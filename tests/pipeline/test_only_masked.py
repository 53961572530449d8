"""--only-masked draws a crop round the mask at the model's own size, and lays it back."""

import numpy as np
import pytest
from adapter_files import photo
from PIL import Image
from support import hydit, pixels

from hydit import InputError, Request
from hydit.pictures import read_settings

PROMPT = "a red circle in the center on a blue background"


def mask_with(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


def test_a_small_part_of_a_large_photo_is_drawn_whole_and_the_rest_stays(demo):
    Image.new("RGB", (3000, 2000), (40, 80, 220)).save("photo.png")
    mask_with((3000, 2000), (2200, 300, 2400, 500)).save("mask.png")
    flags = ("--image", "photo.png", "--mask", "mask.png", "--only-masked", "--steps", 20, "--device", "cpu")
    assert hydit("sample", "--demo", "--prompt", PROMPT, *flags) == 0
    made = pixels(Image.open("results/0.png"))
    changed = np.argwhere((made != pixels(Image.open("photo.png"))).any(-1))
    assert (changed.min(0) >= (270, 2170)).all() and (changed.max(0) <= (530, 2430)).all()
    assert made[400, 2300].argmax() == 0
    assert tuple(read_settings("results/0.png")["request"]["size"]) == demo.config.defaults.sizes[0]
    assert hydit("sample", "--from", "results/0.png", "--device", "cpu") == 0
    assert (pixels(Image.open("results/1.png")) == made).all()


@pytest.mark.parametrize("box", [(0, 0, 9, 9), (690, 100, 700, 400), (0, 0, 700, 400), (5, 390, 695, 400)])
def test_the_crop_holds_the_mask_and_stays_within_the_photo(box, demo):
    job = demo.resolve(Request("", image=photo(400, 700), mask=mask_with((700, 400), box), only_masked=True))
    assert 0 <= job.crop[0] <= box[0] < box[2] <= job.crop[2] <= 700
    assert 0 <= job.crop[1] <= box[1] < box[3] <= job.crop[3] <= 400
    assert job.final_size == (400, 700)


def test_it_needs_a_mask():
    with pytest.raises(InputError, match="only masked takes a mask"):
        Request("", image=photo(), only_masked=True)
