"""Reading and changing the weights of an accelerated pipeline works as in diffusers, or is refused by name."""

import copy
from pathlib import Path

import pytest
import torch
from adapter_files import factors, keyed, save_lora
from diffusers import HunyuanDiTPipeline
from peft import LoraConfig, get_peft_model
from support import PROMPT, TINY

import hydit
from hydit.backends.checks import relative_error


def load(root):
    pipe = HunyuanDiTPipeline.from_pretrained(root, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents(pipe, prompt=PROMPT, steps=2, **options):
    options = {"generator": torch.Generator().manual_seed(1), "output_type": "latent", **options}
    return pipe(prompt, 256, 256, num_inference_steps=steps, use_resolution_binning=False, **options).images


def tuned(model):
    draw = torch.Generator().manual_seed(0)
    return {name: t + 0.05 * torch.randn(t.shape, generator=draw) for name, t in model.state_dict().items()}


@pytest.fixture
def pipes(tiny_root):
    """A stock pipeline, and an accelerated one that has run."""
    fast = hydit.accelerate(load(tiny_root), mode="torch")
    latents(fast)
    return load(tiny_root), fast


def test_state_dict_and_load_state_dict(pipes):
    stock, fast = pipes
    torch.testing.assert_close(fast.transformer.state_dict(), stock.transformer.state_dict())
    state = tuned(stock.transformer)
    before = latents(stock)
    for pipe in pipes:
        assert not any(pipe.transformer.load_state_dict(state))
    assert relative_error(latents(fast), latents(stock)) < 1e-3 < relative_error(before, latents(stock))
    part = {"proj_out.bias": state["proj_out.bias"] + 1, "spare": torch.ones(1)}
    assert tuple(fast.transformer.load_state_dict(part, strict=False))[1] == ["spare"]
    with pytest.raises(hydit.InputError, match="load_state_dict was given a state that lacks"):
        fast.transformer.load_state_dict(part)
    assert torch.equal(hydit.unaccelerate(fast).transformer.proj_out.bias, part["proj_out.bias"])


def test_a_change_in_place_takes_effect(pipes):
    for pipe in pipes:
        pipe.transformer.state_dict()["blocks.1.attn1.to_v.weight"] *= 3
    assert relative_error(latents(pipes[1]), latents(pipes[0])) < 1e-3


@pytest.mark.parametrize("way", ["load_state_dict", "assignment"])
def test_loras_follow_new_weights_of_a_text_encoder(way, pipes):
    stock, fast = pipes
    shapes = {name: tensor.shape for name, tensor in stock.text_encoder.state_dict().items()}
    lora = keyed(factors(shapes, ("value",)), "text_encoder.{}.lora_B.weight", "text_encoder.{}.lora_A.weight")
    fast.load_lora_weights(lora, "words")
    assert fast.get_list_adapters() == {"text_encoder": ["words"]}
    stock.text_encoder.load_state_dict(tuned(stock.text_encoder))
    if way == "assignment":
        fast.text_encoder = copy.deepcopy(stock.text_encoder)
    else:
        fast.text_encoder.load_state_dict(stock.text_encoder.state_dict())
    assert relative_error(latents(fast), latents(stock)) > 1e-3
    fast.unload_lora_weights()
    torch.testing.assert_close(fast.text_encoder.state_dict(), stock.text_encoder.state_dict())


def test_loras_follow_another_accelerated_transformer(pipes, tiny_root):
    _, fast = pipes
    fast.load_lora_weights(save_lora(Path("style"), TINY.arch))
    expected = latents(fast)
    fast.transformer = hydit.load_transformer(tiny_root, mode="torch", device="cpu")
    assert relative_error(latents(fast), expected) < 1e-4


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda pipe, stock: list(pipe.transformer.parameters()), "parameters"),
        (lambda pipe, stock: pipe.transformer.blocks[0].attn1.to_q.weight, "layer to_q"),
        (lambda pipe, stock: pipe.transformer.proj_out, "layer proj_out"),
        (lambda pipe, stock: pipe.transformer.add_adapter(LoraConfig()), "add_adapter"),
        (lambda pipe, stock: get_peft_model(pipe.transformer, LoraConfig(target_modules=["to_q"])), "to_q|parameters"),
        (lambda pipe, stock: setattr(pipe, "transformer", stock.transformer), "stock transformer"),
    ],
)
def test_other_ways_are_refused_by_name(call, name, pipes):
    stock, fast = pipes
    assert next(fast.transformer.parameters()).dtype == torch.float32
    with pytest.raises(ValueError, match=name):
        call(fast, stock)


@pytest.mark.parametrize("way", ["accelerate", "load_transformer"])
def test_two_unguided_prompts_on_one_seed_are_not_mixed(way, tiny_root):
    pipe = load(tiny_root)
    if way == "accelerate":
        hydit.accelerate(pipe, mode="torch", preset="turbo")
        latents(pipe)  # An earlier, guided run leaves nothing behind.
    else:
        pipe.transformer = hydit.load_transformer(tiny_root, mode="torch", device="cpu", preset="turbo")
    prompts = ["a cat", "the lazy dog"]
    generators = [torch.Generator().manual_seed(1) for _ in prompts]
    together = latents(pipe, prompts, steps=12, guidance_scale=1, generator=generators)
    for prompt, row in zip(prompts, together, strict=True):
        assert relative_error(row, latents(pipe, prompt, steps=12, guidance_scale=1)[0]) < 1e-3
