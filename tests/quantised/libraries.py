"""Runs a format's library in an environment of its own, which ci/env makes."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
_SHARED = "quantised/models.py", "quantised/with_compressed_tensors.py", "models/families.py"


def written_by(library, *arguments):
    """The folder that with_LIBRARY.py fills, shared by both hosts' tests until it changes."""
    recipe = (ROOT / "tests" / name for name in (f"quantised/with_{library}.py", *_SHARED))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in recipe)).hexdigest()[:16]
    name = "-".join(["atom", library, *arguments, str(os.getuid()), digest])
    folder = Path(tempfile.gettempdir(), name)
    with FileLock(f"{folder}.lock"):
        if not (folder / "finished").exists():
            env = Path(subprocess.check_output([ROOT / "ci/env", library], text=True).strip())
            path = {"PATH": f"{env}/bin:{os.environ['PATH']}"}  # they build extensions with ninja
            module = f"tests.quantised.with_{library}"
            command = [env / "bin/python", "-m", module, folder, *arguments]
            subprocess.run(command, check=True, cwd=ROOT, env=os.environ | path)
            (folder / "finished").touch()
    return folder
