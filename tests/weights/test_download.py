"""The real download code, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest
from comfyui_files import make_comfyui
from huggingface_hub import constants
from stream_models import FLUX_3, KLEIN, KREA, QWEN, QWEN_1
from support import QUICK_FLAGS, ROOT, hydit, packed_file, run, serving

from hydit import Control, InputError, Reference, Request
from hydit.catalog import family_named
from hydit.families.hunyuandit import ADAPTERS, DEFAULT_REPOSITORY, DIFFUSERS, MODELS
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.checkpoint import HunyuanCheckpoint
from hydit.models.adapters import AdapterIndex
from hydit.models.checkpoints import offers
from hydit.models.locate import locate
from hydit.models.loras import lora_names
from hydit.pictures import read_settings

COMMIT = "1" * 40


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != "hydit.json")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def hub(tiny_root, upstream_root, z_root, tmp_path, monkeypatch, capsys):
    spare = {"README.md": b"x", "vae/diffusion_pytorch_model.bin": b"x", "asset/logo.png": b"x"}
    unused = {"t2i/model/pytorch_model_module.pt": b"x", "dialoggen/model.safetensors": b"x"}
    repositories = {
        DEFAULT_REPOSITORY: contents(tiny_root) | spare,
        "Tongyi-MAI/Z-Image-Turbo": contents(z_root) | spare,
        "someone/flux": contents(tiny_root) | {"model_index.json": b'{"_class_name": "FluxPipeline"}'},
        "someone/original": contents(upstream_root) | unused,
    }
    for repository, files, *_ in ADAPTERS.values():
        repositories.setdefault(repository, dict(spare)).update({name: repository.encode() for name in files})
    state = SimpleNamespace(
        requests=[], fetched=[], refuse=None, is_gated=False, is_forbidden=False, repositories=repositories
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            state.requests.append(path)
            parts = path.removeprefix("/api/models").strip("/").split("/")
            files = repositories.get("/".join(parts[:2]))
            name = "/".join(parts[4:])
            if files is None or name == state.refuse:
                return self.reply(b"", 404)
            if state.is_gated and not path.startswith("/api/"):
                return self.reply(b"", 401, ("X-Error-Code", "GatedRepo"))
            if state.is_forbidden and not path.startswith("/api/"):
                return self.reply(b"", 403)
            if not path.startswith("/api/"):
                state.fetched += [name] * (self.command == "GET")
                return self.reply(files[name])
            tree = [
                {"type": "file", "path": n, "rfilename": n, "size": len(d), "oid": self.tag(d)}
                for n, d in files.items()
            ]
            info = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": tree}
            return self.reply(json.dumps(tree if "tree" in parts else info).encode())

        do_HEAD = do_GET

        def tag(self, data):
            return hashlib.sha1(data).hexdigest()

        def reply(self, data, status=200, *more):
            self.send_response(status)
            for header in (("Content-Length", len(data)), ("ETag", self.tag(data)), ("X-Repo-Commit", COMMIT), *more):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data * (self.command == "GET"))

        def log_message(self, *_):
            pass

    def in_this_process(*arguments):
        capsys.readouterr()
        status = hydit(*arguments)
        printed = capsys.readouterr()
        return SimpleNamespace(returncode=status, stdout=printed.out, stderr=printed.err)

    with serving(Handler) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        # The library has read those two already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in (
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("ENDPOINT", address),
            ("HF_HUB_OFFLINE", False),
        ):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        state.hydit = in_this_process
        yield state


def test_the_first_run_fetches_only_what_it_needs_and_later_ones_nothing(hub, tiny_root):
    flags = ("--image-size", 256, "--device", "cpu", "--cfg-scale", 1)
    first = run(sys.executable, "-m", "hydit", "sample", *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert first.returncode == 0, first.stderr
    assert first.stderr.index(" GB.") < first.stderr.index("European Union") < first.stderr.index("Fetching")
    assert sorted(hub.fetched) == sorted(contents(tiny_root))
    settings = read_settings("results/0.png")
    assert (settings["model"], settings["request"]["steps"]) == (DEFAULT_REPOSITORY, 25)

    hub.requests.clear()
    assert hub.hydit("download").returncode == 0
    assert not hub.requests


def test_a_broken_download_keeps_its_whole_files(hub):
    hub.refuse = "text_encoder_2/model.safetensors"
    broken = hub.hydit("download")
    assert broken.returncode == 1
    assert "hydit download" in broken.stderr
    assert "an unfinished one starts again" in broken.stderr
    assert "HF_HUB_DISABLE_XET=1" in broken.stderr
    assert "Traceback" not in broken.stderr
    hub.refuse = None
    assert hub.hydit("download").returncode == 0
    assert len(hub.fetched) == len(set(hub.fetched))
    assert locate().defaults.steps == 25


def test_a_hub_id_in_upstreams_layout(hub, upstream_root):
    assert hub.hydit("download", "someone/original").returncode == 0
    assert sorted(hub.fetched) == sorted(contents(upstream_root))
    assert locate("someone/original", fetch=False).dit.name == "pytorch_model_ema.pt"


def test_the_printed_command_completes_a_folder(hub, upstream_root):
    (shutil.copytree(upstream_root, Path("ckpts")) / "t2i/mt5/spiece.model").unlink()
    assert hub.hydit("download", "someone/original", "--to", "ckpts").returncode == 0
    assert hub.fetched == ["t2i/mt5/spiece.model"]


def test_adapters_land_where_they_are_looked_for(hub):
    for name in ("canny", "canny-v1.1", "jade", "ip-adapter", "v1.2-distilled"):
        assert hub.hydit("download", name).returncode == 0
    assert "module --cfg-scale 3 --infer-steps 100" in hub.hydit("download", "ip-adapter").stdout
    files = locate("v1.2-distilled", fetch=False)
    index = AdapterIndex(files.root)
    request = Request("", control=Control("x"), reference=Reference("x"))
    found = [HunyuanCheckpoint(Architecture(style=old), {}).find_networks(request, index) for old in (False, True)]
    assert [one["controlnet"].path.read_text()[-4:] for one in found] == ["v1.2", "v1.1"]
    assert list(lora_names(files).by_name) == ["jade"]
    assert [found[0][role].path.name for role in ("ip_adapter", "image_encoder")] == ["ipa.pt", "clip_img_encoder.pt"]
    assert [offer.name for offer in offers(())] == ["HunyuanDiT-v1.2-Diffusers-Distilled"]
    assert locate(fetch=False).layout is DIFFUSERS
    assert "README.md" not in hub.fetched
    listed = [line.split() for line in hub.hydit("download", "--list").stdout.splitlines()]
    assert len(listed) == len(MODELS) + len(ADAPTERS) + 16 == 31
    assert {len(words) for words in listed} == {2}
    assert hub.hydit("download", "scribble").returncode == 2


def test_an_unknown_repository(hub):
    reply = hub.hydit("download", "someone/absent")
    assert reply.returncode == 2
    assert "cannot list someone/absent" in reply.stderr


def test_shards_are_picked_with_their_index():
    shards = [f"text_encoder_2/model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    listing = [*shards, "text_encoder_2/model.safetensors.index.json", "text_encoder_2/pytorch_model.bin"]
    assert DIFFUSERS.pick(listing, None, with_dit=True) == listing[:3]


def test_a_single_file_fetches_only_what_it_lacks(hub, tiny_root):
    file = packed_file(tiny_root, "packed.safetensors", without="vae.")
    for _ in range(2):
        reply = hub.hydit("sample", "--model-root", file, *QUICK_FLAGS)
        assert reply.returncode == 0, reply.stderr
    assert sorted(hub.fetched) == ["tokenizer/vocab.txt", "vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


def test_with_no_ckpts_folder_the_weights_are_fetched_once_for_every_folder(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HYDIT_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("one", "two"):
        Path(tmp_path, name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert hub.hydit("sample", *QUICK_FLAGS).returncode == 0
        assert [path.name for path in Path().iterdir()] == ["results"]
    assert len(hub.fetched) == len(set(hub.fetched))
    assert (tmp_path / "data/hydit/HunyuanDiT-v1.2-Diffusers-Distilled/vae").is_dir()


def test_another_family_is_refused_before_its_weights_are_fetched(hub):
    reply = hub.hydit("sample", "--model-root", "someone/flux")
    assert reply.returncode == 2
    assert "someone/flux holds a FluxPipeline, and hydit runs HunyuanDiT" in reply.stderr
    assert hub.fetched == ["model_index.json"]


def test_the_family_may_refuse_a_run_before_any_file_is_fetched(hub):
    def refuse(family):
        raise InputError(f"{family.name} refuses")

    with pytest.raises(InputError, match="HunyuanDiT refuses"):
        locate("v1.2-distilled", before_download=refuse)
    assert hub.fetched == []


Z_IMAGE_RELEASE = {
    "model_index.json",
    "scheduler/scheduler_config.json",
    "text_encoder/config.json",
    "text_encoder/model.safetensors.index.json",
    *(f"text_encoder/model-0000{shard}-of-00003.safetensors" for shard in "123"),
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer_config.json",
    "transformer/config.json",
    "transformer/diffusion_pytorch_model.safetensors.index.json",
    *(f"transformer/diffusion_pytorch_model-0000{shard}-of-00003.safetensors" for shard in "123"),
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
}
"""The files of Turbo, as `src/config/manifests` lists them in Tongyi-MAI/Z-Image on GitHub."""


def test_z_images_download_is_the_makers_own_list():
    others = {"README.md", "assets/showcase.jpg", "tokenizer/vocab.json", "text_encoder/generation_config.json"}
    assert set(family_named("Z-Image").layouts[0].pick(Z_IMAGE_RELEASE | others, None, True)) == Z_IMAGE_RELEASE


def test_z_image_by_its_name_fetches_only_what_the_users_files_lack(hub, z_root):
    dit = shutil.copytree(z_root / "transformer", "dit")
    flags = ("--dit-weight", dit, "--image-size", 256, "--device", "cpu")
    for refused in (flags, ("--model-root", "z-image-turbo", "--precision", "fp8")):
        assert hub.hydit("sample", *refused).returncode == 2
    assert not hub.fetched

    flags += ("--text-encoder-weight", z_root / "text_encoder/model.safetensors")
    reply = hub.hydit("sample", "--model-root", "z-image-turbo", *flags)
    assert reply.returncode == 0, reply.stderr
    assert reply.stderr.index("Apache-2.0") < reply.stderr.index("Fetching")
    assert [name for name in hub.fetched if "safetensors" in name] == ["vae/diffusion_pytorch_model.safetensors"]
    request = read_settings("results/0.png")["request"]
    assert (request["steps"], request["guidance"]) == (8, 1)

    assert hub.hydit("download", "z-image-turbo").returncode == 0
    assert locate("z-image-turbo").name == "Tongyi-MAI/Z-Image-Turbo"


@pytest.mark.parametrize(("name", "licence"), [(KREA, "community licence"), (QWEN, "for research only")])
def test_a_gated_model_says_how_to_gain_access_and_then_comes_whole_after_its_licence(name, licence, hub, small_model):
    release, repository = next(iter(family_named(name).models.items()))
    hub.repositories[repository] = contents(small_model(name).root)
    hub.repositories[repository].pop("text_encoder/generation_config.json", None)
    hub.is_gated = True
    refused = hub.hydit("download", release)
    assert (refused.returncode, "is gated. Accept its terms" in refused.stderr) == (2, True), refused.stderr
    hub.is_gated = False
    assert licence in hub.hydit("download", release).stderr
    assert contents(locate(release, fetch=False).root).items() >= hub.repositories[repository].items()


def test_a_403_is_no_fault_of_the_network(hub):
    hub.is_forbidden = True
    reply = hub.hydit("download", "z-image-turbo")
    assert (reply.returncode, "(403). If it is gated" in reply.stderr, "network" in reply.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("scheduler/scheduler_config.json", {"stochastic_sampling": True}),
        ("transformer/config.json", {"rope_theta": 10000.0}),
        ("text_encoder/config.json", {"quantization_config": {"load_in_4bit": True}}),
    ],
)
def test_what_the_configs_rule_out_is_refused_before_any_weights(name, setting, hub):
    files = hub.repositories["Tongyi-MAI/Z-Image-Turbo"]
    files[name] = json.dumps(json.loads(files[name]) | setting).encode()
    for _ in range(2):
        reply = hub.hydit("download", "z-image-turbo")
        assert (reply.returncode, f"sets {next(iter(setting))}" in reply.stderr) == (2, True)
    assert not [name for name in hub.fetched if "safetensors" in name]


def test_with_no_comfyui_beside_the_folder_the_tokenizer_alone_is_fetched_once(hub, z_root):
    models = make_comfyui("Forge", z_root, with_tokenizer=False)
    for _ in range(2):
        assert hub.hydit("sample", "--models-dir", models, *QUICK_FLAGS).returncode == 0
    assert sorted(hub.fetched) == sorted(name for name in contents(z_root) if name.startswith("tokenizer/"))


@pytest.mark.parametrize(
    ("name", "release", "licence"),
    [
        (KLEIN, "flux-2-klein-4b", "Non-Commercial"),
        (QWEN_1, "qwen-image-edit-2511", "Apache-2.0"),
        (FLUX_3, "flux-3-image-klein", "Kommunity"),
    ],
)
def test_an_editor_is_fetched_by_its_name_after_its_licence_is_shown(name, release, licence, hub, small_model):
    """Qwen-Image 1's tokenizer may be a vocabulary with its merges, and a modular pipeline has no model_index.json."""
    files = contents(small_model(name).root)
    if name == QWEN_1:
        vocabulary = json.loads(files.pop("tokenizer/tokenizer.json"))["model"]["vocab"]
        files |= {"tokenizer/vocab.json": json.dumps(vocabulary).encode(), "tokenizer/merges.txt": b"#version: 0.2\n"}
    if name == FLUX_3:
        del files["model_index.json"]
    hub.repositories[family_named(name).models[release]] = files
    reply = hub.hydit("sample", "--model-root", release, "--device", "cpu", "--image-size", 256, "--infer-steps", 1)
    assert reply.returncode == 0, reply.stderr
    assert licence in reply.stderr
    assert ("tokenizer/merges.txt" in hub.fetched) == (name == QWEN_1)
