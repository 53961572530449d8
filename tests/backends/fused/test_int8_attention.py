"""Attention in INT8 against float32: on the GPU, or else in Triton's interpreter."""

from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image

from hydit.backends.checks import relative_error
from hydit.stages.layers import MASKED, attend

pytest.importorskip("triton")
from hydit.backends.fused.int8_attention import attend_in_int8

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # The interpreter has no bf16.
QUERY_STEP = 22  # The interpreter takes one tile of queries.


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, DTYPE)


def error(*arguments):
    return relative_error(attend_in_int8(*arguments), attend(*(tensor.float() for tensor in arguments)))


@pytest.mark.parametrize("has_prefix", [False, True])
def test_grouped_heads_of_one_projection_see_nothing_of_hidden_keys(has_prefix):
    q, k, v = draw(2, 290, 8, 128).split([4, 2, 2], dim=2)
    attn_mask = torch.zeros(2, 200, device=DEVICE)
    attn_mask[0, 30:] = attn_mask[1, :130] = MASKED

    def arguments():
        if has_prefix:
            return q[:, :90].contiguous(), k[:, :90], v[:, :90], attn_mask, k[:, 90:], v[:, 90:]
        return q, k, v, attn_mask

    before = attend_in_int8(*arguments())
    assert relative_error(before, attend(*(tensor.float() for tensor in arguments()))) < 0.02
    k[:, 90:][attn_mask < 0] = v[:, 90:][attn_mask < 0] = 3e4
    assert torch.equal(attend_in_int8(*arguments()), before)


def test_large_means_of_keys_and_values_cost_nothing():
    q, k, v = draw(3, 1, 150, 1, 128)
    assert error(q, k + 30 * draw(128), v) < 0.02
    shifted = (v + 20).float()
    attended = attend_in_int8(q, k, shifted.to(DTYPE)).float() - 20
    assert relative_error(attended, attend(q.float(), k.float(), shifted) - 20) < (0.3 if q.is_cuda else 0.05)


@pytest.mark.parametrize("scale", [0, 300])
def test_even_and_one_hot_heads(scale):
    """The second has logits of 100,000."""
    k, v = draw(2, 1, 200, 1, 128)
    assert error(scale * k, 30 * k, v) < 0.015


@pytest.mark.slow
def test_on_the_activations_of_a_trained_model(monkeypatch):
    """No trained DiT can be had, so DINOv2 stands in. Hopper's tile has the larger error. With -s, it prints them."""
    from transformers import AutoModel

    try:
        model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    except OSError:
        pytest.skip("needs facebook/dinov2-small from the hub")
    monkeypatch.setattr("hydit.backends.fused.int8_attention.is_hopper", lambda device: True)
    seen = {"q": [], "k": [], "v": []}
    for name, layer in model.named_modules():
        if name.endswith(("query", "key", "value", "q_proj", "k_proj", "v_proj")):
            outputs = seen[name.rpartition(".")[2][0]]
            layer.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output))
    photo = np.array(
        Image.open(files(pytest.importorskip("gradio")) / "media_assets/images/cheetah1.jpg")
        .convert("RGB")
        .resize((518, 518))
    )
    model(pixel_values=(torch.from_numpy(photo).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225)
    errors = []
    for q, k, v in list(zip(*seen.values(), strict=True))[:6]:  # The later layers have less error.
        errors.append(
            error(*(x.unflatten(-1, (-1, 64)).to(DEVICE, DTYPE) for x in (q[:, ::QUERY_STEP].contiguous(), k, v)))
        )
    print([f"{value:.2%}" for value in errors])
    assert len(errors) == 6
    assert max(errors) < 0.025
