"""Windows' rules for files, of which Wine enforces only some. These run on both systems."""

import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from adapter_files import save_lora
from safetensors.torch import load_file, save_file
from support import CPU, PROMPT, QUICK, TINY, hydit, packed_file

from hydit import InputError, Pipeline
from hydit.batch.table import option_cells
from hydit.families.hunyuandit.random_model import save_random_model
from hydit.host import files, links
from hydit.host.stamps import stamp
from hydit.host.system import IS_WINDOWS
from hydit.models.locate import locate
from hydit.models.loras import find_lora
from hydit.request.kinds import Lora
from hydit.server.replies import public

pytestmark = pytest.mark.wine
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture
def without_symlinks(monkeypatch):
    monkeypatch.setattr(links, "HAS_SYMLINKS", False)


def test_a_lora_that_is_in_use_can_be_saved_again():
    pipeline = Pipeline(demo=True, device="cpu")
    latents = []
    for seed in (0, 1):
        lora = save_lora(Path("ink").absolute(), pipeline.config.checkpoint.arch, seed)
        latents.append(pipeline(PROMPT, loras=[lora], **QUICK).latents)
        updates = pipeline.model.adapters.reader.lora(find_lora(str(lora), pipeline.config.files))
        assert updates and not any(str(lora) in region.path for region in psutil.Process().memory_maps())
    assert not torch.equal(*latents)


def test_a_file_that_is_being_read_is_replaced_and_deleted_once_it_is_closed():
    path = Path("picture.png")
    path.write_bytes(b"old")
    for change, expected in (
        (lambda: files.write_atomically(path, b"new"), [b"new"]),
        (lambda: files.remove_file(path), []),
    ):
        closing = threading.Timer(0.2, path.open("rb").close)
        closing.start()
        change()
        closing.join()
        assert [file.read_bytes() for file in Path().iterdir()] == expected


def test_a_rewrite_that_keeps_its_size_and_its_date_is_seen():
    path = Path("weights")
    path.write_bytes(b"one")
    before, status = stamp(path), path.stat()
    time.sleep(0.05)  # The file system's clock is coarse.
    path.write_bytes(b"two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp(path) != before


def test_a_linked_model_needs_no_symbolic_link_and_follows_its_file(without_symlinks, z_root, z_pipeline):
    vae = Path(shutil.copy(z_root / VAE, "my vae.safetensors"))
    pipeline = Pipeline(z_root, vae_weight=vae, device="cpu")
    linked, plain = (one(PROMPT, **QUICK).pictures[0] for one in (pipeline, z_pipeline))
    assert (linked.image.tobytes(), linked.settings["contents"]) == (plain.image.tobytes(), plain.settings["contents"])
    made = list(Path("ckpts", links.LINKED_MODELS).rglob("*.safetensors"))
    assert made and all(not path.is_symlink() and path.stat().st_size < 1000 for path in made)

    save_file({name: tensor * 1.1 for name, tensor in load_file(z_root / VAE).items()}, "new.safetensors")
    files.move_file(Path("new.safetensors"), vae)
    assert pipeline.config.is_outdated
    assert Pipeline(z_root, vae_weight=vae, device="cpu")(PROMPT, **QUICK).pictures[0].image != plain.image


def test_a_config_that_is_deleted_leaves_no_copy_in_use(without_symlinks, z_copy):
    vae = shutil.copy(z_copy / VAE, "my vae.safetensors")
    scheduler = "scheduler/scheduler_config.json"
    assert (locate(z_copy, vae_weight=vae).root / scheduler).is_file()
    (z_copy / scheduler).unlink()
    assert not (locate(z_copy, vae_weight=vae).root / scheduler).exists()


def test_comfyuis_single_file_needs_no_symbolic_link(without_symlinks):
    root = Path("ckpts/HunyuanDiT-v1.2-Diffusers-Distilled")  # The file borrows its tokenizer.
    save_random_model(root, replace(TINY, vae_channels=(32, 32, 32, 32), vae_groups=32), CPU)
    pipeline = Pipeline(root, device="cpu")
    single = Pipeline(packed_file(root, "all in one.safetensors"), device="cpu")
    options = {"sampler": "ddim", **QUICK}
    assert torch.equal(single(PROMPT, **options).latents, pipeline(PROMPT, **options).latents)
    assert not any(path.is_symlink() for path in Path("ckpts").rglob("*"))


@pytest.mark.parametrize("name", ["con.png", "NUL", "out/aux .png", "lpt1/a.png", "cat:1.png", "what?.png"])
def test_forbidden_names_are_refused(name, monkeypatch):
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    for check in (files.user_path, lambda name: files.require_writable(Path(name), "--results-dir")):
        with pytest.raises(InputError, match="Windows allows no file or folder to be named"):
            check(name)
    assert files.user_path("console/com10.png") == Path("console/com10.png")
    assert not list(Path().iterdir())


def test_a_drives_colon_and_backslashes_stay_in_a_path():
    path = r"C:\loras\水墨 ink.safetensors"
    assert (Lora.of(f"{path}:0.8"), Lora.of(path)) == ((path, 0.8), (path, 1))
    assert (
        option_cells(r'--prompt a sign with C:\new\文件 "and \"more\""')["prompt"]
        == r'a sign with C:\new\文件 and "more"'
    )


def test_letter_case_does_not_count_in_a_loras_name(demo):
    folder = save_lora(Path("ckpts/t2i/lora/Ink"), demo.config.checkpoint.arch, 0)
    status = hydit("sample", "--demo", "--steps", 1, "--device", "cpu", "--prompt", "a <lora:INK:1>")
    assert (folder.exists(), status) == (True, 0)


@pytest.mark.parametrize("folder", [r"C:\Users\Li Na\AI (new)", r"\\nas\models", r"D:\\a b\\c"])
def test_visitors_see_no_folder(folder):
    separator = "\\\\" if folder.startswith("D") else "\\"
    assert public(f"cannot read '{folder}{separator}ink.safetensors'") == "cannot read 'ink.safetensors'"


@pytest.mark.skipif(not IS_WINDOWS, reason="needs Windows")
def test_ray_is_refused(capsys):
    assert hydit("batch", "p.txt", "--workers", 2) == 2
    assert "--workers runs on Linux alone" in capsys.readouterr().err
