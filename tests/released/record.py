"""Fills files/ from a released hydit: PYTHONPATH=ITS_CHECKOUT python tests/released/record.py

The files there were made by commit 194faa2. It needs TensorRT-RTX, and no GPU.
"""

import ast
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from interface import PUBLIC_MODULES, describe_flags, describe_name

import hydit
from hydit.cli import main

FILES = Path(__file__).absolute().parent / "files"
QUICK = ["--demo", "--device", "cpu", "--infer-steps", "2"]
ROWS = [
    {"prompt": "a red star"},
    {"prompt": "a red star"},
    {"prompt": "黑色背景上的黄色星形", "negative": "none", "seed": 42, "guidance": "3,5", "#id": "A-1"},
    {"prompt": "a red star", "height": 256, "width": 272, "steps": 1, "sampler": "Euler", "images": 2},
    {"prompt": "a red star", "size": "256", "size_cond": [512, 768], "cache_interval": 2, "guidance_interval": "0 500"},
    {"prompt": "a red star", "lora": "one:0.5|one", "image": "./photo.png", "strength": 1, "fit": "crop"},
    {"prompt": "a red star", "lora": "none", "image": "photo.png", "mask": "photo.png"},
    {"prompt": "a red star", "condition_image_path": "photo.png", "controlnet": "depth.pt", "control_weight": 1},
    {"prompt": "a red star", "condition_image_path": "photo.png", "controlnet": "depth.pt", "control_type": "depth"},
    {"prompt": "a red star", "ref_image_path": "photo.png", "ip_adapter": "ip", "i_scale": 0.5},
]
BATCH_FLAGS = [
    [],
    ["--negative", "blue", "--image-size", "256", "--seed", "7", "--cfg-scale", "1", "--sampler", "ddim"],
    ["--size-cond", "640", "--cache-interval", "3", "--guidance-interval", "1", "900", "--preset", "fast"],
    ["--lora", "one:2", "--image", "./photo.png", "--strength", "0.5", "--fit", "pad", "--beta-end", "0.02"],
    ["--condition-image-path", "photo.png", "--controlnet", "./depth.pt", "--control-edges", "given"],
    ["--ref-image-path", "photo.png", "--ip-adapter", "ip/", "--batch-size", "2", "--precision", "fp32"],
]


def write_batch_inputs(arch):
    from adapter_files import photo, save_controlnet, save_ip_adapter, save_lora

    photo().save("photo.png")
    save_lora(Path("one"), arch)
    save_controlnet(Path("depth.pt"), arch)
    save_ip_adapter(Path("ip"), arch)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


def batch_keys(flags):
    """Each row's key and seed, from the plan that `hydit batch` makes."""
    from hydit.cli import batch, make_parser

    plan = batch._plan(make_parser().parse_args(["batch", "rows.jsonl", *QUICK, *flags]))
    return [f"{row.key} {row.request.seed}" for row in sorted(plan, key=lambda row: row.number)]


def public_names():
    for module in PUBLIC_MODULES:
        source = Path(hydit.__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names = [name.id for target in targets if target for name in ast.walk(target) if isinstance(name, ast.Name)]
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names = [node.name]
            if isinstance(node, ast.ClassDef):
                names += [f"{node.name}.{item.name}" for item in node.body if isinstance(item, ast.FunctionDef)]
            for name in names:
                if name != "log" and "._" not in f".{name}":
                    yield f"hydit.{module}.{name}"


def write_json(name, record):
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items()]
    (FILES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record_engine_folder():
    """The records of one small engine. Its plan is left out, since any other hydit rebuilds it."""
    from hydit.backends.measurements import remembered
    from hydit.backends.tensorrt.profiles import Use, record_use
    from hydit.backends.tensorrt.store import Store

    folder = Path("engines")
    flags = ["--trt-attention", "engine", "--trt-vae", "torch", "--max-images", "2", "--fixed-size", "256", "384"]
    assert main(["build", "--demo", "--engine-dir", "engines", *flags]) == 0
    (manifest,) = folder.glob("merge-*.json")
    Store(folder).record_choice(manifest.stem, "a case on a GPU", {"choice": "engine", "ms": {"engine": 1.5}})
    record_use(folder, Use(2, 256, 384))
    remembered(folder, ["a GPU", "a case"], lambda: {"trt": 1.5, "fa": 2.5})
    (FILES / "engines").mkdir(exist_ok=True)
    for name in (manifest.name, "profiles.json", "usage.json", "backends.json"):
        shutil.copy(folder / name, FILES / "engines")


def record():
    write_json("flags.json", describe_flags())
    write_json("names.json", {name: describe_name(name) for name in public_names()})
    write_batch_inputs(hydit.Pipeline(demo=True, device="cpu").arch)
    write_json("batch-keys.json", {" ".join(flags): batch_keys(flags) for flags in BATCH_FLAGS})

    Path("prompts.txt").write_text("a red star on a white background\n")
    assert main(["batch", "prompts.txt", *QUICK, "--results-dir", "batch"]) == 0
    shutil.copytree("batch", FILES / "batch", ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    scales = str(FILES / "scales.safetensors")
    assert main(["calibrate", "--demo", "--precision", "int8", "--prompt", "a red star", "--output", scales]) == 0
    shutil.copy(Path(hydit.__file__).with_name("demo_model") / "hydit.json", FILES)
    record_engine_folder()


if __name__ == "__main__":
    sys.path.append(str(Path(hydit.__file__).parents[1] / "tests"))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record()
