"""--filter and --no-metadata: what never leaves the server."""

import base64
import io
import shutil
from pathlib import Path

import httpx
import openai
import pytest
import torch
from gradio_client import Client
from PIL import Image
from stream_models import KREA
from support import hydit, pixels, post

from hydit import InputError
from hydit.pictures import read_settings
from hydit.server.content_filter import ContentFilter, FlaggedError

RED = "a white circle in the center on a red background"
BLUE = "a white circle in the center on a blue background"


def save_classifier(folder, labels=("normal", "NSFW")):
    """A real ViT whose second label is for pictures with more red than blue. Its one patch is the whole picture."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    sizes = {"hidden_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 2}
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=8, id2label=dict(enumerate(labels)), **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_kept = name.endswith("weight") and any(part in name for part in ("v_proj", "o_proj", "classifier"))
            parameter.copy_(10 * torch.eye(2) if is_kept else float("norm" in name and name.endswith("weight")))
        kernel = model.vit.embeddings.patch_embeddings.projection.weight
        kernel[0, 2] = kernel[1, 0] = 1
    model.save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def test_a_flagged_picture_gets_openais_error_and_is_neither_saved_nor_previewed(start_site):
    site = start_site(None, options={"content_filter": ContentFilter(save_classifier("classifier"))})
    client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="x")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.generate(prompt=RED, extra_body={"steps": 10})
    assert (refusal.value.code, refusal.value.type) == ("moderation_blocked", "image_generation_user_error")
    streamed = post(site.url, prompt=RED, steps=25, stream=True, partial_images=3).text
    assert "moderation_blocked" in streamed and "b64_json" not in streamed
    assert not site.results.exists()

    streamed = post(site.url, prompt=BLUE, steps=10, stream=True, partial_images=3).text
    assert (streamed.count("b64_json"), "allows no previews" in streamed) == (1, True)


def test_it_sees_beneath_transparency_and_needs_to_know_its_labels():
    hidden = Image.new("RGBA", (300, 200), (255, 0, 0, 0))
    with pytest.raises(FlaggedError):
        ContentFilter(save_classifier("classifier")).require_harmless([hidden])
    colours = save_classifier("colours", ("blue", "red"))
    with pytest.raises(InputError, match="name each with --filter-label"):
        ContentFilter(colours)
    with pytest.raises(InputError, match="choose one of blue, red"):
        ContentFilter(colours, ["green"])
    with pytest.raises(FlaggedError):
        ContentFilter(colours, ["Blue"]).require_harmless([Image.new("RGB", (8, 8), "blue")])
    Path("empty").mkdir()
    assert hydit("app", "--demo", "--no-page", "--port", 0, "--filter", "empty") == 2


@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_server_that_offers_krea_2_without_a_filter_says_so(is_filtered, make_service, small_model, caplog):
    shutil.copytree(small_model(KREA).root, "ckpts/krea")
    make_service(options={"content_filter": ContentFilter(save_classifier("classifier")) if is_filtered else None})
    assert ("offers Krea 2, whose licence asks a service for a content filter" in caplog.text) != is_filtered


def test_no_metadata_leaves_the_settings_out_of_every_form_and_the_saved_picture_has_them(start_site):
    site = start_site(options={"hides_settings": True})
    files = [httpx.get(post(site.url, response_format="url").json()["data"][0]["url"]).content]
    for kind in ("png", "jpeg", "webp"):
        files.append(base64.b64decode(post(site.url, output_format=kind).json()["data"][0]["b64_json"]))
    client = Client(site.url, analytics_enabled=False, verbose=False, download_files="downloads")
    files.append(Path(client.predict(prompt="a red circle", steps=1, api_name="/generate")[0][0]).read_bytes())
    client.close()
    assert hydit("sample", "--server", site.url, "--prompt", "a red circle", "--steps", 1, "--output", "a.png") == 0
    for data in (*files, Path("a.png").read_bytes()):
        assert b"Machine generated" in data
        assert not [
            word for word in ("circle", "demo_model") for code in ("utf-8", "utf-16-be") if word.encode(code) in data
        ]
    assert (pixels(Image.open(io.BytesIO(files[0]))) == pixels(Image.open(site.results / "0.png"))).all()
    assert "circle" in read_settings(site.results / "0.png")["request"]["prompt"]
