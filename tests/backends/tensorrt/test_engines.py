"""Building real engines, and the folder that keeps them. TensorRT-RTX needs no GPU for this."""

import ast
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import ROOT, TINY, built_plan, hydit, run

from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.profiles import Profiles, Ranges, Use, record_use
from hydit.backends.tensorrt.signature import Signature, signatures
from hydit.backends.tensorrt.store import Store
from hydit.errors import EngineError
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.calibration import quantize_meta_dit
from hydit.families.hunyuandit.dit import ControlNet, HunyuanDiT
from hydit.families.hunyuandit.stages import BLOCK
from hydit.stages.quantization import FP8, INT8

pytestmark = pytest.mark.tensorrt
GPU = torch.device("cuda", 0) if torch.cuda.is_available() else None
RANGES = Ranges.dynamic(Profiles().settle((1024, 1024), float32=False))
SMALL = (signatures(HunyuanDiT.meta(TINY.arch, torch.float16), "engine", "split")[-1], RANGES)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    builder = Builder(tmp_path_factory.mktemp("engines"), GPU)
    assert builder.ensure([SMALL]) == 1
    return builder.store.folder


@pytest.fixture
def builder(original):
    return Builder(shutil.copytree(original, Path("ckpts/engines")), GPU)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float32, FP8, INT8], ids=["bf16", "fp32", "fp8", "int8"])
def test_the_full_size_block_builds_in_other_precisions(precision):
    meta = HunyuanDiT.meta(Architecture(), precision if isinstance(precision, torch.dtype) else torch.float16)
    if precision in (FP8, INT8):
        meta = quantize_meta_dit(meta, [], precision)
    ranges = Ranges.dynamic(Profiles().settle((1024, 1024), float32=precision is torch.float32))
    plan = built_plan(Builder(Path(), GPU), Signature.of(BLOCK, meta.sizes, meta.blocks[0]), ranges)
    assert 1e5 < len(plan) < 20e6


def test_every_release_shares_one_set_of_engines():
    new, old = (
        signatures(HunyuanDiT.meta(Architecture(style=style), torch.float16), "engine", "split")
        for style in (False, True)
    )
    assert new == old


@pytest.mark.slow
def test_a_controlnet_needs_no_engine_of_its_own_and_the_ip_adapters_builds():
    arch = Architecture()
    plain = HunyuanDiT.meta(arch, torch.float16)
    shapes = arch.controlnet_shapes().items()
    controlnet = ControlNet(
        arch, {name: torch.empty(shape, dtype=plain.dtype, device="meta") for name, shape in shapes}
    )
    assert signatures(HunyuanDiT(arch, plain.weights, controlnet), "engine", "split") == signatures(
        plain, "engine", "split"
    )
    with_picture = signatures(HunyuanDiT(arch, plain.weights, ip_adapter=plain), "split")
    (added,) = set(with_picture) - set(signatures(plain, "split"))
    assert 1e5 < len(built_plan(Builder(Path(), GPU), added, RANGES)) < 20e6


def test_a_sound_engine_is_not_built_again(builder):
    assert builder.ensure([SMALL]) == 0


@pytest.mark.parametrize(
    ("suffix", "damage", "reason"),
    [(".plan", lambda data: data[:-1], "checksum"), (".json", lambda data: data[:50], "unreadable")],
)
def test_a_damaged_engine_is_rebuilt_with_the_reason(builder, suffix, damage, reason, caplog):
    name = builder.spec(*SMALL).name
    path = builder.store.folder / f"{name}{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    assert builder.ensure([SMALL]) == 1
    assert reason in caplog.text
    assert builder.store.damage(name) is None


def test_a_stale_engine_is_replaced_with_the_reason(builder, caplog, capsys):
    spec = builder.spec(*SMALL)
    store = builder.store
    plan = store.plan(spec.name)
    store.remove(spec.name)
    old = replace(spec, library="TensorRT 10.8.0.43")
    store.ensure(old, lambda: plan)
    with caplog.at_level("INFO", "hydit"):
        assert builder.ensure([SMALL]) == 1
    assert "its library is TensorRT 10.8.0.43" in caplog.text

    assert hydit("engines") == 0
    assert sorted(line.endswith("ready") for line in capsys.readouterr().out.splitlines()) == [False, True]
    assert hydit("engines", "inspect", old.name) == 0
    assert json.loads(capsys.readouterr().out)["status"].startswith("stale: TensorRT 10.8")
    assert hydit("engines", "remove") == hydit("engines", "remove", "../x") == 2
    assert hydit("engines", "remove", "--stale") == 0
    assert store.names() == [spec.name]


def test_the_name_follows_every_part_of_the_recipe(builder):
    spec = builder.spec(*SMALL)
    assert len({replace(spec, **{field: "other"}).name for field in vars(spec)} - {spec.name}) == len(vars(spec))


def test_an_interrupted_build_leaves_nothing(builder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    store = Store(Path("new"))
    spec = builder.spec(*SMALL)
    with pytest.raises(KeyboardInterrupt):
        store.ensure(spec, interrupt)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.ensure(spec, lambda: builder.store.plan(spec.name))
    assert {path.name for path in store.folder.iterdir()} <= {".locks"}


@pytest.mark.slow
def test_two_builds_at_once_share_the_work(tiny_root):
    command = (sys.executable, "-m", "hydit", "build", "--model-root", tiny_root, "--engine-dir", Path("e").resolve())
    with ThreadPoolExecutor(2) as pool:
        flags = ("--trt-attention", "split", "--trt-vae", "torch", "--max-size", 512)
        replies = list(pool.map(lambda _: run(*command, *flags, cwd=ROOT), range(2)))
    assert [reply.returncode for reply in replies] == [0, 0]
    assert sum(reply.stderr.count("Built ") for reply in replies) == 5
    store = Store(Path("e"))
    assert [store.damage(name) for name in store.names()] == [None] * 5


@pytest.mark.linux("TensorRT: under Wine, Windows' crashes on this profile")
def test_a_failed_build_quotes_the_cause(builder):
    signature, _ = SMALL
    backwards = replace(RANGES, least=(9, 256))
    with pytest.raises(EngineError, match=r"(?s)could not build the final engine:.*(profile|MIN|min)"):
        built_plan(builder, signature, backwards)


def test_damaged_kernel_caches_are_dropped():
    store = Store(Path())
    store.write_kernels("x", b"machine code")
    assert store.read_kernels("x") == b"machine code"
    Path("x.kernels").write_bytes(Path("x.kernels").read_bytes()[:-1])
    assert store.read_kernels("x") is None


def test_options_and_use_decide_the_profiles():
    from hydit.cli import build, make_parser

    def profiles(*flags):
        chosen = build._profiles(make_parser().parse_args(["build", "--engine-dir", ".", *flags]))
        chosen.write(Path())
        settled = Profiles.read(Path()).settle((1024, 1024), float32=False)
        shapes = dict.fromkeys("{}x{}".format(*use.shape) for use in settled.fixed)
        return f"{Ranges.dynamic(settled)}, fixed {' '.join(shapes) or 'none'}"

    assert profiles() == "batch 1-8 x tokens 256-16800, fixed 2x4096 1x4096"
    assert profiles("--max-size", "768", "--max-images", "2") == "batch 1-4 x tokens 256-2304, fixed none"
    assert profiles("--fixed-size", "512") == "batch 1-4 x tokens 256-2304, fixed 1x1024 2x1024"
    for use in [Use(2, 768, 1280), Use(2, 1280, 768), Use(8, 1024, 1024)]:
        record_use(Path(), use)
    assert profiles("--reset", "--tuned") == "batch 1-8 x tokens 256-16800, fixed 2x4096 1x4096 2x3840 8x4096"
    assert hydit("build", "--min-size", 1024, "--max-size", 512) == hydit("build", "--max-images", 9) == 2


@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt-lean-cu13")
def test_plain_tensorrt_has_the_calls_that_run_an_engine():
    tree = ast.parse((ROOT / "hydit/backends/tensorrt/engine.py").read_text())
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    calls = {node.attr for node in attributes if ast.unparse(node.value) == "self._context"}
    assert {"execute_async_v3", "set_device_memory"} < calls
    code = (
        "import tensorrt_lean as t; t.ExecutionContextAllocationStrategy.USER_MANAGED; t.Runtime;"
        f"[getattr(t.IExecutionContext, name) for name in {calls}];"
        "print(t.ICudaEngine.create_execution_context.__doc__, t.IExecutionContext.set_device_memory.__doc__)"
    )
    reply = run(sys.executable, "-c", code)
    assert reply.returncode == 0, reply.stderr
    assert "strategy: " in reply.stdout
    assert "size: " in reply.stdout
