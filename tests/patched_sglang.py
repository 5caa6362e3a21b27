"""A copy of the installed SGLang, with each patch in patches/ whose defect it has."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from atom_plugin.hosts.sglang import HOST

PATCHES = Path(__file__).parents[1] / "patches"
STILL_IN_1_0 = ["sglang-aborted-token.patch", "sglang-custom-labels.patch"]


def copy_into(folder):
    """All but the patched files are links."""
    installed = Path(find_spec("sglang").origin).parent
    shutil.copytree(installed, folder / "sglang", copy_function=os.symlink)
    for patch in sorted(PATCHES.glob("sglang-*.patch")):
        if not HOST.version.startswith("0.") and patch.name not in STILL_IN_1_0:
            continue
        for name in re.findall(r"^\+\+\+ b/python/(\S+)", patch.read_text(), re.MULTILINE):
            source = (folder / name).read_bytes()
            (folder / name).unlink()
            (folder / name).write_bytes(source)
        subprocess.run(["patch", "-p2", "--fuzz=0", "-d", folder, "-i", patch], check=True)
