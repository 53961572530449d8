"""The digests that make an engine or a verdict stale."""

import shutil
import sys
from pathlib import Path

from support import ROOT, run

PRINT_DIGEST = """
from hydit.backends.tensorrt.store import graph_code
print(graph_code("hydit.families.hunyuandit.stages"))
"""


def test_an_engines_name_follows_the_code_that_makes_its_graph_and_no_wording():
    shutil.copytree(ROOT / "hydit", "hydit", ignore=shutil.ignore_patterns("demo_model", "__pycache__"))

    def digest_after(edit, *names):
        for name in names:
            with Path("hydit", name).open("a") as file:
                file.write(edit)
        reply = run(sys.executable, "-c", PRINT_DIGEST)
        assert reply.returncode == 0, reply.stderr
        return reply.stdout

    deciding = ("stages/layers.py", "families/hunyuandit/stages/layers.py", "backends/tensorrt/translations.py")
    original = digest_after("")
    assert digest_after("EDITED = 1\n", "errors.py", "web/page.py", "sampling/loop.py") == original
    assert digest_after('# A comment.\n"""A docstring."""\n', *deciding) == original
    assert len({original, *(digest_after("EDITED = 1\n", name) for name in deciding)}) == 4


def test_the_kernels_digest_covers_every_kernel(monkeypatch):
    from hydit.host import installation

    shutil.copytree(ROOT / "hydit/backends/hopper", "copy/hopper", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(installation, "PACKAGE", Path("copy"))
    digests = set()
    files = list(Path("copy/hopper").iterdir())
    for path in files:
        with path.open("a") as file:
            file.write("\nEDITED = 1\n")
        digests.add(installation._digest_of.__wrapped__("hydit.hopper"))
    assert len(digests) == len(files) > 3
