"""Random weights with the traits of trained DiTs, which well-conditioned ones lack.

Each trait is offset where a trained model would offset it, so that the prediction still depends on every block.
"""

import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from hydit.families.hunyuandit.conditioning import TextEmbeddings, condition
from hydit.families.hunyuandit.dit import HunyuanDiT, reorder_heads
from hydit.families.hunyuandit.random_model import random_dit
from hydit.families.hunyuandit.stages.layers import EPSILON
from hydit.stages.layers import apply_rope, attend

STREAM = 3.0  # The root mean square of an ordinary residual channel.
MASSIVE = 1000 * STREAM
MASSIVE_CHANNELS = [5, 18, 31]
SELF_ATTENTION_MEAN = 40.0  # Summed over 4096 keys, this is past fp16's 65504.
CROSS_ATTENTION_MEAN = 400.0  # And so is this, over 333.
LARGE_LOGIT = 2500.0


def make_even(block, attention):
    block[f"{attention}.q_norm.weight"] *= 0.01
    block[f"{attention}.q_norm.bias"] *= 0.01


def make_one_hot(block, attention):
    block[f"{attention}.q_norm.weight"] *= 5
    block[f"{attention}.k_norm.weight"] *= 5


def raise_logits(block, attention):
    """Through the last channel, which the rotary embedding hardly turns."""
    for name in (f"{attention}.q_norm", f"{attention}.k_norm"):
        head_dim = len(block[f"{name}.bias"])
        block[f"{name}.weight"][-1] = 0
        block[f"{name}.bias"][-1] = math.sqrt(LARGE_LOGIT * math.sqrt(head_dim))


def raise_value_means(block, projection, out_proj, largest):
    """Every channel gets a mean of its own, and the first gets `largest`."""
    weight = block[f"{out_proj}.weight"]
    width = len(weight)
    means = 4 * torch.arange(width, device=weight.device).cos()
    means[0] = largest
    weight[:, 0] /= largest
    block[f"{projection}.bias"][-width:] += means
    block[f"{out_proj}.bias"] -= weight @ means


def write_massive_channels(weights, layer):
    weights[f"{layer}.weight"] *= STREAM
    bias = weights[f"{layer}.bias"]
    bias[MASSIVE_CHANNELS] = bias.new_tensor([MASSIVE, -MASSIVE, MASSIVE])


def norm_gains(width, device):
    """What brings every channel back to about 1, after a norm that the massive ones dominate."""
    deviation = MASSIVE * math.sqrt(len(MASSIVE_CHANNELS) / width)
    gains = torch.full((width,), deviation / STREAM, device=device)
    gains[MASSIVE_CHANNELS] = deviation / MASSIVE
    return gains


def hard_dit(arch, device):
    """In float32, with values that fp16 holds exactly."""
    dit = random_dit(arch, device, torch.float32)
    gains = norm_gains(arch.dim, device)
    traits = [make_even, make_one_hot, raise_logits]
    write_massive_channels(dit.weights, "x_embedder.proj")
    for index, block in enumerate(dit.blocks):
        traits[index % 3](block, "attn1")
        traits[(index + 1) % 3](block, "attn2")
        for layer in ("attn1.out_proj", "attn2.out_proj", "mlp.fc2"):
            block[f"{layer}.weight"] *= 0.5
        raise_value_means(block, "attn1.Wqkv", "attn1.out_proj", SELF_ATTENTION_MEAN)
        raise_value_means(block, "attn2.kv_proj", "attn2.out_proj", CROSS_ATTENTION_MEAN)
        block["mlp.fc2.weight"][MASSIVE_CHANNELS] *= 100
        for norm in ("norm1", "norm2", "norm3"):
            block[f"{norm}.weight"] *= gains
        if "skip_norm.weight" in block:
            block["skip_norm.weight"] *= gains.repeat(2) * 0.7
            write_massive_channels(block, "skip_linear")
    dit.weights["final_layer.linear.weight"] *= gains
    dit.weights["final_layer.adaLN_modulation.1.weight"][: arch.dim] /= gains[:, None]
    dit.weights["final_layer.adaLN_modulation.1.bias"][: arch.dim] /= gains
    for tensor in dit.weights.values():
        tensor.copy_(tensor.half())
    return dit


def save_hard_dit(path, arch, device):
    """A file for --dit-weight."""
    weights = hard_dit(arch, device).weights
    save_file({name: reorder_heads(name, t, arch, undo=True).half().cpu() for name, t in weights.items()}, path)
    return path


def random_conditioning(dit, batch):
    generator = torch.Generator(dit.device).manual_seed(1)
    bert = torch.randn(batch, dit.arch.bert_length, dit.arch.bert_dim, generator=generator, device=dit.device)
    t5 = torch.randn(batch, dit.arch.t5_length, dit.arch.t5_dim, generator=generator, device=dit.device)
    return condition(dit, TextEmbeddings(bert, bert[..., 0] > 0, t5, t5[..., 0] > 0))


def normed_attention(q, k, v, query_norm, key_norm=None, quantization=None, epilogues=(None, None, None)):
    """What a `NormedAttention` does, in PyTorch."""

    def finished(heads, epilogue, norm):
        heads = epilogue.apply(heads.flatten(2)).view(heads.shape) if epilogue else heads
        if norm is None:
            return heads
        return apply_rope(F.layer_norm(heads, heads.shape[-1:], norm.weight, norm.bias, EPSILON), norm.cos, norm.sin)

    attended = attend(*map(finished, (q, k, v), epilogues, (query_norm, key_norm, None)))
    return quantization.apply(attended) if quantization else attended


def converted(dit, dtype):
    return HunyuanDiT(dit.arch, {name: tensor.to(dtype) for name, tensor in dit.weights.items()})
