"""Records a released hydit's flags and documented calls: PYTHONPATH=ITS_CHECKOUT python tests/released/record.py

The other files in files/ were stored by commits 194faa2, 7ead8dc and d240530, and never change.
"""

import json
from pathlib import Path

from interface import DOCUMENTED, describe_flags, describe_name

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
    """Each row's key and seed, from the plan that `hydit batch` makes to go on with a batch of d240530's."""
    from hydit.cli import batch, make_parser

    stored = json.loads((FILES / "batch-keys.json").read_text())[" ".join(flags)]
    entry = json.loads((FILES / "d240530/batch/batch.jsonl").read_text().splitlines()[0])
    Path("results").mkdir(exist_ok=True)
    Path("results/batch.jsonl").write_text(json.dumps(entry | {"key": stored[0].split()[0]}))
    plan = batch._prompt_rows(make_parser().parse_args(["batch", "rows.jsonl", *QUICK, *flags]))
    return [f"{row.key} {row.request.seed}" for row in sorted(plan, key=lambda row: row.number)]


def write_json(name, record):
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items()]
    (FILES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write_json("flags.json", describe_flags())
    write_json("names.json", {name: describe_name(name) for name in DOCUMENTED})
