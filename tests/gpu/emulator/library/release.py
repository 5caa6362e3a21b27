"""Which AITER runs: the checkout that AITER_CHECKOUT names, or else what ci/env installs."""

import os
import sys
from pathlib import Path

INSTALLED = Path(sys.prefix, "amd-aiter")
IS_CHECKOUT = bool(os.environ.get("AITER_CHECKOUT"))
ROOT = Path(os.environ["AITER_CHECKOUT"]) if IS_CHECKOUT else INSTALLED
NATIVE = ROOT if IS_CHECKOUT else ROOT / "aiter_meta"  # holds csrc/ and hsa/
OLDEST_CHECKOUT = "0.1.20"  # any checkout is taken for this release
