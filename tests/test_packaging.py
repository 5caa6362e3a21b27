"""The package works the same however it was installed, and the checkout does not hide it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PROBE = """
import importlib.metadata, torch
from atom_plugin.kernels import cpu, selection
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases
assert cpu.__file__.startswith({site!r}), cpu.__file__
installed = importlib.metadata.distribution("atom-plugin")
assert {{"vllm.platform_plugins", "sglang.srt.platforms"}} <= installed.entry_points.groups
backends = selection.backend(), ReferenceBackend()
assert backends[0].name == "cpu"
assert cases.error(*(cases.linear(each, torch.float32, 3, 40, 50) for each in backends)) < 1e-5
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sdist", "wheel", "git"])
def test_install(tmp_path, form):
    source, site = f"git+file://{ROOT}", tmp_path / "site"
    if form != "git":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", f"--{form}", "--outdir", tmp_path, tmp_path / "clone")
        (source,) = tmp_path.glob("atom_plugin-*")
    run(sys.executable, "-m", "venv", tmp_path / "pip")
    run(tmp_path / "pip/bin/pip", "install", "--quiet", "--no-deps", "--target", site, source)
    # -S keeps the editable install out, while the path still has torch.
    path = os.pathsep.join(map(str, [site, Path(torch.__file__).parents[1]]))
    probe = PROBE.format(site=str(site))
    run(sys.executable, "-S", "-c", probe, cwd=ROOT, env=os.environ | {"PYTHONPATH": path})
