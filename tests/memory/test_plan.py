"""The plan of memory for the released sizes, and small models that follow a plan on the CPU."""

import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from stream_models import FLUX_3, KREA, QWEN
from support import CPU, QUICK, hydit
from torch.multiprocessing.reductions import StorageWeakRef
from z_models import save_z_lora

from hydit import InputError, Pipeline, Request
from hydit.backends import memory_plan
from hydit.backends.checks import relative_error
from hydit.backends.memory_plan import MemoryPlan, MemoryPlanner, Placement
from hydit.catalog import family_named
from hydit.components import memory
from hydit.components.memory import HostMemory
from hydit.components.streaming import spread
from hydit.pictures import read_settings
from hydit.pipeline.workload import workload_of
from hydit.request.settings import WHOLE, Pieces, Settings

GIB = 2**30
GPU = torch.device("cuda", 0)
FAMILIES = ["HunyuanDiT", "Z-Image", KREA, QWEN]


@pytest.fixture
def with_a_gpu(monkeypatch):
    """Only the facts that a planner asks of a GPU."""
    monkeypatch.setattr(memory_plan, "can_run_triton", lambda: True)
    monkeypatch.setattr(memory_plan, "can_pin", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 4060")


def planner_for(name, precision, **settings):
    checkpoint = family_named(name).released_checkpoint().quantized(precision)
    return MemoryPlanner(checkpoint, torch.bfloat16, GPU, Settings(**settings))


def plan_for(name, precision, card, host=32, settings=(), workload=(), **request):
    """A desktop takes 1 GiB of the card, and 4 of the host."""
    family = family_named(name)
    job = Request("", **request).resolve(family.defaults)
    workloads = (workload_of(job, family, family.defaults, torch.bfloat16, tiled) for tiled in (False, True))
    workloads = (one._replace(**dict(workload)) for one in workloads)
    room = (card - 1) * GIB - memory.CONTEXT - memory_plan.MARGIN - memory_plan.LIBRARIES
    planner = planner_for(name, precision, **dict(settings))
    return planner.plan_within(*workloads, room, HostMemory(host * GIB, (host - 4) * GIB))


def test_streamed_blocks_are_spread_evenly():
    for total in (28, 32, 40):
        for count in range(1, total + 1):
            gaps = torch.tensor([-1, *spread(count, total)]).diff()
            assert (gaps.sum(), len(gaps)) == (total, count)
            assert 1 <= gaps.min() >= gaps.max() - 1


@pytest.mark.usefixtures("with_a_gpu")
class TestReleasedSizes:
    @pytest.mark.parametrize("name", FAMILIES)
    @pytest.mark.parametrize("precision", ["bf16", "int8"])
    def test_any_job_fits_8_gib_and_a_large_card_gives_up_nothing(self, name, precision):
        for size in ((1024, 1024), (2048, 2048)):
            assert plan_for(name, precision, 8, 64, size=size, images=4, guidance=4).spare >= 0
        whole = plan_for(name, precision, 80)
        assert (whole.placement, whole.pieces, whole.tiled, whole.graphs) == (Placement(), WHOLE, False, True)
        assert whole.encoder_on_device > 16e9

    @pytest.mark.parametrize("name", FAMILIES)
    def test_a_usual_picture_on_8_gib_changes_no_bit(self, name):
        plan = plan_for(name, "int8", 8)
        assert (plan.pieces, plan.tiled) == (WHOLE, False)

    def test_a_backends_runners_take_room_and_only_graphs_keep_those_of_every_length(self):
        asked = []

        def runner_bytes(shapes, keeps_others):
            asked.append((len(shapes), keeps_others))
            return len(shapes) * 0.6e9

        counted = {"runner_bytes": runner_bytes}
        plain, lean = (plan_for(FLUX_3, "int8", 8, workload=workload) for workload in ({}, counted))
        assert (lean.graphs, lean.kept_runners) == (False, 1)
        assert lean.work - plain.work == pytest.approx(0.6e9)
        assert set(asked) == {(1, False), (5, True)}
        plain, roomy = (plan_for(FLUX_3, "int8", 80, workload=workload) for workload in ({}, counted))
        assert (roomy.graphs, roomy.kept_runners) == (True, 0)
        assert roomy.work - plain.work == pytest.approx(3e9)
        assert plan_for(FLUX_3, "int8", 8, workload=counted | {"has_phases": False}).kept_runners == 0

    def test_a_larger_card_never_streams_more(self):
        counts = [plan_for(KREA, "int8", card, 64).placement.streamed for card in (8, 10, 12, 14, 24)]
        assert counts == sorted(set(counts), reverse=True)
        assert counts[-1] == 0

    @pytest.mark.parametrize("request_", [{}, {"size": (1536, 1536)}, {"size": (2048, 2048)}, {"images": 4}])
    def test_a_small_host_is_left_most_of_its_memory(self, request_):
        plan = plan_for("Z-Image", "int8", 8, 16, **request_)
        assert plan.spare >= 0
        assert plan.on_host + max(plan.encoder_on_host, 0) < 3.8e9

    def test_parts_come_before_chunks_and_have_one_size(self):
        large = {"size": (2048, 2048), "images": 3, "guidance": 4}
        pieces = [plan_for(KREA, "int8", card, 128, **large).pieces for card in (48, 16, 8, 6.5)]
        assert pieces == [WHOLE, Pieces(batch=3), Pieces(batch=1), Pieces(1, memory_plan.CHUNK)]

    def test_a_short_step_keeps_its_graph_if_its_blocks_can_be_pinned(self):
        assert [plan_for(KREA, "bf16", 16, host, size=(512, 512)).graphs for host in (128, 32)] == [True, False]

    def test_blocks_leave_for_the_vae_and_are_not_streamed_for_it(self):
        small, large = (plan_for(QWEN, "int8", 12, 64, size=(side, side)).placement for side in (1024, 1152))
        assert small.streamed == large.streamed == 0
        assert small.visiting < large.visiting

    def test_the_flags_keep_their_meanings(self):
        low = plan_for("Z-Image", "int8", 80, settings={"low_vram": True})
        assert (low.tiled, low.graphs, low.encoder_on_device, low.placement.streamed) == (True, False, 0, 0)
        assert plan_for("Z-Image", "bf16", 8, settings={"low_vram": False}) == MemoryPlan()

    @pytest.mark.parametrize(
        ("card", "host", "message"),
        [
            (2, 64, r"needs \d\.\d GB of the GPU with every block streamed, and RTX 4060 has 2.1 for it; free more"),
            (7, 16, r"needs 2\d\.\d GB of the host's memory .* the host has 17.2; use --precision int8"),
        ],
    )
    def test_only_what_cannot_run_is_refused_with_its_figures(self, card, host, message, monkeypatch):
        monkeypatch.setattr(memory, "pytorchs_share", lambda *_: card * GIB)
        monkeypatch.setattr(memory, "host_memory", lambda: HostMemory(host * GIB, GIB))
        planner_for("HunyuanDiT", "bf16").require_room()
        with pytest.raises(InputError, match=message):
            planner_for(KREA, "bf16").require_room()


def test_a_block_that_moves_leaves_nothing_behind():
    (tensor,) = memory.allocate_like({"weight": torch.empty(64, 64)}, CPU).values()
    storage = StorageWeakRef(tensor.untyped_storage())
    tensor.data = tensor.clone()
    assert storage.expired()


def test_max_vram_bounds_what_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9e9, 24e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2e9)
    assert [memory.pytorchs_share(GPU, most) for most in (None, 20, 6)] == [11e9, 11e9, 6e9 - memory.CONTEXT]
    assert hydit("sample", "--demo", "--max-vram", 8, "--no-low-vram") == 2
    assert hydit("sample", "--demo", "--max-vram", "nan") == 2


def follow(monkeypatch, **fields):
    monkeypatch.setattr(MemoryPlanner, "plan", lambda *_: MemoryPlan(**fields))


def test_weights_that_move_keep_their_loras_and_every_bit(z_root, z_pipeline, monkeypatch):
    loras = [save_z_lora(Path("style.safetensors"))]
    expected = [z_pipeline(f"a fox {index}", **QUICK, loras=loras, images=index).latents for index in (1, 2, 3)]
    pipeline = Pipeline(z_root, device="cpu")
    (encoder,) = pipeline.model.conditioner.weights
    layer = encoder.bytes_at("device") / 2
    plans = [(Placement(2, True), 0, 0), (Placement(1, visiting=1), layer, layer), (Placement(), 0, 2 * layer)]
    for index, (placement, on_device, on_host) in enumerate(plans, 1):
        follow(monkeypatch, placement=placement, encoder_on_device=on_device, encoder_on_host=on_host)
        assert torch.equal(pipeline(f"a fox {index}", **QUICK, loras=loras, images=index).latents, expected[index - 1])
        assert pipeline.model.adapters.loaded.placement == placement
        assert (encoder.bytes_at("device"), encoder.bytes_at("host")) == (on_device, on_host)


def test_a_switch_plans_anew_only_if_the_plan_may_differ(z_root):
    pipeline = Pipeline(z_root, device="cpu")
    residency = pipeline.model.residency
    pipeline.switch(preset="fast")
    assert pipeline.model.residency is residency
    pipeline.switch(pieces=Pieces(batch=1))
    assert pipeline("a fox", **QUICK).pictures[0].settings["pieces"] == {"batch": 1, "chunk": 0}


def test_an_encoders_file_that_changes_never_reaches_a_running_job(z_copy, monkeypatch):
    follow(monkeypatch, encoder_on_device=0)
    pipeline = Pipeline(z_copy, device="cpu")
    file = next((z_copy / "text_encoder").glob("*.safetensors"))

    def rewrite(phase):
        if phase == "text":
            os.utime(file, (1, 1))

    with pytest.raises(InputError, match="changed while it was in use"):
        pipeline.generate(Request("a fox", **QUICK), on_phase=rewrite)
    assert pipeline("a fox", **QUICK).pictures


def test_parts_and_chunks_are_recorded_and_followed(z_root, z_pipeline, monkeypatch, caplog):
    request = QUICK | {"guidance": 3}
    whole = z_pipeline("a fox", **request)
    assert "pieces" not in whole.pictures[0].settings
    whole.pictures[0].save(Path())
    with monkeypatch.context() as patch:
        follow(patch, pieces=Pieces(batch=1, chunk=256))
        cut = Pipeline(z_root, device="cpu")("a fox", **request)
        assert hydit("sample", "--from", "0.png", "--device", "cpu") == 0
    assert "the parts and chunks that fitted the GPU" in caplog.text
    assert relative_error(cut.latents, whole.latents) < 1e-4

    caplog.clear()
    assert hydit("sample", "--from", "results/0.png", "--device", "cpu") == 0
    assert read_settings("results/1.png")["pieces"] == {"batch": 1, "chunk": 256}
    assert Image.open("results/1.png").tobytes() == cut.pictures[0].image.tobytes()
    assert "Not restored" not in caplog.text
