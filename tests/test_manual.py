"""The README, the docs and the package, used as a reader would."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from PIL import Image
from support import ROOT, hydit, pixels, run

from hydit.cli import COMMANDS, make_parser

PAGES = [ROOT / "README.md", ROOT / "ckpts/README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {
    "python sample_t2i.py": "hydit sample",
    "python app.py": "hydit app",
    "sh trt/build_engine.sh": "hydit build",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_documented_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    lines = [re.sub("|".join(SCRIPTS), lambda match: SCRIPTS[match[0]], line) for line in lines]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hydit ")]
    assert {command[0] for command in commands} >= set(COMMANDS) - {"doctor"}
    for arguments in commands:
        make_parser().parse_args(arguments)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / (target or page.name)
            assert path.is_file(), (page, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


@pytest.mark.slow
@pytest.mark.linux("shell")
def test_the_readmes_batch_and_verification_run():
    """Its other commands are run by the tests of the installer and of the server, and by the one below."""
    (script,) = (block for block in blocks(PAGES[0], "sh") if "hydit batch" in block)
    reply = run("sh", "-ec", script)
    assert reply.returncode == 0, reply.stderr
    assert "PASSED" in reply.stdout and len(list(Path("results/shapes").glob("*.png"))) == 2


@pytest.mark.slow
@pytest.mark.linux("make")
def test_make_demo():
    for name in ("Makefile", "sample_t2i.py", "trt", "requirements.txt"):
        Path(name).symlink_to(ROOT / name)
    reply = run("make", "--old-file=trt/activate.sh", "demo")
    assert re.search("on the CPU: torch|: trt, TensorRT", reply.stderr), reply.stderr
    assert pixels(Image.open("results/0.png"))[3, 3].argmax() == 2


@pytest.mark.slow
def test_the_python_examples_run():
    Path("example.py").write_text("\n".join(blocks(ROOT / "docs/python.md", "python")), encoding="utf-8")
    reply = run(sys.executable, "example.py")
    assert reply.stdout.startswith("results/0.png 0\nresults/1.png 1\n1 "), reply.stderr
    assert reply.returncode == 0


def test_the_example_table_is_sound(capsys):
    Path("p.csv").write_text(blocks(ROOT / "docs/batches.md", "csv")[0], encoding="utf-8")
    assert hydit("batch", "p.csv", "--check") == 0
    assert capsys.readouterr().out == "2 rows ask for 2 pictures.\n"


@pytest.mark.slow
@pytest.mark.linux("symbolic links")
def test_a_wheel_works_outside_the_checkout_and_names_its_missing_extras(tmp_path):
    """The new environment has this one's packages, but for hydit and its extras."""
    ignored = shutil.ignore_patterns(".*", "build", "ckpts", "results", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=ignored)
    reply = run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source")
    assert reply.returncode == 0, reply.stderr
    shutil.rmtree("source")
    assert run(sys.executable, "-m", "venv", "--without-pip", "env").returncode == 0
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("hydit|tensorrt|polygraphy|onnx|gradio|^ray", entry.name):
            (site / entry.name).symlink_to(entry)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    reply = run("env/bin/python", "-m", "pip", "install", "--no-index", *Path().glob("*.whl"), env=variables)
    assert reply.returncode == 0, reply.stderr
    assert (site / "hydit/web/page.css").is_file()
    assert (site / "hydit/demo_klein/tokenizer/chat_template.jinja").is_file()

    reply = run("env/bin/hydit", "sample", "--demo", "--device", "cpu", env=variables)
    assert reply.returncode == 0, reply.stderr
    assert pixels(Image.open("results/0.png"))[3, 3].argmax() == 2
    for arguments, remedy in (
        ("app --demo", "pip install 'gradio>="),
        ("batch p.txt --workers 2", "pip install 'ray>="),
        ("build --demo", "pip install polygraphy"),
    ):
        reply = run("env/bin/hydit", *arguments.split(), env=variables)
        assert (reply.returncode, remedy in reply.stderr) == (2, True), reply.stderr
        assert "trt/" not in reply.stderr
    reply = run("env/bin/hydit", "doctor", "--demo", env=variables)
    assert "pip install polygraphy" in reply.stdout
    assert "trt/" not in reply.stdout
