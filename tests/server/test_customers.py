"""Several customers: their passwords, what each can reach, their turns, and what is counted for each."""

import json
import re
import shutil
import threading
from pathlib import Path

import httpx
import pytest
from adapter_files import photo, save_lora
from gradio_client import Client
from prometheus_client.parser import text_string_to_metric_families
from support import PROMPT, hold, hydit, until

from hydit.models.loras import lora_names
from hydit.server.customers import Credentials
from hydit.server.queue import Queue, QueueFullError

ANNA = Credentials("anna", "first")
BO = Credentials("bo", "second")
MONITOR = Credentials("prometheus", "third")


def client_of(site, account):
    return httpx.Client(base_url=site.url, headers={"Authorization": f"Bearer {account.password}"}, timeout=60)


def draw(client, **fields):
    return client.post("/v1/images/generations", json={"prompt": PROMPT, "steps": 1, **fields})


@pytest.fixture
def site(start_site, demo):
    save_lora(Path("ckpts/customers/anna/lora/brands/secret"), demo.config.checkpoint.arch, seed=5)
    return start_site(customers=[ANNA, BO], doors={"monitor": MONITOR})


@pytest.fixture
def accounts_of(monkeypatch):
    """Gives those that `hydit app` would serve with these flags."""
    served = []
    monkeypatch.setattr("hydit.server.runner.Server", lambda service, make_app, doors: served.append(doors.accounts))
    monkeypatch.setattr("hydit.server.runner.serve", lambda *_: None)

    def run(*flags):
        assert hydit("app", "--demo", "--device", "cpu", "--no-page", "--port", 0, *flags) == 0
        return served.pop()

    return run


def test_many_come_from_the_flag_or_the_config_and_the_flags_replace_the_rest(accounts_of, monkeypatch):
    monkeypatch.setenv("HYDIT_AUTH", "me:secret")
    Path("server.toml").write_text('auth = ["anna:first", "bo:second"]')
    assert accounts_of("--auth", "anna:first", "--auth", "bo:second") == [ANNA, BO]
    assert accounts_of("--config", "server.toml") == [ANNA, BO]
    assert accounts_of("--config", "server.toml", "--auth", "bo:second") == [BO]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--auth a:secret --auth b:secret", "a and b have the same password"),
        ("--auth a:secret --metrics-auth m:secret", "a and m have the same password"),
        ("--auth a:secret --auth ../b:2", "needs a folder of that name"),
        ("--auth a:secret --auth A:2", "would share a folder"),
        ("--metrics-auth m:secret", "without --auth"),
    ],
)
def test_accounts_that_cannot_be_told_apart_are_refused(flags, message, capsys):
    assert hydit("app", "--demo", "--no-page", *flags.split()) == 2
    said = capsys.readouterr().err
    assert message in said and "secret" not in said


def test_nobody_reaches_anothers_lora(site):
    anna, bo = client_of(site, ANNA), client_of(site, BO)
    own = Path("ckpts/customers/anna/lora/brands/secret").absolute()
    assert [lora["id"] for lora in anna.get("/v1/loras").json()["data"]] == ["brands/secret", "one", "two"]
    assert draw(anna, prompt="a star <lora:secret:1>").is_success
    assert [lora["id"] for lora in bo.get("/v1/loras?model=demo_model").json()["data"]] == ["one", "two"]
    for name in ("secret", "anna/lora/brands/secret", "../../customers/anna/lora/brands/secret", str(own)):
        assert draw(bo, loras=[name]).status_code == draw(bo, prompt=f"<lora:{name}:1>").status_code == 400
    assert draw(bo, prompt="<lora:absent>").json()["error"]["message"].endswith("this server has one, two")
    assert ["secret" in client.get("/config").text for client in (anna, bo)] == [True, False]


@pytest.mark.linux("symbolic links")
def test_no_search_for_the_shared_loras_enters_a_customers_folder(site):
    own = Path("ckpts/customers/anna").absolute()
    Path("ckpts/t2i/lora/home").symlink_to(own.parent)
    Path("ckpts/t2i/lora/file.safetensors").symlink_to(own / "lora/brands/secret/adapter_model.safetensors")
    assert list(lora_names(None, (own,)).by_name) == ["one", "two"]


def test_nobody_reaches_anothers_pictures_or_uploads(site):
    anna, bo = client_of(site, ANNA), client_of(site, BO)
    url = draw(anna, response_format="url").json()["data"][0]["url"]
    saved = site.results / "anna/0.png"
    assert httpx.get(url).content == anna.get("/results/0.png").content == saved.read_bytes()
    assert httpx.get(url.replace("customer=anna", "customer=bo")).status_code == 401
    assert bo.get("/results/0.png").status_code == bo.get("/results/0.png?customer=anna").status_code == 404

    photo().save("photo.png")
    (upload,) = anna.post("/gradio_api/upload", files={"files": ("photo.png", Path("photo.png").read_bytes())}).json()
    made = Client(site.url, auth=ANNA, analytics_enabled=False, verbose=False, download_files=False)
    ((cached,), _) = made.predict(prompt=PROMPT, steps=1, api_name="/generate")
    made.close()
    for path in (saved, upload, cached["path"]):
        assert [client.get(f"/gradio_api/file={path}").status_code for client in (anna, bo)] == [200, 403]
        as_file = {"path": str(path), "meta": {"_type": "gradio.FileData"}}
        assert bo.post("/gradio_api/call/generate", json={"data": [as_file]}).status_code == 400
    assert [client.get("/preview", params={"path": upload}).status_code for client in (anna, bo)] == [200, 400]


def test_one_customer_keeps_the_folders_of_a_server_without_any(start_site):
    site = start_site(None, customers=[ANNA, ANNA._replace(password="renewed")])
    assert draw(client_of(site, ANNA._replace(password="renewed"))).is_success
    assert [path.name for path in site.results.iterdir()] == ["0.png"]


def test_customers_take_turns_and_each_has_room_of_its_own():
    queue = Queue(3)
    release = threading.Event()
    order = []
    first = queue.submit(lambda _: release.wait(60), customer="anna")
    until(lambda: first.started)
    tickets = [queue.submit(lambda _: order.append("anna"), customer="anna") for _ in range(3)]
    with pytest.raises(QueueFullError):
        queue.submit(order.append, customer="anna")
    tickets += [queue.submit(lambda _: order.append("bo"), turns=2, customer="bo")]
    assert queue.ahead_of(tickets[-1]) == 1
    release.set()
    assert not any(ticket.error() for ticket in tickets)
    assert order == ["bo", "anna", "bo", "anna", "anna"]


def test_a_full_queue_refuses_only_its_own_customer(start_site):
    site = start_site(None, customers=[ANNA, BO], queue_size=1)
    release = hold(site.service)
    for _ in range(2):
        site.service.queue.submit(lambda _: None, customer="anna")
    assert draw(client_of(site, ANNA)).status_code == 429
    assert draw(client_of(site, BO), steps=0).status_code == 400
    release.set()


def test_the_log_and_the_metrics_count_for_each_and_only_the_monitor_sees_all(site, caplog):
    def counted(account):
        families = text_string_to_metric_families(client_of(site, account).get("/metrics").text)
        samples = (one for family in families for one in family.samples if one.name.endswith("_total"))
        return {
            (one.name, one.labels["customer"], one.labels["model"]): one.value
            for one in samples
            if "model" in one.labels
        }

    with caplog.at_level("INFO", "hydit"):
        assert draw(client_of(site, ANNA), n=2).is_success and draw(client_of(site, BO)).is_success
        until(lambda: "customer=bo" in caplog.text)
    assert re.search(r"model=demo_model .* pictures=2 gpu=[0-9.]+s customer=anna", caplog.text)
    everyones = counted(MONITOR)
    assert [everyones["hydit_customer_pictures_total", name, "demo_model"] for name in ("anna", "bo")] == [2, 1]
    assert everyones["hydit_customer_gpu_seconds_total", "bo", "demo_model"] > 0
    assert counted(BO) == {key: value for key, value in everyones.items() if key[1] == "bo"}
    assert draw(client_of(site, MONITOR)).status_code == 401


def test_a_model_answers_to_the_name_that_started_it_and_a_release_to_its_short_one(start_site, z_root):
    shutil.copytree(z_root, "ckpts/Z-Image-Turbo")
    url = start_site(None, options={"started_as": "my/path"}).url
    assert httpx.get(f"{url}/v1/models/my/path").json()["id"] == "demo_model"
    for name in ("z-image-turbo", "Tongyi-MAI/Z-Image-Turbo"):
        assert httpx.get(f"{url}/v1/models/{name}").json()["id"] == "Z-Image-Turbo"
    body = {"prompt": PROMPT, "steps": 1, "size": "256x256", "model": "z-image-turbo"}
    assert httpx.post(f"{url}/v1/images/generations", json=body, timeout=60).json()["model"] == "Z-Image-Turbo"
    assert httpx.get(f"{url}/v1/models/z-image").status_code == httpx.get(f"{url}/v1/loras?model=x").status_code == 404


@pytest.mark.parametrize("fields", [{}, {"strength": "0.5"}])
def test_an_edit_that_only_redraws_says_so(fields, start_site):
    photo().save("photo.png")
    files = {"image": Path("photo.png").read_bytes()}
    data = {"prompt": "a red star", "steps": "2", **fields}
    reply = httpx.post(f"{start_site(None).url}/v1/images/edits", data=data, files=files, timeout=60)
    assert ("takes no instructions, so the picture was redrawn" in json.dumps(reply.json()["warnings"])) == (not fields)


@pytest.mark.parametrize(
    ("language", "words"), [("en", "The user or the password is wrong"), ("zh", "用户名或密码错误")]
)
def test_a_browser_is_refused_in_words_and_a_client_in_json(language, words, start_site):
    url = start_site(language, ANNA).url
    reply = httpx.get(url, headers={"Accept": "text/html,*/*"}, auth=("anna", "wrong"))
    assert (reply.status_code, reply.text.startswith(words), "www-authenticate" in reply.headers) == (401, True, True)
    assert httpx.get(url).json()["error"]["type"] == "authentication_error"
    assert httpx.get(f"{url}/absent", headers={"Accept": "text/html"}, auth=ANNA).text == "GET /absent: Not Found"
