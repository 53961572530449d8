"""Finding and reading weights."""

import argparse
import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from support import CPU, QUICK, TINY, load_file

from hydit import InputError, Pipeline
from hydit.families.hunyuandit.dit import reorder_heads
from hydit.families.hunyuandit.keys import DIFFUSERS_NAMING
from hydit.families.hunyuandit.random_model import save_random_model
from hydit.families.hunyuandit.text_encoders import pad_or_truncate, t5_tokenizer
from hydit.models.locate import locate, locate_dit
from hydit.weights.checkpoint import read_checkpoint


@pytest.fixture
def state(tiny_root):
    return {name: tensor.clone() for name, tensor in read_checkpoint(locate_dit(tiny_root)).weights.items()}


def same(path, state, **options):
    loaded = read_checkpoint(Path(path), **options).weights
    return loaded.keys() == state.keys() and all(torch.equal(loaded[name], state[name]) for name in state)


def test_both_layouts_make_the_same_latents_without_a_connection(pipeline, upstream_root, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was made"))
    assert torch.equal(Pipeline(upstream_root, device="cpu")("猫", **QUICK).latents, pipeline("猫", **QUICK).latents)


def test_every_kind_of_dit_file(state):
    torch.save(state, "bare.pt")
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, "wrapped.pt")
    save_file(state, "UPSTREAM.SAFETENSORS")
    save_file({name: tensor.clone() for name, tensor in DIFFUSERS_NAMING.state(state).items()}, "diffusers.safetensors")
    for path in Path().iterdir():
        assert same(path, state), path


def test_a_sharded_dit(state, tiny_copy):
    folder = tiny_copy / "transformer"
    whole = load_file(folder / "diffusion_pytorch_model.safetensors")
    where = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(whole)}
    for part in set(where.values()):
        save_file({name: tensor for name, tensor in whole.items() if where[name] == part}, folder / part)
    (folder / "diffusion_pytorch_model.safetensors").unlink()
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    assert same(locate(tiny_copy).dit, state)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match="part-1"):
        locate(tiny_copy)


def test_a_training_checkpoint(state, tiny_root):
    other = {name: tensor + 1 for name, tensor in state.items()}
    Path("run").mkdir()
    path = "run/mp_rank_00_model_states.pt"
    torch.save({"module": other, "ema": state, "steps": 5, "args": argparse.Namespace(beta_end=0.025)}, path)
    assert same(path, state)
    assert same(path, other, load_key="module")
    assert Pipeline(tiny_root, dit_weight="run", device="cpu").config.schedule.beta_end == 0.025
    with pytest.raises(InputError, match="only ema and module"):
        read_checkpoint(Path(path), "distill")


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_nothing_in_a_checkpoint_is_executed(state):
    torch.save({**state, "trap": Trap()}, "trap.pt")
    with pytest.raises(InputError, match="unsafe"):
        read_checkpoint(Path("trap.pt"))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["dit.pt", "dit.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:999], lambda data: b"version https://git-lfs"])
def test_damaged_files_are_named(state, name, damage):
    (torch.save if name.endswith("pt") else save_file)(state, name)
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(
        InputError, match=f"{name}.*(download it again|give another file|no plain state dict|git lfs pull)"
    ):
        read_checkpoint(Path(name))


def test_wrong_tensors_are_listed(state):
    del state["blocks.2.norm1.bias"]
    save_file(state | {"stray": torch.ones(1), "blocks.1.norm2.weight": torch.ones(3)}, "dit.safetensors")
    with pytest.raises(InputError, match=r"lacks blocks.2.norm1.bias.*unknown stray.*shape for blocks.1.norm2.weight"):
        read_checkpoint(Path("dit.safetensors"))


def test_an_encoder_with_a_tensor_missing_is_refused(tiny_copy):
    path = tiny_copy / "text_encoder/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if "query.bias" not in name}, path)
    with pytest.raises(InputError, match=r"lack .*query.bias"):
        Pipeline(tiny_copy, device="cpu")


def test_missing_files_are_listed_together_with_the_command(upstream_root):
    root = shutil.copytree(upstream_root, Path("ckpts"))
    gone = ["t2i/mt5/spiece.model", "t2i/model/pytorch_model_ema.pt", "t2i/clip_text_encoder/config.json"]
    for name in gone:
        (root / name).unlink()
    with pytest.raises(InputError, match=r"hydit download Tencent-Hunyuan/HunyuanDiT-v1.2 --to .*[/\\]ckpts") as caught:
        locate()
    assert all(str(Path(name)) in str(caught.value) for name in gone)
    with pytest.raises(InputError, match=r"Distillation-v1.2 pytorch_model_distill.pt"):
        locate(load_key="distill")


def test_defaults_follow_the_model(tiny_root, upstream_root, tiny_copy, pipeline):
    distilled = tiny_copy.rename("HunyuanDiT-v1.2-Diffusers-Distilled")
    assert locate(distilled).defaults.steps == 25
    assert locate(distilled, dit_weight=upstream_root).defaults.steps == locate(tiny_root).defaults.steps == 100
    assert Pipeline(upstream_root, device="cpu").config.schedule.beta_end == 0.018
    (distilled / "scheduler/scheduler_config.json").write_text('{"beta_end": 0.021}')
    assert Pipeline(distilled, device="cpu").config.schedule.beta_end == 0.021
    assert Pipeline(distilled, device="cpu", schedule={"beta_end": 0.02}).config.schedule.beta_end == 0.02

    save_random_model(Path("old"), replace(TINY, arch=replace(TINY.arch, style=True)), CPU)
    old = Pipeline(upstream_root, dit_weight="old", device="cpu")
    assert (old.config.checkpoint.arch.version, old.config.schedule.beta_end) == ("v1.0/v1.1", 0.03)
    assert old("a cat", **QUICK, guidance=1).latents.isfinite().all()


def test_reordering_heads_can_be_undone(state):
    moved = {name: reorder_heads(name, tensor, TINY.arch) for name, tensor in state.items()}
    assert sum(not torch.equal(moved[name], state[name]) for name in state) == 14 * TINY.arch.depth
    assert all(torch.equal(reorder_heads(name, moved[name], TINY.arch, undo=True), state[name]) for name in state)


def test_rare_characters_are_spelled_in_bytes_and_markup_stays_text():
    options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "hard_vocab_limit": False, "minloglevel": 2}
    SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat"]), model_prefix="spiece", vocab_size=300, byte_fallback=True, **options
    )
    ids = t5_tokenizer(Path())("龘 </s>")
    assert 2 not in ids
    assert ids.count(1) == 1


def test_a_cut_prompt_keeps_its_closing_token():
    assert [part.tolist() for part in pad_or_truncate([5, 6, 7, 8, 1], 3)] == [[[5, 6, 1]], [[True] * 3]]
    assert [part.tolist() for part in pad_or_truncate([5, 1], 3)] == [[[5, 1, 0]], [[True, True, False]]]
