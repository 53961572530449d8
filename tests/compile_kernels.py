"""Compile some families' blocks for a compute capability, with no GPU, and print what each kernel takes.

python tests/compile_kernels.py 8 6 HunyuanDiT "Krea 2"
"""

import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hydit.backends.fused import int8_attention, matmul, prompt_attention
from hydit.backends.fused.backend import run_fused
from hydit.catalog import family_named
from hydit.stages.stage import StepShape

reported = set()


def compile_only(function, *arguments, grid, warmup, run=JITFunction.run, **options):
    kernel = run(function, *arguments, grid=grid, warmup=True, **options)
    if kernel.hash in reported:
        return
    reported.add(kernel.hash)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    print(f"{kernel.name} shared {kernel.metadata.shared} stack {stack} registers {registers}")


def empty(ports, sizes, weights, dtype=None):
    settled = (port.settled(sizes, weights, dtype) for port in ports)
    return [
        torch.empty(port.at(StepShape(1, 4096, 128, reference=512).sizes), dtype=port.dtype, device="meta")
        for port in settled
    ]


def empty_outputs(sizes, stage, weights, x):
    return [output[:, : x.shape[1]].contiguous() for output in empty(stage.outputs, sizes, weights)]


def attention(q, *others):
    prompt_attention.attend_with_logsumexp = lambda *_: (q.new_empty(q.shape), q.new_empty(1, dtype=torch.float32))
    return prompt_attention.attend_in_two("flash", q, *others)


def run_block(dit, **options):
    for stage, weights in dit.block_calls():
        run_fused(stage, weights, *empty(stage.inputs, dit.sizes, weights, dit.dtype), **options)


def main(major, minor, families):
    target = GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    JITFunction.run = compile_only
    matmul.is_hopper = int8_attention.is_hopper = lambda device: (major, minor) == (9, 0)
    own = matmul.tilings
    gpu = torch.device("cuda")
    for index in range(len(own(gpu, has_residual=False))):  # Each tiling by itself, so that none has to be timed.
        matmul.tilings = lambda _, has_residual, index=index: own(gpu, has_residual)[: index + 1][-1:]
        for family in map(family_named, families[: 2 if index else None]):  # Further matmuls differ only in size.
            if "fp16" in family.features.precisions:
                for precision in ("fp16", "int8", "fp8") if (major, minor) >= (8, 9) else ("fp16", "int8"):
                    run_block(family.released_checkpoint().quantized(precision).meta_dit(torch.float16))
                continue
            for precision in ("bf16", "int8"):
                dit = family.released_checkpoint().quantized(precision).meta_dit(torch.bfloat16)
                run_block(dit, attention=attention)
                run_block(dit, attention=attention, run=partial(empty_outputs, dit.sizes))
            run_block(dit, attention=int8_attention.attend_in_int8)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
