"""Programs written against upstream's End2End."""

import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from adapter_files import photo, save_controlnet, save_lora
from support import ROOT, TINY, pixels, run

from hydit import Control, InputError
from hydit.config import get_args
from hydit.inference import End2End

QUICK = {"height": 256, "width": 256, "infer_steps": 2, "seed": 5}
SAME = {"size": (256, 256), "steps": 2, "seed": 5}


@pytest.mark.slow
def test_a_program_that_imports_the_script(upstream_root):
    Path("program.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from sample_t2i import inferencer\n"
        "args, gen, enhancer = inferencer()\n"
        "height, width = args.image_size\n"
        "results = gen.predict(args.prompt, height=height, width=width, seed=args.seed, negative_prompt=args.negative,"
        " infer_steps=args.infer_steps, guidance_scale=args.cfg_scale, batch_size=args.batch_size,"
        " src_size_cond=args.size_cond, use_style_cond=args.use_style_cond)\n"
        "print(enhancer, results['seed'], [image.size for image in results['images']])\n"
    )
    flags = ("--model-root", upstream_root, "--no-enhance", "--image-size", 270, 300, "--infer-steps", 1)
    reply = run(sys.executable, "program.py", *flags, "--device", "cpu")
    assert reply.stdout == "None 42 [(288, 256)]\n", reply.stderr


def test_predict_gives_the_pipelines_pictures(tiny_copy, pipeline):
    lora = save_lora(tiny_copy / "t2i/lora/style", TINY.arch)
    merged = save_lora(Path("merged"), TINY.arch, seed=1)
    controlnet = save_controlnet(tiny_copy / "t2i/controlnet/canny.pt", TINY.arch)
    gen = End2End(get_args(["--device", "cpu", "--lora-ckpt", "merged", "--sampler", "ddim"]), tiny_copy)
    tensor = torch.from_numpy(pixels(photo())).permute(2, 0, 1)[None] / 127.5 - 1
    adapters = {"image": tensor, "controlnet": "canny", "control_weight": "0.5"}
    result = gen.predict(
        "a cat", **QUICK, **adapters, negative_prompt="", lora_ctrls=[{"model": "style", "weight": 0.7}]
    )
    control = Control(photo(), weight=0.5, edges="given", model=controlnet)
    expected = pipeline("a cat", **SAME, sampler="ddim", loras=[merged, (lora, 0.7)], control=control)
    assert result["images"][0].tobytes() == expected.pictures[0].image.tobytes()
    with pytest.raises(InputError, match="needs a controlnet"):
        gen.predict("a cat", **QUICK, image=tensor)


def test_a_large_batch_a_random_seed_and_a_namespace_of_ones_own(tiny_root, pipeline):
    gen = End2End(Namespace(device="cpu"), tiny_root)
    result = gen.predict("a cat", **QUICK | {"seed": 0}, batch_size=5, src_size_cond=None)
    assert (len(result["images"]), result["seed"] != 0) == (5, True)
    expected = pipeline("a cat", **SAME | {"seed": result["seed"] + 4})
    assert result["images"][4].tobytes() == expected.pictures[0].image.tobytes()
