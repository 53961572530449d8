"""Adapters at full size on a real GPU."""

import pytest
import torch
from adapter_files import photo, save_controlnet, save_ip_adapter, save_lora
from PIL import Image
from safetensors.torch import save_file

from hydit import Control, Pipeline, Reference
from hydit.backends.checks import relative_error
from hydit.backends.tensorrt.pool import WorkerPool

pytestmark = [pytest.mark.gpu, pytest.mark.tensorrt]
TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def full(full_root, engine_dir):
    return Pipeline(full_root, mode="trt", engine_dir=engine_dir)


@pytest.fixture(scope="module")
def features(full, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    arch = full.config.checkpoint.arch
    picture = photo(1024, 1024)
    return {
        "lora": {"loras": [save_lora(folder / "lora", arch, rank=64)]},
        "controlnet": {"control": Control(picture, "depth", model=save_controlnet(folder / "depth.pt", arch))},
        "ip-adapter": {"reference": Reference(picture, 4, model=save_ip_adapter(folder / "ip", arch))},
        "image": {"image": picture, "strength": 0.5, "steps": 2, "sampler": "dpmms"},
        "inpainting": {"image": picture, "mask": Image.linear_gradient("L").point(lambda value: 255 * (value > 127))},
    }


@pytest.mark.parametrize("mode", ["trt", "fa"])
@pytest.mark.parametrize("feature", ["lora", "controlnet", "ip-adapter", "image", "inpainting"])
def test_one_step_agrees_with_eager(feature, mode, full, features):
    def step(backend, options):
        full.switch(mode=backend)
        return full("a cat", **{"steps": 1, "guidance": 1, "sampler": "euler"} | options).latents

    eager = step("torch", features[feature])
    without = {name: value for name, value in features[feature].items() if name in ("steps", "sampler")}
    effect, error = (relative_error(step(*run), eager) for run in (("torch", without), (mode, features[feature])))
    print(f"{mode} {feature}: it moves the latents by {effect:.1e}, and is {error:.1e} from eager")
    assert effect > 10 * TOLERANCE
    assert error < TOLERANCE


def test_a_lora_or_a_checkpoint_changes_with_no_build(full, features, tmp_path, monkeypatch):
    full.switch(mode="trt")
    base = full("a cat", steps=2).latents
    built = []
    monkeypatch.setattr(WorkerPool, "submit", lambda self, task: built.append(task))
    assert not torch.equal(full("a cat", steps=2, **features["lora"]).latents, base)
    weights = {name: tensor.contiguous() for name, tensor in full.config.files.read_checkpoint().weights.items()}
    weights["blocks.0.mlp.fc2.weight"] = -weights["blocks.0.mlp.fc2.weight"]
    save_file(weights, tmp_path / "other.safetensors")
    full.load(dit_weight=tmp_path / "other.safetensors")
    other = full("a cat", steps=2).latents
    full.switch(mode="torch")
    assert relative_error(other, full("a cat", steps=2).latents) < relative_error(other, base) / 5
    full.load()
    full.switch(mode="trt")
    assert torch.equal(full("a cat", steps=2).latents, base)
    assert not built
