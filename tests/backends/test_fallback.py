"""One backend giving way to the next, on the CPU. The backends here are eager PyTorch with a real fault added."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from adapter_files import save_lora
from support import PROMPT, TINY, hydit

from hydit import InputError, Pipeline
from hydit.backends import choose
from hydit.backends.base import Backend, Variant
from hydit.components import graphs
from hydit.errors import EngineError
from hydit.families.hunyuandit.stages import BLOCK
from hydit.stages.stage import run_eagerly

QUICK = {"size": (256, 256), "steps": 1, "guidance": 1}


class Narrow(Backend):
    """It overflows once a weight of a block passes `limit`."""

    graphs = True

    def __init__(self, name, limit):
        super().__init__()
        self.name = name
        self.limit = limit

    def variants(self, dit, shape):
        yield Variant(self, self.name, "", lambda: self.load(shape.batch, shape.seq_len))

    def load(self, batch, tokens):
        if self.limit is None:
            raise RuntimeError("it does not load")

        def run(stage, weights, *inputs):
            outputs = run_eagerly(stage, weights, *inputs)
            overflows = stage is BLOCK and weights["attn1.Wqkv.weight"].abs().max() > self.limit
            return (outputs[0] * torch.inf,) if overflows else outputs

        return run


@pytest.fixture
def limits(monkeypatch):
    """For each backend, fastest first."""
    limits = {"trt": 2, "fa": torch.inf}
    monkeypatch.setattr(choose, "_obstacle", lambda mode, device: None)
    monkeypatch.setattr(choose, "_create", lambda mode, *_: Narrow(mode, limits[mode]) if mode in limits else Backend())
    monkeypatch.setattr(choose, "_block_times", lambda *_: {"trt": 1, "fa": 2})
    monkeypatch.setattr("hydit.pipeline.pipeline.check_and_start_building", lambda *_: None)
    monkeypatch.setattr("hydit.backends.denoiser.side_stream", nullcontext)
    monkeypatch.setattr("hydit.backends.denoiser.can_capture", lambda: False)
    return limits


@pytest.fixture
def load(tiny_root, limits, without_decoding):
    save_lora(Path("strong"), TINY.arch, gain=2)
    save_lora(Path("overflowing"), TINY.arch, gain=3000)
    return lambda mode: Pipeline(tiny_root, device="cpu", mode=mode, precision="fp16")


def backend_of(pipeline, *loras):
    (picture,) = pipeline(PROMPT, loras=loras, **QUICK).pictures
    assert picture.settings["backend"] == pipeline.backend.name
    return pipeline.backend.name


def test_a_lora_that_one_backend_fails_rules_it_out_for_that_lora_alone(load, caplog):
    pipeline = load("auto")
    assert backend_of(pipeline, "strong") == "fa"
    assert "Using fa instead, because trt is wrong on these weights: block" in caplog.text
    assert backend_of(pipeline) == "trt"
    assert backend_of(load("trt")) == "trt"
    assert backend_of(load("trt"), "strong:0.01") == "trt"
    with pytest.raises(EngineError, match="trt is wrong on these weights"):
        backend_of(load("trt"), "strong")


def test_a_lora_does_not_escape_an_earlier_pass_and_each_is_checked_once(load, caplog):
    pipeline = load("auto")
    with caplog.at_level("INFO", "hydit"):
        assert [backend_of(pipeline, *loras) for loras in ([], ["strong"], [], ["strong"])] == ["trt", "fa"] * 2
    assert (caplog.text.count("Checking trt"), caplog.text.count("Checking fa")) == (2, 1)


def test_what_pytorch_overflows_too_is_bad_input_and_no_verdict(load, caplog):
    pipeline = load("auto")
    with pytest.raises(InputError, match="overflow in PyTorch too, in the embed stage"):
        backend_of(pipeline, "overflowing")
    assert "instead" not in caplog.text
    assert not Path("ckpts/engines/checks.json").exists()
    assert backend_of(pipeline) == "trt"


def test_eager_pytorch_is_last_and_goes_by_its_own_name(load, limits, tiny_root, capsys):
    limits.update(trt=None, fa=0)
    pipeline = load("auto")
    latents = pipeline(PROMPT, **QUICK).latents
    assert pipeline.backend.name == "torch"
    assert ": torch, PyTorch" in str(pipeline)
    assert torch.equal(latents, load("torch")(PROMPT, **QUICK).latents)
    flags = ("--model-root", tiny_root, "--device", "cpu", "--precision", "fp16", "--image-size", 256, "--steps", 2)
    assert hydit("verify", *flags, "--prompt", "a cat") == 1
    assert "FAILED: trt was ruled out, and torch drew the pictures" in capsys.readouterr().out


def test_a_timing_does_not_outlive_the_kernels(tiny_root, monkeypatch):
    pipeline = Pipeline(tiny_root, device="cpu")
    backends = {name: Narrow(name, torch.inf) for name in ("trt", "fa")}
    timings = iter([1, 2, 1, 0.5])
    monkeypatch.setattr(choose, "contest", partial(choose.contest, timer=lambda _: next(timings)))
    monkeypatch.setattr(choose, "side_stream", nullcontext)

    def time_of_fa():
        return choose._block_times(backends, pipeline.config.settings, pipeline.model.denoiser.dit, (256, 256))["fa"]

    assert time_of_fa() == time_of_fa() == 2
    backends["fa"].code = lambda dit: "new kernels"
    assert time_of_fa() == 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["reads on the host", "escapes the graph", "none"])
def test_a_graph_that_fails_or_differs_gives_way_to_its_function(fault, caplog):
    other = torch.cuda.Stream()
    kept = torch.zeros(4, device="cuda")

    def double(x):
        if fault == "reads on the host":
            x.sum().item()
        if fault == "escapes the graph":
            if not torch.cuda.is_current_stream_capturing():
                other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                kept.copy_(x)
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().wait_stream(other)
            x = kept
        return (2 * x,)

    run = graphs.capture(double, [torch.ones(4, device="cuda")], "this", torch.cuda.graph_pool_handle())
    assert (
        isinstance(run, graphs.Graph) == (fault == "none") == ("Running this without a CUDA graph" not in caplog.text)
    )
    x = torch.randn(4, device="cuda")
    assert torch.equal(run(x)[0], 2 * x)
    torch.cuda.empty_cache()
    assert isinstance(graphs.capture(lambda x: (x + 1,), [x], "the next"), graphs.Graph)
