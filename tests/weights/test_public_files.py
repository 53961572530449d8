"""Kinds of checkpoint and of LoRA that people have reported, and what hydit says of those that it lacks."""

import json
from pathlib import Path

import pytest
import torch
from comfyui_files import save, states_of
from stream_models import KREA, QWEN
from stream_models import stock_pipeline as stock_of
from support import QUICK, pixels
from z_models import diffusers_shapes, levels, lora_pairs, stock_picture, stock_pipeline

import hydit
from hydit import InputError, Pipeline
from hydit.backends.checks import relative_error
from hydit.weights.checkpoint import read_checkpoint, read_state
from hydit.weights.lora import by_weight, merged, read_lora
from hydit.weights.quantized import Dequantized


def as_bytes(form):
    return torch.tensor(list(json.dumps(form).encode()), dtype=torch.uint8)


def quantized(layer, weight, form):
    """Return the tensors that ComfyUI saves for a layer, and comfy-kitchen's own reading of them."""
    import comfy_kitchen.tensor as layouts

    kind = {"nvfp4": "TensorCoreNVFP4", "mxfp8": "TensorCoreMXFP8", "asym_w4a8_int8": "AsymW4A8Int8"}[form]
    layout = getattr(layouts, f"{kind}Layout")
    stored, parameters = layout.quantize(weight.bfloat16())
    tensors = {f"{layer}.weight{part}": one for part, one in layout.state_dict_tensors(stored, parameters).items()}
    tensors = {name: one.view(torch.uint8) if "e8m0" in str(one.dtype) else one for name, one in tensors.items()}
    widened = layout.dequantize(stored, parameters)[: len(weight), : weight.shape[1]]
    return tensors | {f"{layer}.comfy_quant": as_bytes({"format": form})}, widened


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8", "asym_w4a8_int8"])
def test_a_layer_in_a_block_format_is_comfy_kitchens(form):
    weight = torch.randn(128, 512, generator=torch.Generator().manual_seed(0))
    tensors, expected = quantized("l", weight, form)
    ours = Dequantized(read_state(save(tensors, "l.safetensors")), "l")
    assert ours.shapes == {"l.weight": weight.shape}
    assert relative_error(ours["l.weight"], expected) < 0.005 < relative_error(expected, weight) < 0.15


def test_the_encoder_of_the_official_int8_template(z_comfyui, z_root, z_pipeline):
    _, encoder, _ = states_of(z_root)
    for name in [name for name in encoder if name.endswith("q_proj.weight")]:
        encoder |= quantized(name.removesuffix(".weight"), encoder[name], "nvfp4")[0]
    (z_comfyui / "text_encoders/qwen_3_4b.safetensors").unlink()
    save(encoder, z_comfyui / "text_encoders/qwen_3_4b_fp8_mixed.safetensors")
    ours = Pipeline("z_image_turbo_bf16", models_dirs=z_comfyui, device="cpu")("a fox", **QUICK).latents
    assert 0 < relative_error(ours, z_pipeline("a fox", **QUICK).latents) < 0.05


def test_tensors_that_no_loader_reads_and_a_header_without_the_prefix(small_model):
    dit, _, _ = states_of(small_model(KREA).root)
    clean = read_checkpoint(save(dit, "clean.safetensors"))
    spare = {"last.up.weight": torch.ones(4, 4), "last.down.weight": torch.ones(4, 4)}
    spare["blocks.0.attn.comfy_attention.config"] = as_bytes({"attention": "int8"})
    assert read_checkpoint(save(dit | spare, "spare.safetensors")).weights.shapes == clean.weights.shapes

    int8 = {"blocks.0.attn.wo.weight": torch.ones(512, 512).char(), "blocks.0.attn.wo.weight_scale": torch.tensor(0.5)}
    header = json.dumps({"layers": {"blocks.0.attn.wo": {"format": "int8_tensorwise"}}})
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in (dit | int8).items()}
    weights = read_checkpoint(save(prefixed, "prefixed.safetensors", _quantization_metadata=header)).weights
    assert weights["layers.0.attention.out.weight"].unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"weight.quant_state.bitsandbytes__nf4": torch.ones(1)}, "quantised to bitsandbytes NF4"),
        ({"wscales": torch.ones(1)}, r"quantised to SVDQuant \(Nunchaku\)"),
        ({"weight": torch.ones(384, 384, dtype=torch.uint8)}, "quantised to uint8"),
    ],
)
def test_a_format_that_hydit_lacks_goes_by_its_own_name(tensors, named, z_root):
    other = {f"layers.0.attention.out.{name}": tensor for name, tensor in tensors.items()}
    with pytest.raises(InputError, match=named) as refusal:
        read_checkpoint(save(states_of(z_root)[0] | other, "other.safetensors"))
    assert "damaged" not in str(refusal.value)


def test_a_sound_vae_of_another_kind_is_named_and_not_called_damaged(small_model):
    root = small_model(KREA).root
    _, _, vae = states_of(root)
    wide = {name: tensor.repeat_interleave(4, 0) for name, tensor in vae.items() if name.startswith("decoder.head.2")}
    with pytest.raises(InputError, match=r"twice\.safetensors has decoder.conv_out.bias as 12, and the model takes 3;"):
        Pipeline(root, vae_weight=save(vae | wide, "twice.safetensors"), device="cpu")


def test_a_transformer_that_diffusers_has_quantised_is_sent_to_load_transformer(z_root):
    import diffusers

    pipe = stock_pipeline(z_root)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    pipe.transformer.hf_quantizer = diffusers.quantizers.DiffusersAutoQuantizer.from_config(config)
    with pytest.raises(InputError, match=r"quantised by diffusers \(gguf\).*hydit.load_transformer reads GGUF"):
        hydit.accelerate(pipe, "torch")


def weights_with(pipeline, state):
    """Return the DiT's weights that this LoRA changes, merged."""
    checkpoint = pipeline.config.files.read_checkpoint()
    updates = by_weight([(read_lora(Path("lora"), checkpoint.layer_table({}), state), 1.0)])
    (of_dit,) = updates.values()
    return {name: merged(checkpoint.weights[name], own, checkpoint.weights.get) for name, own in of_dit.items()}


def keyed(pairs, pattern="{}", joiner="."):
    state = {}
    for layer, (down, up) in pairs.items():
        key = pattern.format(layer.replace(".", joiner))
        state |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
    return state


@pytest.mark.parametrize(
    ("pattern", "joiner"), [("lora_unet__{}", "_"), ("pipe.dit.{}", "."), ("unet.base_model.model.{}", ".")]
)
def test_any_prefix(pattern, joiner, z_pipeline):
    pairs = lora_pairs(diffusers_shapes(z_pipeline.config.files.read_checkpoint()), ("to_q", "w2"))
    torch.testing.assert_close(
        weights_with(z_pipeline, keyed(pairs, pattern, joiner)), weights_with(z_pipeline, keyed(pairs))
    )


@pytest.mark.parametrize(
    "key", ["dora_scale", "magnitude", "lora_magnitude_vector", "lora_magnitude_vector.default.weight"]
)
def test_each_trainers_dora(key, z_pipeline):
    layer = "layers.0.feed_forward.w2"
    weight = z_pipeline.config.files.read_checkpoint().weights[f"{layer}.weight"].float()
    ((down, up),) = lora_pairs({f"{layer}.weight": weight.shape}, ("w2",)).values()
    norms = torch.linspace(0.5, 2, len(weight))
    state = keyed({layer: (down, up)}) | {f"{layer}.{key}": norms[:, None] if key == "dora_scale" else norms}
    expected = torch.nn.functional.normalize(weight + up @ down, dim=1) * norms[:, None]
    torch.testing.assert_close(weights_with(z_pipeline, state)[f"{layer}.weight"], expected)


def test_any_algorithm_on_a_layer_that_only_comfyui_fuses(small_model):
    pipeline = small_model(QWEN).pipeline
    weights = pipeline.config.files.read_checkpoint().weights
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(3, 4, generator=generator), torch.randn(512, 64, generator=generator)
    layer = "diffusion_model.transformer_blocks.0.img_mlp.gate_up"
    ours = weights_with(pipeline, {f"{layer}.lokr_w1": first, f"{layer}.lokr_w2": second})
    halves = [f"layers.0.feed_forward.{name}.weight" for name in ("w1", "w3")]
    expected = torch.cat([weights[name] for name in halves]) + torch.kron(first, second)
    torch.testing.assert_close(torch.cat([ours[name] for name in halves]), expected)


@pytest.mark.parametrize(
    ("name", "pattern", "joiner"),
    [
        ("Z-Image", "text_encoders.qwen3_4b.transformer.model.{}", "."),
        ("Z-Image", "lora_te_{}", "_"),
        (KREA, "text_encoder.language_model.{}", "."),
    ],
)
def test_keys_for_the_encoder_are_applied_and_leave_no_trace(name, pattern, joiner, z_pipeline, z_root, small_model):
    is_krea = name == KREA
    pipeline = small_model(name).pipeline if is_krea else z_pipeline
    stock = stock_of(name, small_model(name).root) if is_krea else stock_pipeline(z_root)
    state = (stock.text_encoder.language_model if is_krea else stock.text_encoder).state_dict()
    pairs = lora_pairs({key: tensor.shape for key, tensor in state.items()}, ("v_proj", "up_proj"))
    for layer, (down, up) in pairs.items():
        state[f"{layer}.weight"] += 3 * up @ down
    lora = (save(keyed(pairs, pattern, joiner), "lora.safetensors"), 3)
    before, ours, after = (pixels(pipeline("a fox", **QUICK, loras=one).pictures[0].image) for one in ([], [lora], []))
    assert levels(ours, stock_picture(stock, "a fox")) <= 2 < levels(ours, before)
    assert levels(after, before) == 0


def test_an_algorithm_that_hydit_lacks_is_named(z_pipeline):
    with pytest.raises(InputError, match="uses VeRA, which hydit lacks"):
        weights_with(z_pipeline, {"layers.0.feed_forward.w2.vera_lambda_b": torch.ones(4)})
