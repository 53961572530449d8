"""Files that the real LyCORIS and PEFT write, against what their own layers compute."""

import copy
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import HunyuanDiT2DModel
from safetensors.torch import save_file
from support import QUICK, TINY
from torch import nn
from transformers import BertModel, MT5Config, MT5EncoderModel, T5EncoderModel

from hydit import Pipeline
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit import BERT, T5
from hydit.weights import lora
from hydit.weights.naming import DIT


class HunYuanDiTBlock(nn.Module):
    """LyCORIS finds layers by this name, which the blocks have in Tencent's trainer."""


def upstream_dit(weights):
    """The layers of the first and last blocks, and the patch embedding, under upstream's names."""
    dit = nn.Module()
    for name, weight in weights.items():
        if not (name.endswith(".weight") and name.startswith(("blocks.0.", "blocks.5.", "x_embedder"))):
            continue
        *parents, last = name.split(".")[:-1]
        owner = dit
        for depth, part in enumerate(parents):
            if not hasattr(owner, part):
                owner.add_module(part, HunYuanDiTBlock() if depth == 1 or part == "x_embedder" else nn.Module())
            owner = getattr(owner, part)
        if weight.ndim == 1:
            layer = nn.LayerNorm(len(weight))
        elif weight.ndim == 2:
            layer = nn.Linear(*reversed(weight.shape))
        else:
            layer = nn.Conv2d(weight.shape[1], len(weight), 2, 2)
        layer.load_state_dict({"weight": weight, "bias": weights[name.replace(".weight", ".bias")]})
        owner.add_module(last, layer)
    return dit


def tencents_mt5(folder):
    config = MT5Config.from_dict(json.loads((folder / "config.json").read_text()) | {"model_type": "mt5"})
    embedder = nn.Module()
    embedder.model = MT5EncoderModel.from_pretrained(folder, config=config, dtype=torch.float32)
    return embedder


def probe_of(layer):
    if isinstance(layer, nn.Conv2d):
        return torch.randn(5, 4, 2, 2), partial(F.conv2d, stride=2)
    if isinstance(layer, nn.Linear):
        return torch.randn(5, layer.in_features), F.linear
    width = layer.normalized_shape
    return torch.randn(5, *width), lambda x, weight, bias: F.layer_norm(x, width, weight, bias, layer.eps)


CONVOLUTION = {"conv_dim": 2, "conv_alpha": 1}
LYCORIS = {
    "LoCon": {"algo": "locon", **CONVOLUTION},
    "LoCon, Tucker, rsLoRA": {"algo": "locon", "use_tucker": True, "rs_lora": True, **CONVOLUTION},
    "LoCon, norms, a scalar": {"algo": "locon", "train_norm": True, "use_scalar": True},
    "DoRA on outputs": {"algo": "locon", "dora_wd": True, "wd_on_output": True, **CONVOLUTION},
    "DoRA on inputs": {"algo": "locon", "dora_wd": True, "wd_on_output": False, **CONVOLUTION},
    "LoHa": {"algo": "loha", **CONVOLUTION},
    "LoHa, Tucker, DoRA": {"algo": "loha", "use_tucker": True, "dora_wd": True, **CONVOLUTION},
    "LoKr": {"algo": "lokr", "factor": 2, **CONVOLUTION},
    "LoKr, both of low rank": {"algo": "lokr", "decompose_both": True, "use_tucker": True, **CONVOLUTION},
    "LoKr, both whole, DoRA": {"algo": "lokr", "full_matrix": True, "dora_wd": True},
    "GLoRA": {"algo": "glora"},
    "IA3": {"algo": "ia3"},
    "IA3 on inputs": {"algo": "ia3", "train_on_input": True},
    "Diag-OFT": {"algo": "diag-oft"},
    "Diag-OFT, bounded, rescaled": {"algo": "diag-oft", "constraint": 0.005, "rescaled": True},
    "BOFT": {"algo": "boft", "dim": 26, "rescaled": True},
    "Native fine-tuning": {"algo": "full", "train_norm": True},
}


@pytest.mark.parametrize("options", LYCORIS.values(), ids=LYCORIS)
@torch.no_grad()
def test_what_lycoris_writes_for_the_dit_and_both_encoders(options, pipeline, tiny_root):
    from lycoris.kohya import create_network

    torch.manual_seed(0)
    bert = BertModel.from_pretrained(tiny_root / "text_encoder", dtype=torch.float32)
    t5 = tencents_mt5(tiny_root / "text_encoder_2")
    dit = upstream_dit(pipeline.config.files.read_checkpoint().weights)
    models = {DIT: dit, BERT: bert, T5: t5.model}
    before = {kind: copy.deepcopy(model.state_dict()) for kind, model in models.items()}

    options = dict(options)
    network = create_network(1.0, options.pop("dim", 2), 1, None, [bert, t5], dit, **options)
    network.apply_to([bert, t5], dit, True, True)
    for parameter in network.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    network.eval().save_weights("written.safetensors", torch.float32, None)

    updates = defaultdict(list)
    for update in pipeline.model.adapters.reader.lora(Path("written.safetensors")):
        updates[update.target.model, update.target.weight].append(update)
    assert {kind for kind, _ in updates} == models.keys()
    for kind, name in list(updates):
        path = name.rpartition(".")[0]
        layer = models[kind].get_submodule(path)
        if not isinstance(layer, nn.Linear | nn.Conv2d | nn.LayerNorm):
            continue
        names = [name for name in (f"{path}.weight", f"{path}.bias") if name in before[kind]]
        x, function = probe_of(layer)
        ours = function(x, *(lora.merged(before[kind][name], updates[kind, name]) for name in names))
        assert relative_error(ours, layer(x)) < 1e-4, path
        assert relative_error(function(x, *(before[kind][name] for name in names)), layer(x)) > 1e-3, path
    assert pipeline("a cat", loras=["written.safetensors"], **QUICK).latents.isfinite().all()


DIT_LAYERS = ["to_q", "to_v", "ff.net.2", "norm_out.linear", "pos_embed.proj"]
PEFT = {
    "DoRA": ("LoraConfig", {"lora_alpha": 6, "use_dora": True}),
    "LoHa": ("LoHaConfig", {"alpha": 6, "alpha_pattern": {"to_v": 2}, "use_effective_conv2d": True}),
    "LoKr": ("LoKrConfig", {"alpha": 6, "rank_pattern": {"to_v": 8}, "decompose_both": True}),
}


@pytest.mark.parametrize(
    ("folder", "model_class", "layers"),
    [
        ("transformer", HunyuanDiT2DModel, DIT_LAYERS),
        ("text_encoder", BertModel, ["query", "value"]),
        ("text_encoder_2", T5EncoderModel, ["q", "wo"]),
    ],
    ids=["DiT", "BERT", "mT5"],
)
@pytest.mark.parametrize(("kind", "options"), PEFT.values(), ids=PEFT)
@torch.no_grad()
def test_what_peft_writes(kind, options, folder, model_class, layers, pipeline, tiny_copy):
    import peft

    torch.manual_seed(0)
    base = model_class.from_pretrained(tiny_copy / folder).float()
    model = peft.get_peft_model(base, getattr(peft, kind)(r=2, target_modules=layers, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("written")
    (file,) = (tiny_copy / folder).glob("*.safetensors")
    merged = {name: tensor.contiguous().clone() for name, tensor in model.merge_and_unload().state_dict().items()}
    file.unlink()
    save_file(merged, file)

    expected = Pipeline(tiny_copy, device="cpu")("a cat", **QUICK).latents
    assert relative_error(pipeline("a cat", loras=["written"], **QUICK).latents, expected) < 2e-5
    assert relative_error(pipeline("a cat", **QUICK).latents, expected) > 2e-4


def test_dylora_and_the_older_glora(pipeline):
    from lycoris.modules.dylora import DyLoraModule

    torch.manual_seed(0)
    weight = torch.randn(TINY.arch.mlp_dim, TINY.arch.dim)
    layer = "lora_unet_blocks_0_mlp_fc1"

    def change(tensors):
        save_file({f"{layer}.{name}": tensor.detach() for name, tensor in tensors.items()}, "written.safetensors")
        return lora.merged(weight, pipeline.model.adapters.reader.lora(Path("written.safetensors"))) - weight

    module = DyLoraModule(layer, nn.Linear(*reversed(weight.shape)), lora_dim=8, alpha=4, block_size=4)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    assert (
        relative_error(change(module.state_dict()), 0.5 * sum(map(torch.matmul, module.up_list, module.down_list)))
        < 1e-5
    )

    a1, b1 = torch.randn(2, 2, weight.shape[1])
    a2 = torch.randn(weight.shape[1], 2)
    b2 = torch.randn(len(weight), 2)
    older = {"a1.weight": a1.clone(), "a2.weight": a2, "b1.weight": b1.clone(), "b2.weight": b2}
    assert relative_error(change(older), b2 @ b1 + weight @ a2 @ a1) < 1e-5


def test_strength_scales_the_change_and_order_is_free(pipeline):
    torch.manual_seed(0)
    weight = torch.randn(48, 48)
    layer = "lora_unet_blocks_0_attn1_out_proj"
    pair = {f"{layer}.lora_up.weight": torch.randn(48, 2), f"{layer}.lora_down.weight": torch.randn(2, 48)}
    save_file(pair, "plain.safetensors")
    save_file(pair | {f"{layer}.dora_scale": torch.rand(48, 1)}, "dora.safetensors")
    (plain,), (dora,) = (pipeline.model.adapters.reader.lora(Path(f"{name}.safetensors")) for name in ("plain", "dora"))
    half = lora.merged(weight, [dora._replace(strength=0.5)])
    assert torch.allclose(half, (weight + lora.merged(weight, [dora])) / 2, atol=1e-5)
    assert torch.allclose(lora.merged(weight, [plain, dora]), lora.merged(weight, [dora, plain]), atol=1e-5)


def test_a_loha_of_tencents_trainer_acts_as_it_was_trained(pipeline):
    """Its LyCORIS never trains hada_w2_a. In a later one's file, a layer with zeros there is merely untrained."""
    torch.manual_seed(0)
    up = torch.randn(48, 2)
    first, second = (torch.randn(2, 48) for _ in range(2))
    parts = {"hada_w1_a": up, "hada_w1_b": first, "hada_w2_a": torch.zeros(48, 2), "hada_w2_b": second}
    tensors = {f"lora_unet_blocks_0_attn1_out_proj.{name}": tensor for name, tensor in parts.items()}
    trained = {f"lora_unet_blocks_1_attn1_out_proj.{name}": tensor + 1 for name, tensor in parts.items()}
    for file, expected in ((tensors, (up @ first) * (up @ second)), (tensors | trained, torch.zeros(48, 48))):
        save_file(file, "written.safetensors")
        updates = pipeline.model.adapters.reader.lora(Path("written.safetensors"))
        assert torch.allclose(lora.merged(torch.zeros(48, 48), updates[:1]), expected)
