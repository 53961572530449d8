"""What real plans sum in, for the cards that users have. TensorRT-RTX builds for any of them with no GPU."""

import re
from collections import Counter
from functools import cache

import pytest
import torch

from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.library import load_library
from hydit.backends.tensorrt.plans import TURING, rtx_config
from hydit.backends.tensorrt.signature import Signature, decoder_signature
from hydit.components.vae import VaeDecoder
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.calibration import quantize_meta_dit
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.random_model import ModelSizes
from hydit.families.hunyuandit.stages import BLOCK_IP_ADAPTER, EMBED, FEED_FORWARD, FINAL, MERGE
from hydit.stages.quantization import INT8

pytestmark = [pytest.mark.tensorrt, pytest.mark.parametrize("capability", [TURING, (8, 6), (8, 9), (12, 0)], ids=str)]
DIT = HunyuanDiT.meta(Architecture(), torch.float16)
FLOAT32_SUM = "2"
exported = cache(export)


@cache
def decoder():
    with torch.device("meta"):
        return decoder_signature(VaeDecoder(ModelSizes().vae()).half(), (1024, 1024))


def plan_text(signature, capability, batch=2):
    """A plan holds its compiler's intermediate form, and the source of its generated kernels, as text."""
    library = load_library()
    if not library.is_rtx or library.version < (1, 7):
        pytest.skip("needs TensorRT-RTX 1.7, whose plans name the type of each sum")
    from polygraphy.backend.trt import EngineBytesFromNetwork, NetworkFromOnnxBytes, Profile

    profile = Profile()
    for port in signature.inputs + signature.weights:
        shape = port.at({"batch": batch, "seq_len": 4096})
        profile.add(port.name, shape, shape, shape)
    network = NetworkFromOnnxBytes(exported(signature, capability != TURING), strongly_typed=True)
    plan = EngineBytesFromNetwork(network, rtx_config(library, [profile], [capability]))()
    return bytes(plan).decode("latin-1")


def sums_of_products(text):
    """For each matrix product: float32 if it has such operands or is told to sum so, or else fp16."""
    float32_tensors = set(re.findall(r'tensor=\{.* name="([^"]+)".* type=float \}', text))
    sums = Counter()
    for operand, kind in re.findall(r'fully_connected=\{.*? input=\{"([^"^]+).*accumulation_type=(\d)', text):
        sums["float32" if kind == FLOAT32_SUM or operand in float32_tensors else "fp16"] += 1
    return sums


@pytest.mark.slow
def test_a_block_sums_in_fp16_only_over_the_normalized_values_of_text_and_picture(capability):
    text = plan_text(Signature.of(BLOCK_IP_ADAPTER, DIT.sizes, DIT.blocks[0]), capability)
    attentions = re.findall(r"fmha::\w+_(fp\d\d)_traits,\s*fmha::\w+_(fp\d\d)_traits", text)
    assert Counter(attentions) == {("fp32", "fp32"): 1, ("fp32", "fp16"): 2}
    assert sums_of_products(text) == {"float32": 7}
    assert set(re.findall(r"AddOp<(\w+)>", text)) == {"__myln_float"}


@pytest.mark.slow
def test_the_small_stages_sum_in_float32(capability):
    for stage, weights, products in ((EMBED, DIT.weights, 3), (MERGE, DIT.blocks[-1], 1), (FINAL, DIT.weights, 2)):
        text = plan_text(Signature.of(stage, DIT.sizes, weights), capability)
        assert sums_of_products(text) == {"float32": products}
        assert set(re.findall(r"AddOp<(\w+)>", text)) <= {"__myln_float"}


@pytest.mark.slow
def test_the_decoders_attention_and_norms_sum_in_float32(capability):
    """Its four projections do not, like its convolutions."""
    text = plan_text(decoder(), capability)
    assert sums_of_products(text)["float32"] == 2
    assert set(re.findall(r"(\w+)\*>\(&smem\[__BLK_SUM_OFFSET__", text)) == {"__myln_float"}


def test_in_int8_a_batch_of_one_transposes_no_weight(capability):
    """The product that follows such a transposition takes five times as long."""
    if capability == TURING:
        pytest.skip("hydit refuses int8 on Turing")
    dit = quantize_meta_dit(DIT, [], INT8)
    text = plan_text(Signature.of(FEED_FORWARD, dit.sizes, dit.blocks[0]), capability, batch=1)
    assert "__myl_" in text
    assert "__myl_Tran" not in text
