"""The node in a real ComfyUI, through its /prompt API.

HYDIT_TEST_COMFYUI is ComfyUI's folder, and HYDIT_TEST_COMFYUI_PYTHON the Python of its environment.
"""

import json
import time
from functools import partial

import httpx
import pytest
import torch
from real_comfyui import COMFYUI, DEEP, HAS_GPU, STREAMS, Workflow, running_comfyui
from safetensors.torch import save_file
from stream_models import checkpoint_of
from support import ROOT, gpu_with_free, until

from hydit import Request
from hydit.backends.checks import random_like, relative_error
from hydit.catalog import family_named
from hydit.components.memory import CONTEXT
from hydit.families.common.dit import matrix_names
from hydit.families.common.random_parts import EncoderSizes
from hydit.families.krea2.dit import Architecture as KreaArchitecture
from hydit.families.z_image.dit import Architecture as ZArchitecture
from hydit.request.settings import FlowSchedule
from hydit.sampling.flow import FlowSampler

pytestmark = pytest.mark.skipif(not COMFYUI, reason="set HYDIT_TEST_COMFYUI to the folder of an installed ComfyUI")

LIMIT = 2e-2 if HAS_GPU else 1e-4
GPU_MODES = [
    pytest.param("fa", marks=pytest.mark.gpu),
    pytest.param("trt", marks=[pytest.mark.gpu, pytest.mark.tensorrt]),
]


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    with running_comfyui(tmp_path_factory.mktemp("comfyui")) as server:
        yield server


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
@pytest.mark.parametrize(
    "options",
    [{}, {"size": (264, 312)}, {"batch": 5}, {"lengths": (154, 300)}],
    ids=["plain", "no multiple of 16", "a large batch", "a long prompt"],
)
def test_the_latents_are_the_stock_models(comfyui, mode, options):
    flow = Workflow()
    options = dict(options)
    options["positive"] = flow.text(1, *options.pop("lengths", ()))
    stock, ours = comfyui.run(
        flow, flow.sample(flow.load(), **options), flow.sample(flow.hydit(flow.load(), mode), **options)
    )
    assert relative_error(ours, stock) < LIMIT


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
def test_loras_before_and_after_the_node_and_changing_them(comfyui, mode):
    results = []
    plans = None
    for seed, (checkpoint, loras) in enumerate(
        [("small", []), ("small", ["one"]), ("small", ["two"]), ("small", []), ("other", ["one"])]
    ):
        flow = Workflow()
        stock = flow.load(checkpoint)
        after = flow.hydit(stock, mode)
        for name in loras:
            stock = flow.lora(stock, name)
            after = flow.lora(after, name)
        models = (stock, after, flow.hydit(stock, mode))
        expected, *ours = comfyui.run(flow, *(flow.sample(model, denoise=1 - seed / 1e6) for model in models))
        assert max(relative_error(latents, expected) for latents in ours) < LIMIT
        results.append(expected)
        plans = plans or set(comfyui.folder.rglob("*.plan"))
    assert min(relative_error(latents, results[0]) for latents in results[1:3]) > 5 * LIMIT
    assert relative_error(results[3], results[0]) < LIMIT
    assert set(comfyui.folder.rglob("*.plan")) == plans


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
def test_a_controlnet(comfyui, mode):
    flow = Workflow()
    controlled = flow("RandomControl", conditioning=flow.text(1), width=DEEP.dim)
    model = flow.load("deep")
    samples = (flow.sample(model), flow.sample(model, controlled), flow.sample(flow.hydit(model, mode), controlled))
    plain, stock, ours = comfyui.run(flow, *samples)
    assert relative_error(ours, stock) < LIMIT < relative_error(plain, stock) / 5


def sample_stream(flow, name, model, **options):
    width = STREAMS[name][1]
    positive, negative = (flow("RandomStates", seed=tokens, tokens=tokens, width=width) for tokens in (45, 9))
    empty = "EmptyFlux2LatentImage" if name == "FLUX.2 klein" else "EmptySD3LatentImage"
    latent = flow(empty, height=256, width=272, batch_size=options.pop("batch", 1))
    for seed, height in enumerate(options.pop("references", ())):
        reference = flow("RandomLatent", seed=seed, channels=128 if name == "FLUX.2 klein" else 16, height=height)
        positive, negative = (
            flow("ReferenceLatent", conditioning=one, latent=reference) for one in (positive, negative)
        )
    if method := options.pop("method", None):
        choose = partial(flow, "FluxKontextMultiReferenceLatentMethod", reference_latents_method=method)
        positive, negative = (choose(conditioning=one) for one in (positive, negative))
    return flow.sample(model, positive, latent, negative=negative, steps=2, **options)


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
@pytest.mark.parametrize("name", STREAMS)
def test_each_flow_family_with_a_lora_and_from_a_quantised_file(comfyui, name, mode):
    """On a GPU both run in bf16, so hydit must be as near its float32, which the CPU checks, as ComfyUI is."""
    flow = Workflow()
    for kind, loaded in {"plain": flow.load(name), "fp8": flow.load(f"{name} fp8")}.items():
        models = (loaded, flow.hydit(loaded, mode), flow.hydit(loaded, "torch", "fp32"))
        with_lora = [flow.lora(model, name, 2.0 if name == "Qwen-Image 1" else 1.0) for model in models]
        plain, changed = (
            comfyui.run(flow, *(sample_stream(flow, name, one) for one in row)) for row in (models, with_lora)
        )
        change = relative_error(changed[0], plain[0])
        assert change > 0.1
        # ComfyUI rounds a quantised weight again once a LoRA is in it, and hydit does not.
        limits = (LIMIT, LIMIT) if kind == "plain" else (5e-3, change / 3)
        for (stock, ours, exact), limit in zip((plain, changed), limits, strict=True):
            if HAS_GPU:
                own, theirs = relative_error(ours, exact), relative_error(stock, exact)
                print(f"{kind}: {own:.1e} from float32, and ComfyUI {theirs:.1e}; the LoRA changes {change:.1e}")
                assert own < min(1.5 * theirs, change / 3)
            else:
                assert relative_error(ours, stock) < limit


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
@pytest.mark.parametrize("patch", [6, 15, "double_block", "noise_refiner"])
def test_z_images_controlnet_and_other_patches_between_its_blocks(comfyui, patch, mode):
    """A number is that of a ControlNet's layers. On a GPU both run in bf16."""
    flow = Workflow()

    def patched(model):
        if isinstance(patch, str):
            return flow("PatchOfKind", model=model, place=patch)
        key, _ = flow("RandomZControl", dim=STREAMS["Z-Image"][0].dim, layers=patch)
        parts = {name: [key, index] for index, name in enumerate(("model_patch", "vae", "image"))}
        return flow("ZImageFunControlnet", model=model, strength=0.8, **parts)

    model = flow.load("Z-Image")
    models = (model, patched(model), patched(flow.hydit(model, mode)), flow.hydit(patched(model), mode))
    plain, stock, *ours = comfyui.run(flow, *(sample_stream(flow, "Z-Image", one) for one in models))
    change = relative_error(plain, stock)
    errors = [relative_error(latents, stock) for latents in ours]
    print(f"The patch changes {change:.1e}, and the node is {max(errors):.1e} from the stock model")
    assert max(errors) < (change / 3 if HAS_GPU else LIMIT) < change / 2


@pytest.mark.parametrize("mode", ["torch", *GPU_MODES])
@pytest.mark.parametrize(
    ("name", "method"), [("FLUX.2 klein", None), ("Qwen-Image 1", None), ("Qwen-Image 1", "index_timestep_zero")]
)
def test_edits(comfyui, name, method, mode):
    flow = Workflow()
    model = flow.load(name)
    options = {"references": (150, 9), "batch": 2, "method": method}
    edits = (sample_stream(flow, name, one, **options) for one in (model, flow.hydit(model, mode)))
    plain, stock, ours = comfyui.run(flow, sample_stream(flow, name, model, batch=2), *edits)
    assert relative_error(plain, stock) > 0.1
    assert relative_error(ours, stock) < (2 * LIMIT if HAS_GPU else LIMIT)


@pytest.mark.parametrize("name", ["Z-Image", "FLUX.2 klein"])
def test_scaled_rope_is_named(comfyui, name):
    flow = Workflow()
    numbers = {f"{kind}_{axis}": 2.0 for kind in ("scale", "shift") for axis in "xyt"}
    with pytest.raises(RuntimeError, match="rope_options"):
        comfyui.run(flow, sample_stream(flow, name, flow("ScaleROPE", model=flow.hydit(flow.load(name)), **numbers)))


def test_a_patch_inside_a_block_is_named(comfyui):
    flow = Workflow()
    model = flow("PatchOfKind", model=flow.hydit(flow.load("Z-Image")), place="attn1_patch")
    with pytest.raises(RuntimeError, match="cannot run the patch attn1_patch"):
        comfyui.run(flow, sample_stream(flow, "Z-Image", model))


@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
def test_hydits_samplers_are_comfyuis_on_the_same_sigmas(comfyui, sampler):
    flow = Workflow()
    ours = FlowSampler(Request("", sampler=sampler).resolve(family_named("Z-Image").defaults), FlowSchedule(shift=3.0))
    sigmas = ", ".join(str(timestep / 1000) for timestep in [*ours.timesteps.tolist(), 0])
    chosen = flow("KSamplerSelect", sampler_name=sampler)
    (expected,) = comfyui.run(flow, flow("SampleToyModel", sampler=chosen, sigmas=sigmas, model=flow.load("Z-Image")))
    latents = torch.linspace(-2, 2, 64).view(1, 1, 8, 8)
    for timestep in ours.timesteps:
        sigma = timestep / 1000
        latents, _ = ours.step((latents - torch.sin(3 * latents + sigma)) / sigma, timestep, latents, None)
    assert relative_error(latents, expected) < 1e-5


def test_a_dynamic_patcher_gives_a_plain_one_whose_weights_comfyui_can_free(comfyui):
    flow = Workflow()
    stock = flow.load("Z-Image")
    ours = flow("RequirePlainPatcher", model=flow.hydit(flow("AsDynamic", model=stock)))
    latents = comfyui.run(flow, *(sample_stream(flow, "Z-Image", model, batch=9) for model in (ours, stock)))
    assert relative_error(*latents) < (0.1 if HAS_GPU else LIMIT)  # There, both run in bf16.


def test_hires_with_another_schedule_and_after_unloading(comfyui):
    for seed in (0, 1):
        flow = Workflow()
        results = []
        for model in (flow.load(), flow.hydit(flow.load())):
            model = flow("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)
            first = flow.sample(model, seed=seed)
            larger = flow("LatentUpscaleBy", samples=first, upscale_method="bilinear", scale_by=1.5)
            results.append(flow.sample(model, latent=larger, denoise=0.5))
        stock, ours = comfyui.run(flow, *results)
        assert relative_error(ours, stock) < LIMIT
        httpx.post(f"{comfyui.url}/free", json={"unload_models": True})


def test_what_cannot_run_is_named(comfyui):
    flow = Workflow()
    layers = {"double_layers": "1", "single_layers": "", "start_percent": 0.0, "end_percent": 1.0}
    skipping = flow("SkipLayerGuidanceDiT", model=flow.hydit(flow.load()), scale=3.0, rescaling_scale=0.0, **layers)
    with pytest.raises(RuntimeError, match=r"cannot run the dit patch of \('double_block', 1\)"):
        comfyui.run(flow, flow.sample(skipping))

    flow = Workflow()
    hook = flow("CreateHookLoraModelOnly", lora_name="one.safetensors", strength_model=1.0)
    hooked = flow("ConditioningSetProperties", cond_NEW=flow.text(1), hooks=hook, strength=1.0, set_cond_area="default")
    with pytest.raises(RuntimeError, match="cannot run a LoRA hook"):
        comfyui.run(flow, flow.sample(flow.hydit(flow.load()), hooked))

    flow = Workflow()
    with pytest.raises(RuntimeError, match="cannot run TorchCompileModel"):
        comfyui.run(flow, flow.sample(flow("TorchCompileModel", model=flow.hydit(flow.load()), backend="inductor")))

    flow = Workflow()
    with pytest.raises(RuntimeError, match="this MODEL is a SDXL, and the node runs HunyuanDiT"):
        comfyui.run(flow, flow.sample(flow.hydit(flow("OtherArchitecture", model=flow.load()))))


def test_cancel_ends_one_time_work_and_the_next_run_is_right(comfyui):
    """Calibration stands for engine builds, which need a GPU. Both report through the same call."""
    from websockets.sync.client import connect

    flow = Workflow()
    with connect(comfyui.url.replace("http", "ws") + "/ws", proxy=None) as events:
        prompt_id, _ = comfyui.submit(flow, flow.sample(flow.hydit(flow.load(), precision="int8"), steps=7))
        progress = next(event["data"] for event in map(json.loads, events) if event["type"] == "progress")
        httpx.post(f"{comfyui.url}/interrupt")
    assert progress["max"] == 32
    assert comfyui.outcome(prompt_id)["status"]["messages"][-1][0] == "execution_interrupted"
    assert not list(comfyui.folder.glob("models/hydit/scales/*"))
    flow = Workflow()
    stock, ours = comfyui.run(flow, flow.sample(flow.load(), seed=9), flow.sample(flow.hydit(flow.load()), seed=9))
    assert relative_error(ours, stock) < LIMIT


@pytest.mark.parametrize("name", ["text_to_image", "z_image_turbo", "krea_2_turbo", "flux_2_klein", "qwen_image_2512"])
def test_the_example_workflow_fits_the_nodes(comfyui, name):
    known = httpx.get(f"{comfyui.url}/object_info", timeout=60).json()
    for node in json.loads((ROOT / f"example_workflows/{name}.json").read_bytes())["nodes"]:
        inputs = known[node["type"]]["input"]["required"]
        assert all(inputs[link["name"]][0] == link["type"] for link in node["inputs"])
        outputs = [output["type"] for output in node["outputs"]]
        assert outputs == known[node["type"]]["output"][: len(outputs)]  # ComfyUI's own nodes gain outputs.
        assert len(node["widgets_values"]) == len(inputs) - len(node["inputs"]) + ("seed" in inputs)


@pytest.mark.parametrize("mode", GPU_MODES)
def test_at_full_size_the_weights_are_there_once(comfyui, mode):
    def seconds(accelerated, steps):
        flow = Workflow()
        model = flow.hydit(flow.load("full"), mode) if accelerated else flow.load("full")
        start = time.perf_counter()
        comfyui.run(flow, flow.sample(model, size=(1024, 1024), steps=steps))
        return time.perf_counter() - start

    def step_and_memory(accelerated):
        seconds(accelerated, 2)
        step = (seconds(accelerated, 23) - seconds(accelerated, 3)) / 20
        (device,) = httpx.get(f"{comfyui.url}/system_stats").json()["devices"]
        return step, device["torch_vram_total"] - device["torch_vram_free"]

    stock_step, _ = step_and_memory(False)  # ComfyUI's dynamic manager keeps weights where PyTorch counts none.
    step, memory = step_and_memory(True)
    print(
        f"{mode}: {1000 * step:.1f} ms a step and {memory / 1e9:.1f} GB, against ComfyUI's {1000 * stock_step:.1f} ms"
    )
    assert 2.9e9 < memory < 5e9  # Each copy is 3 GB.


def save_z_image_in_both_precisions(folder, arch):
    """Its INT8 is ComfyUI's own kind, with rotation."""
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    checkpoint = checkpoint_of("Z-Image", arch)
    generator = torch.Generator("cuda" if HAS_GPU else "cpu").manual_seed(0)
    weights = random_like(checkpoint.meta_dit(torch.bfloat16).weights, generator)
    state = {key: tensor.bfloat16() for key, tensor in checkpoint.namings[-1].state(weights).items()}
    save_file(state, folder / "whole bf16.safetensors")
    rotation = {"convrot": True, "convrot_groupsize": 256}
    layers = [name.removesuffix(".weight") for name in matrix_names(arch.stepped_blocks)]
    layers = [layer for layer in layers if f"{layer}.weight" in state]
    for layer in layers:
        stored, described = TensorWiseINT8Layout.quantize(state[f"{layer}.weight"], per_channel=True, **rotation)
        state |= {f"{layer}.weight": stored, f"{layer}.weight_scale": described.scale}
    formats = {"layers": {layer: {"format": "int8_tensorwise", **rotation} for layer in layers}}
    save_file(state, folder / "whole int8.safetensors", {"_quantization_metadata": json.dumps(formats)})


@pytest.mark.gpu
def test_z_image_at_full_size_beside_comfyuis_own(comfyui):
    """With -s, it prints the time of a step."""
    arch = ZArchitecture()
    save_z_image_in_both_precisions(comfyui.folder / "models/diffusion_models", arch)
    torch.cuda.empty_cache()

    def sample(precision, mode, steps):
        flow = Workflow()
        model = flow.hydit(flow.load("whole bf16"), mode, precision) if mode else flow.load(f"whole {precision}")
        text = flow("RandomStates", seed=0, tokens=45, width=arch.text_dim)
        latent = flow("EmptySD3LatentImage", height=1024, width=1024, batch_size=1)
        start = time.perf_counter()
        (latents,) = comfyui.run(flow, flow.sample(model, text, latent, negative=text, steps=steps, cfg=1.0))
        return latents, time.perf_counter() - start

    expected = None
    errors = []
    for precision, mode in (("bf16", None), ("int8", None), ("bf16", "fa"), ("int8", "fa")):
        latents, _ = sample(precision, mode, 2)
        expected = latents if expected is None else expected
        step = (sample(precision, mode, 33)[1] - sample(precision, mode, 3)[1]) / 30
        errors.append(relative_error(latents, expected))
        print(f"{mode or 'ComfyUI'} in {precision}: {1000 * step:.1f} ms a step, {errors[-1]:.1e} from ComfyUI in bf16")
    assert max(errors) < 0.15


def save_krea_2(models, arch, device):
    """Save its DiT and its text encoder in bf16."""
    from transformers import Qwen3VLModel

    generator = torch.Generator(device).manual_seed(0)
    checkpoint = checkpoint_of("Krea 2", arch)
    with torch.device("meta"):
        encoder = Qwen3VLModel(
            EncoderSizes(vision_layers=24, vision_dim=1024).vision_language_config(arch.text_dim)
        ).bfloat16()
    files = {
        "diffusion_models": checkpoint.namings[-1].state(checkpoint.meta_dit(torch.bfloat16).weights),
        "text_encoders": encoder.state_dict(prefix="model."),
    }
    for folder, like in files.items():
        state = {key: random_like({key: tensor}, generator)[key].bfloat16().cpu() for key, tensor in like.items()}
        state = {key: tensor.flatten() if key.endswith(".mod.lin") else tensor for key, tensor in state.items()}
        save_file(state, models / folder / "whole krea.safetensors")


def krea_2_workflow(comfyui, prompt, side):
    """Run the example's nodes, and return the latents."""
    flow = Workflow()
    clip = flow("CLIPLoader", clip_name="whole krea.safetensors", type="krea2")
    positive, negative = (flow("CLIPTextEncode", clip=clip, text=text) for text in (prompt, ""))
    latent = flow("EmptySD3LatentImage", height=side, width=side, batch_size=1)
    samples = flow.sample(flow.hydit(flow.load("whole krea"), "auto"), positive, latent, negative=negative, cfg=1.0)
    image = flow("VAEDecode", samples=samples, vae=flow("RandomQwenVae", dim=96))
    flow("SaveImage", images=image, filename_prefix="krea")
    return comfyui.run(flow, samples)[0]


@pytest.mark.gpu
def test_krea_2s_example_workflow_runs_on_12_gib(comfyui):
    """It needs the GPU to itself. For the second prompt, the text encoder needs the DiT's room."""
    save_krea_2(comfyui.folder / "models", KreaArchitecture(), "cuda")
    httpx.post(f"{comfyui.url}/free", json={"unload_models": True, "free_memory": True})
    until(lambda: httpx.get(f"{comfyui.url}/system_stats").json()["devices"][0]["torch_vram_total"] < 0.2e9)
    with gpu_with_free(11 * 2**30 - CONTEXT):  # ComfyUI already has its own.
        fox, dog, again = (krea_2_workflow(comfyui, prompt, 1024) for prompt in ("a fox", "a dog", "a fox"))
    assert fox.isfinite().all()
    assert relative_error(again, fox) < 1e-3 < relative_error(dog, fox)
    assert len(list(comfyui.folder.glob("output/krea*.png"))) >= 2
