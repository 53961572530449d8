"""The digests that make an engine or a verdict stale."""

import shutil
import sys
from pathlib import Path

from support import ROOT, run

from hydit.host.sources import source_files

PRINT_DIGEST = "from hydit.backends.tensorrt.recipes import graph_digest; print(graph_digest())"


def test_the_engines_digest_follows_the_code_that_makes_graphs_and_no_other():
    shutil.copytree(ROOT / "hydit", "hydit", ignore=shutil.ignore_patterns("demo_model", "__pycache__"))

    def digest_after_editing(name):
        with Path("hydit", name).open("a") as file:
            file.write("# An edit.\n")
        reply = run(sys.executable, "-c", PRINT_DIGEST)
        assert reply.returncode == 0, reply.stderr
        return reply.stdout

    digests = [digest_after_editing("web/page.py"), digest_after_editing("sampling/loop.py")]
    assert digests[0] == digests[1]
    for name in ("model/layers.py", "components/vae_decoder.py", "backends/tensorrt/translations.py"):
        digests.append(digest_after_editing(name))
    assert len(set(digests)) == 4


def test_the_kernels_digest_covers_every_kernel():
    kernels = set(ROOT.glob("hydit/backends/fused/[!_]*.py"))
    assert kernels <= set(source_files("hydit.backends.fused.backend"))
