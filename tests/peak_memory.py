"""Draw two pictures as a card of some GiB would, in a process of its own, and print the memory that they took.

python tests/peak_memory.py 8 '{"model_root": "z-image-turbo", "precision": "int8"}' '{"loras": ["style"]}'
"""

import json
import sys

import psutil
import torch
from PIL import Image

from hydit.components import memory

MAPPED_FILES = (".safetensors", ".so")


def main(card, settings, request):
    memory.card_bytes = lambda device: card * 2**30
    from hydit import Pipeline, Request
    from hydit.tools.bench.run import PeakMemory

    request["edit"] = [Image.open(path) for path in request.get("edit", ())]
    reserved = {}

    def on_phase(name):
        reserved[f"{len(reserved)} before {name}"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
        torch.cuda.reset_peak_memory_stats()

    gpu = PeakMemory(torch.device("cuda", 0))
    with gpu:
        pipeline = Pipeline(settings.pop("model_root"), **settings)
        for prompt in ("a fox", "a red fox in the snow, " * 20):
            pipeline.generate(Request(prompt, steps=2, **request), on_phase=on_phase)
    on_phase("the end")
    maps = psutil.Process().memory_maps()
    host = sum(one.rss for one in maps if not any(ending in one.path for ending in MAPPED_FILES))
    print(json.dumps({"gpu": gpu.gigabytes, "host": host / 1e9, "reserved by PyTorch": reserved}))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
