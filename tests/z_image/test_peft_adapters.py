"""LoRAs that diffusers loaded before `accelerate` obey the same calls as they do in diffusers."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from z_models import save_z_lora, stock_pipeline

import hydit
from hydit.backends.checks import relative_error


def latents(pipe, **options):
    generator = torch.Generator().manual_seed(0)
    size = {"height": 64, "width": 64, "num_inference_steps": 1, "guidance_scale": 0.0, "output_type": "latent"}
    return pipe("a heron", generator=generator, **size, **options).images


def with_loras(root):
    pipe = stock_pipeline(root)
    for seed, name in enumerate("ab"):
        pipe.load_lora_weights(str(save_z_lora(Path(f"{name}.safetensors"), seed=seed)), adapter_name=name)
    pipe.set_adapters(["a", "b"], [0.5, -0.7])
    return pipe


CALLS = {
    "nothing": lambda pipe: None,
    "unload": lambda pipe: pipe.unload_lora_weights(),
    "disable": lambda pipe: pipe.disable_lora(),
    "enable": lambda pipe: pipe.enable_lora(),
    "scale": lambda pipe: pipe.set_adapters(["b"], [2.0]),
    "zero": lambda pipe: pipe.set_adapters(["a", "b"], [0.0, 0.0]),
    "delete": lambda pipe: pipe.delete_adapters("a"),
    "fuse": lambda pipe: pipe.fuse_lora(),
    "unfuse": lambda pipe: pipe.unfuse_lora(),
}


@pytest.mark.parametrize(
    "calls",
    [
        "nothing unload nothing",
        "nothing disable enable",
        "disable enable scale",
        "nothing scale unload",
        "zero scale disable",
        "nothing delete unload",
        "fuse unfuse unload",
        "fuse nothing unfuse",
        "fuse unload nothing",
    ],
)
def test_a_call_before_one_while_accelerated_and_one_after(calls, z_root):
    stock = with_loras(z_root)
    pipe = with_loras(z_root)
    changes = (lambda: hydit.accelerate(pipe, mode="torch"), lambda: hydit.unaccelerate(pipe), lambda: None)
    for call, change in zip(calls.split(), changes, strict=True):
        CALLS[call](stock)
        CALLS[call](pipe)
        assert relative_error(latents(pipe), latents(stock)) < 1e-4, call
        change()
        assert relative_error(latents(pipe), latents(stock)) < 1e-4, f"after {call}"


def test_a_calls_own_scale_and_an_adapter_of_another_kind(z_root):
    pipe = stock_pipeline(z_root)
    plain = latents(pipe)
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["w2"], use_dora=True, init_lora_weights=False), "dora")
    adapted = latents(pipe)
    assert relative_error(adapted, plain) > 1e-2
    hydit.accelerate(pipe, mode="torch")
    assert pipe.get_active_adapters() == ["dora"]
    assert relative_error(latents(pipe), adapted) < 1e-4
    assert relative_error(latents(pipe, joint_attention_kwargs={"scale": 0.0}), plain) < 1e-4
