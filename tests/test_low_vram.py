"""--low-vram, as far as the CPU shows it, and its limits on a GPU."""

import json
import sys

import pytest
import torch
from adapter_files import save_lora
from support import QUICK, TINY, pixels, run

from hydit import Pipeline
from hydit.verification.metrics import psnr


def test_streamed_encoders_give_the_same_latents(tiny_root, pipeline, tmp_path):
    small, loras = Pipeline(tiny_root, device="cpu", low_vram=True), [save_lora(tmp_path / "style", TINY.arch)]
    for options in (QUICK, QUICK | {"loras": loras}):
        ours, plain = (one("a cat", **options) for one in (small, pipeline))
        assert torch.equal(ours.latents, plain.latents)
        assert (pixels(ours.pictures[0].image) == pixels(plain.pictures[0].image)).all()
    for encoder in (small.encoders.bert, small.encoders.t5):
        assert all(parameter.is_meta for parameter in encoder.model.parameters())


def test_tiles_change_a_large_picture_little(demo):
    request = {"size": (528, 640), "steps": 3, "guidance": 1}
    tiled, whole = (one("a red circle", **request) for one in (Pipeline(demo=True, device="cpu", low_vram=True), demo))
    assert torch.equal(tiled.latents, whole.latents)
    assert [one.pictures[0].settings["tiled_vae"] for one in (tiled, whole)] == [True, False]
    assert 25 < psnr(tiled.pictures[0].image, whole.pictures[0].image) < 99


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_peak_memory_and_time_at_full_size(full_root, engine_dir):
    def bench(row):
        """In a process of its own, so that no other row's memory counts."""
        flags = ("--model-root", full_root, "--engine-dir", engine_dir, "--rows", row, "--json")
        reply = run(sys.executable, "-m", "hydit", "bench", *flags)
        assert reply.returncode == 0, reply.stderr
        return json.loads(reply.stdout)["rows"][0]

    plain, small, smallest = map(bench, ("trt", "trt+low-vram", "trt+int8+low-vram"))
    print(plain, small, smallest, sep="\n")
    assert small["peak_gb"] <= 6 and smallest["peak_gb"] <= 4.5
    assert small["warm_seconds"] <= 1.25 * plain["warm_seconds"]
