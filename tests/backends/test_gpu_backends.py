"""The fast backends on a real GPU, against float32 PyTorch."""

from dataclasses import replace

import pytest
import torch
from hard_model import converted
from support import TINY, built_plan, needs_hopper, pixels

from hydit import Pipeline, accelerate
from hydit.backends.checks import error_from_float32, random_arguments, relative_error
from hydit.backends.choose import choose_backend
from hydit.backends.denoiser import Denoiser
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.store import Store
from hydit.components.graphs import side_stream
from hydit.errors import EngineError, InputError, NonFiniteError
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.conditioning import TextEmbeddings, condition
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.random_model import random_dit
from hydit.families.hunyuandit.stages import BLOCK, FINAL
from hydit.pipeline.generation import guided_denoiser, sample_latents
from hydit.request.settings import Settings
from hydit.stages.stage import StepShape, run_eagerly

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
FULL = Architecture()
VARIANTS = {
    "trt-engine": {"mode": "trt", "attention": "engine"},
    "trt-split": {"mode": "trt", "attention": "split"},
    "trt-hopper": {"mode": "trt", "attention": "hopper"},
    "fa": {"mode": "fa"},
}


def param(variant):
    return pytest.param(
        variant, marks=[pytest.mark.tensorrt] * variant.startswith("trt") + [needs_hopper] * ("hopper" in variant)
    )


fast_variants = [param(variant) for variant in VARIANTS]
every_variant = pytest.mark.parametrize("variant", fast_variants)
both_modes = pytest.mark.parametrize("mode", [param("trt"), "fa"])


def backend(variant, engine_dir, profiles="dynamic"):
    anywhere = random_dit(TINY.arch, GPU, torch.float16)
    settings = Settings(**VARIANTS.get(variant, {"mode": variant}), engine_dir=engine_dir, profiles=profiles)
    return choose_backend(settings, anywhere, (1024, 1024))


def block_error(variant, engine_dir, change, shape=(2, 4096)):
    meta = HunyuanDiT.meta(FULL, torch.float16)
    meta.device = GPU
    with side_stream():
        weights, inputs = random_arguments(BLOCK, meta.sizes, meta.blocks[0], StepShape(*shape), GPU)
        change(weights, inputs)
        outputs = backend(variant, engine_dir).runner(meta, StepShape(*shape))(BLOCK, weights, *inputs)
        return error_from_float32(BLOCK, weights, inputs, outputs)


@every_variant
def test_a_full_size_step_is_close_to_float32(variant, engine_dir):
    dit = random_dit(FULL, GPU, torch.float16)
    exact = converted(dit, torch.float32)
    draw = torch.Generator(GPU).manual_seed(1)
    bert, t5, latents = (
        torch.randn(2, *shape, device=GPU, generator=draw) for shape in ((77, 1024), (256, 2048), (4, 128, 128))
    )
    text = TextEmbeddings(bert, bert[..., 0] > 0, t5, t5[..., 0] > 0)
    ours, theirs = (condition(model, text).for_latents(latents.shape) for model in (dit, exact))
    denoiser = Denoiser(dit, backend(variant, engine_dir))
    denoiser(latents * 0, torch.zeros(2, device=GPU), ours)  # The graph must not keep these.
    timestep = torch.tensor([981.0, 41.0], device=GPU)
    actual = denoiser(latents, timestep, ours).output
    error = relative_error(actual, exact.step(run_eagerly, latents, timestep, theirs).output)
    print(f"{variant}: a step is {error:.1e} from float32")
    assert error < 1e-2


@every_variant
@pytest.mark.parametrize("shape", [(1, 256), (8, 16384), (3, 17 * 19)])
def test_the_ends_of_the_range(variant, shape, engine_dir):
    assert block_error(variant, engine_dir, lambda weights, inputs: None, shape) < 5e-3


@pytest.mark.parametrize("variant", [*fast_variants, "torch"])
def test_query_key_products_past_the_range_of_fp16(variant, engine_dir):
    """Every product gains 300 x 300 from one unrotated channel. Softmax ignores a constant, so no precision is owed."""

    def plant(weights, inputs):
        _, _, cos, sin, text_k, _ = inputs
        cos[:, -1] = 1
        sin[:, -1] = 0
        text_k[..., -1] = 300
        for name in ("attn1.q_norm", "attn1.k_norm", "attn2.q_norm"):
            weights[f"{name}.weight"][-1] = 0
            weights[f"{name}.bias"][-1] = 300

    error = block_error(variant, engine_dir, plant)
    print(f"{variant}: with products near 90000, a block is {error:.1e} from float32")
    assert error < 5e-3


@every_variant
def test_norms_survive_activations_whose_squares_overflow(variant, engine_dir):
    def plant(weights, inputs):
        inputs[0] *= 300
        for layer in ("attn1.out_proj", "attn2.out_proj", "mlp.fc2"):
            weights[f"{layer}.weight"] *= 300

    assert block_error(variant, engine_dir, plant) < 5e-3


@pytest.mark.tensorrt
def test_scratch_memory_follows_the_shape(engine_dir):
    trt = backend("trt-engine", engine_dir)
    meta = HunyuanDiT.meta(FULL, torch.float16)
    with side_stream():
        sizes = [trt.runner(meta, StepShape(*shape)).scratch.numel() / 1e9 for shape in ((2, 4096), (2, 3840))]
    print(f"scratch: {sizes} GB")
    assert max(sizes) < 0.5


@pytest.mark.tensorrt
def test_a_wrong_engine_is_refused(tmp_path, monkeypatch):
    """A real engine of a slightly different function, under the right name and with a right checksum."""
    from hydit.backends.tensorrt.build import Builder
    from hydit.backends.tensorrt.profiles import Ranges
    from hydit.backends.tensorrt.signature import signatures

    def final(w, x, c):
        return (1.05 * FINAL.function(w, x, c)[0],)

    meta = HunyuanDiT.meta(TINY.arch, torch.float16)
    builder = Builder(tmp_path, GPU)
    signature = signatures(meta, "engine", "split")[-1]
    ranges = Ranges.exactly((2, 256))
    graph = export(replace(signature, stage=replace(FINAL, function=final)), builder.float32_matmuls)
    other = Builder(tmp_path / "other", GPU)
    other.store.ensure_graph(other.graph_source(signature).name, lambda: graph)
    plan = built_plan(other, signature, ranges)
    Store(tmp_path).ensure(builder.spec(signature, ranges), lambda: plan)
    with pytest.raises(EngineError, match=r"final-fp16-\w+ is refused"), side_stream():
        backend("trt-split", tmp_path, "fixed").runner(meta, StepShape(2, 256))


@pytest.mark.tensorrt
def test_engines_that_tensorrt_rejects_are_ruled_out_and_the_others_draw(tmp_path, monkeypatch, caplog):
    from hydit.backends.tensorrt.build import Builder

    def ensure(builder, wanted, real=Builder.ensure):
        engines = list(wanted)
        for signature, _ in engines:
            if signature.stage.name in ("block", "decode"):
                raise EngineError(f"no {signature.stage.name} today")
        return real(builder, engines)

    monkeypatch.setattr(Builder, "ensure", ensure)
    pipeline = Pipeline(demo=True, mode="trt", engine_dir=tmp_path)
    assert pipeline("a red star", steps=2).pictures[0].settings["backend"] == "trt"
    assert "engine is ruled out: no block today" in caplog.text
    assert "engine is ruled out: no decode today" in caplog.text


@both_modes
def test_pictures_repeat_and_agree_with_eager(mode, tiny_root, engine_dir):
    request = {"size": (256, 384), "steps": 4, "guidance": 2, "seed": 0}
    fast = Pipeline(tiny_root, mode=mode, engine_dir=engine_dir, profiles="dynamic")
    first = fast("a cat", **request, images=2)
    second = fast("a cat", **request | {"seed": 1})
    fast("a dog", **request | {"guidance": 1})
    assert torch.equal(fast("a cat", **request, images=2).latents, first.latents)
    again = Pipeline(tiny_root, mode=mode, engine_dir=engine_dir, profiles="dynamic")("a cat", **request, images=2)
    assert (pixels(again.pictures[0].image) == pixels(first.pictures[0].image)).all()
    assert relative_error(second.latents[0], first.latents[1]) < 1e-2
    assert (
        relative_error(first.latents.cpu(), Pipeline(tiny_root, device="cpu")("a cat", **request, images=2).latents)
        < 1e-2
    )


@both_modes
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 8e-2), ("fp32", 1e-3)])
def test_other_precisions(mode, precision, tolerance, tiny_root, engine_dir, pipeline):
    request = {"size": (256, 256), "steps": 2, "guidance": 2}
    fast = Pipeline(tiny_root, mode=mode, precision=precision, engine_dir=engine_dir, attention="engine")
    assert relative_error(fast("a cat", **request).latents.cpu(), pipeline("a cat", **request).latents) < tolerance
    if (mode, precision) == ("trt", "fp32"):
        with pytest.raises(InputError, match="fp32 is for debugging"):
            fast("a cat", size=(1280, 1280))


@both_modes
def test_the_loop_never_waits_and_still_names_a_nan(mode, tiny_root, engine_dir):
    from hydit import Request

    fast = Pipeline(tiny_root, mode=mode, engine_dir=engine_dir)
    job = fast.resolve(Request("a cat", size=(256, 384), steps=5))
    guide = guided_denoiser(fast.model, job)

    def run(sampler):
        return sample_latents(fast.model, replace(job, sampler=sampler), guide)

    run("ddpm")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run(name) for name in ("ddpm", "ddim", "dpmms", "euler")]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(latents.isfinite().all() for latents in results)
    fast.model.denoiser.dit.blocks[3]["mlp.fc2.bias"][0] = torch.inf
    with pytest.raises(NonFiniteError, match="step 1 of 5"):
        run("ddpm")


def test_the_encoders_graphs_serve_prompts_of_every_length(tiny_root, pipeline):
    graphed, streamed = (
        Pipeline(tiny_root, mode="torch", low_vram=low).model.conditioner.encoders for low in (False, True)
    )
    with torch.inference_mode():
        graphed("a dog", "a fox", "an owl")  # The first prompts run with no graph.
    calls = []
    for encoder in (graphed.bert, graphed.t5):
        encoder.model.register_forward_hook(lambda *_: calls.append(1))
    prompts = ("", "a cat", "a cat " * 200)
    ours = graphed(*prompts)
    exact = pipeline.model.conditioner.encoders(*prompts)
    assert not calls
    assert all(map(torch.equal, ours, streamed(*prompts)))
    assert max(relative_error(ours.bert.cpu(), exact.bert), relative_error(ours.t5.cpu(), exact.t5)) < 5e-3


@both_modes
def test_accelerate_a_stock_pipeline(mode, tiny_root, engine_dir):
    from diffusers import HunyuanDiTPipeline

    pipe = HunyuanDiTPipeline.from_pretrained(tiny_root, dtype=torch.float16).to(GPU)

    def run():
        options = {"height": 256, "width": 384, "num_inference_steps": 3, "use_resolution_binning": False}
        return pipe("a cat", **options, output_type="latent", generator=torch.Generator().manual_seed(0)).images

    stock = run()
    accelerate(pipe, mode, engine_dir=engine_dir)
    assert relative_error(run(), stock) < 2e-2
    assert pipe.transformer.hosted.backend.name == mode
