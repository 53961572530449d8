"""A real ComfyUI with small models in its folders, and workflows for its /prompt API."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
from adapter_files import ATTENTION_LAYERS, factors, keyed, random_tensors
from safetensors.torch import load_file, save_file
from stream_models import checkpoint_of, templates_of
from support import ROOT, until
from z_models import lora_pairs

from hydit.backends.checks import random_like
from hydit.families.flux2.dit import Architecture as KleinArchitecture
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.krea2.dit import Architecture as KreaArchitecture
from hydit.families.qwen_image_1.dit import Architecture as QwenArchitecture
from hydit.families.z_image.dit import Architecture as ZArchitecture

COMFYUI = os.environ.get("HYDIT_TEST_COMFYUI")

SMALL = Architecture(depth=4, dim=384, head_dim=24, mlp_dim=1536)
DEEP = Architecture(depth=40, dim=128, head_dim=8, mlp_dim=512)  # ComfyUI's ControlNet always has 19 blocks.
STREAMS = {
    "Z-Image": (ZArchitecture(2, 1024, 2816, 8, 64, refiner_depth=2), 64),
    "Krea 2": (KreaArchitecture(2, 512, 1408, 2, 128, 384, 1, text_layers=2), 256),
    "FLUX.2 klein": (KleinArchitecture(2, 2, 256, 768, 32), 96),
    "Qwen-Image 1": (QwenArchitecture(2, 256, 64), 64),
}
"""For each flow family: sizes that ComfyUI can make, and the width of its conditioning."""
HAS_GPU = torch.cuda.is_available()


class Workflow:
    def __init__(self):
        self.nodes = {}

    def __call__(self, kind, **inputs):
        """Adds a node, and returns its first output. Like nodes get like ids, so that ComfyUI's cache works."""
        key = f"{kind}{hash(json.dumps(inputs))}"
        self.nodes[key] = {"class_type": kind, "inputs": inputs}
        return [key, 0]

    def load(self, name="small"):
        return self("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")

    def hydit(self, model, mode="torch", precision="default"):
        return self("HyditAccelerate", model=model, mode=mode, precision=precision)

    def lora(self, model, name, strength=1.0):
        return self("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength)

    def text(self, seed, bert=77, t5=256):
        return self("RandomText", seed=seed, bert=bert, t5=t5)

    def sample(
        self,
        model,
        positive=None,
        latent=None,
        size=(256, 256),
        batch=1,
        seed=0,
        steps=3,
        denoise=1.0,
        cfg=3.0,
        negative=None,
    ):
        latent = latent or self("EmptyLatentImage", height=size[0], width=size[1], batch_size=batch)
        settings = {"seed": seed, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple"}
        texts = {"positive": positive or self.text(1), "negative": negative or self.text(2)}
        return self("KSampler", model=model, latent_image=latent, denoise=denoise, **settings, **texts)


class Server:
    def __init__(self, url, folder):
        self.url = url
        self.folder = folder

    def submit(self, workflow, *latents):
        saves = [workflow("SaveLatent", samples=samples, filename_prefix="latent")[0] for samples in latents]
        reply = httpx.post(f"{self.url}/prompt", json={"prompt": workflow.nodes})
        assert reply.status_code == 200, reply.text
        return reply.json()["prompt_id"], saves

    def outcome(self, prompt_id):
        return until(lambda: httpx.get(f"{self.url}/history/{prompt_id}", timeout=60).json(), 300)[prompt_id]

    def run(self, workflow, *latents):
        prompt_id, saves = self.submit(workflow, *latents)
        outcome = self.outcome(prompt_id)
        kind, details = outcome["status"]["messages"][-1]
        if kind != "execution_success":
            raise RuntimeError(details["exception_message"] + "".join(details["traceback"]))
        names = [outcome["outputs"][save]["latents"][0]["filename"] for save in saves]
        return [load_file(self.folder / "output" / name)["latent_tensor"] for name in names]


def save_stream_files(models, name, arch):
    """A DiT under ComfyUI's names, the same in scaled FP8, and a LoRA."""
    checkpoint = checkpoint_of(name, arch)
    weights = random_like(templates_of(checkpoint), torch.Generator().manual_seed(0))
    state = {key: tensor.clone() for key, tensor in checkpoint.namings[-1].state(weights).items()}
    state = {key: tensor.flatten() if key.endswith(".mod.lin") else tensor for key, tensor in state.items()}
    save_file(state, models / f"diffusion_models/{name}.safetensors")

    layers = ("attention.qkv", "feed_forward.w2", "attn.wk", "mlp.down")
    layers += (
        "txt_attn.qkv",
        "img_mlp.0",
        "linear1",
        "linear2",
        "attn.to_v",
        "attn.add_k_proj",
        "img_mlp.net.2",
        "img_mod.1",
    )
    pairs = lora_pairs({key: tensor.shape for key, tensor in state.items()}, layers)
    lora = {
        f"diffusion_model.{layer}.lora_{part}.weight": pair[index]
        for layer, pair in pairs.items()
        for index, part in enumerate("AB")
    }
    save_file(lora, models / f"loras/{name}.safetensors")

    for layer in pairs:
        scale = state[f"{layer}.weight"].float().abs().max() / 448
        state[f"{layer}.weight"] = (state[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
        state[f"{layer}.weight_scale"] = scale
    formats = {"layers": {layer: {"format": "float8_e4m3fn"} for layer in pairs}}
    save_file(
        state, models / f"diffusion_models/{name} fp8.safetensors", {"_quantization_metadata": json.dumps(formats)}
    )


@contextmanager
def running_comfyui(folder):
    for name in ("custom_nodes", "models/diffusion_models", "models/loras", "models/text_encoders"):
        (folder / name).mkdir(parents=True)
    (folder / "custom_nodes/hydit").symlink_to(ROOT)
    (folder / "custom_nodes/helper_nodes.py").symlink_to(ROOT / "tests/integrations/comfyui/helper_nodes.py")
    models = {"small": SMALL, "deep": DEEP, "other": SMALL} | ({"full": Architecture()} if HAS_GPU else {})
    for seed, (name, arch) in enumerate(models.items()):
        tensors = {key: tensor.half() for key, tensor in random_tensors(arch.shapes(), seed).items()}
        save_file(tensors, folder / f"models/diffusion_models/{name}.safetensors")
    for seed, (name, layers) in enumerate({"one": ATTENTION_LAYERS, "two": ("fc1", "Wqkv")}.items()):
        patterns = ("base_model.model.{}.lora_B.weight", "base_model.model.{}.lora_A.weight")
        save_file(keyed(factors(SMALL.shapes(), layers, seed), *patterns), folder / f"models/loras/{name}.safetensors")
    for name, (arch, _) in STREAMS.items():
        save_stream_files(folder / "models", name, arch)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [os.environ.get("HYDIT_TEST_COMFYUI_PYTHON", sys.executable), Path(COMFYUI) / "main.py"]
    command += ["--base-directory", folder, "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--database-url", "sqlite:///:memory:", *([] if HAS_GPU else ["--cpu", "--force-fp32"])]
    hidden = ("HYDIT_HOME", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    server = Server(f"http://127.0.0.1:{port}", folder)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/system_stats")

    with subprocess.Popen(command, env=environment, cwd=folder) as process:
        try:
            until(is_up, 300)
            yield server
        finally:
            process.kill()
