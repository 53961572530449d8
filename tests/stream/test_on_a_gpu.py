"""The families that came after Z-Image at full size on a GPU, with random weights."""

import pytest
import torch
from adapter_files import photo
from stream_models import KLEIN, QWEN, SIZES, hard_checkpoint, step_arguments

from hydit import Pipeline
from hydit.backends.checks import relative_error
from hydit.backends.choose import choose_backend
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.tensorrt.pool import WorkerPool
from hydit.catalog import family_named
from hydit.request.settings import Settings
from hydit.stages.stage import run_eagerly

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])]
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module", params=SIZES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def root(name, full_model):
    with full_model(name) as root:
        yield root


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_hard_model_stays_within_three_times_eager_bf16s_error(name, mode, precision, engine_dir):
    checkpoint = hard_checkpoint(name, family_named(name).released_checkpoint().architecture(depth=8), GPU)

    def eager(dtype):
        dit = LoadedDiT(checkpoint, GPU, dtype).dit
        return dit.step(run_eagerly, *step_arguments(name, dit, 1024, [40, 9])).output

    exact = eager(torch.float32)
    limit = 3 * relative_error(eager(torch.bfloat16), exact)
    loaded = LoadedDiT(checkpoint.quantized(precision), GPU, torch.bfloat16)
    for attention in ("bf16", "int8"):
        settings = Settings(mode=mode, attention=attention, engine_dir=engine_dir)
        denoiser = loaded.denoiser(loaded.dit, choose_backend(settings, loaded.dit, (1024, 1024)), engine_dir)
        assert relative_error(denoiser(*step_arguments(name, loaded.dit, 1024, [40, 9])).output, exact) < limit
        assert denoiser.has_int8_attention == (attention == "int8")


def test_other_prompts_and_pictures_to_edit_build_nothing(name, mode, root, engine_dir, monkeypatch):
    pipeline = Pipeline(root, mode=mode, precision="int8", engine_dir=engine_dir)
    pipeline("a", steps=2)
    built = []
    monkeypatch.setattr(WorkerPool, "submit", lambda self, task: built.append(task))
    edits = [[photo(512, 512)], [photo(300, 500), photo(640, 480)]] if name == QWEN else [[], []]
    for repeats, pictures in enumerate(edits, 1):
        result = pipeline("a red fox in the snow, " * 5 * repeats, edit=pictures, size=(1024, 1024), steps=2)
        assert result.pictures[0].settings["backend"] == mode
    assert not built


def test_photos_of_new_shapes_share_engines_and_give_the_eager_picture(mode, full_model, engine_dir, monkeypatch):
    """Each has about a million pixels once it is shrunk."""
    photos = [photo(1024, 1024), photo(1200, 1600), photo(1920, 1080)]
    with full_model(KLEIN) as root:
        pipeline = Pipeline(root, mode=mode, engine_dir=engine_dir)
        pipeline("a", edit=photos[:1], steps=2)
        built = []
        monkeypatch.setattr(WorkerPool, "submit", lambda self, task: built.append(task))
        results = [pipeline("make it red", edit=[one], steps=2) for one in photos[1:]]
        assert not built
        assert results[-1].pictures[0].settings["backend"] == mode
        del pipeline
        expected = Pipeline(root, mode="torch")("make it red", edit=photos[-1:], steps=2).latents
    assert relative_error(results[-1].latents, expected) < 0.05
