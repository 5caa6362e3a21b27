"""The plugin's logger. It has its own handler because each host configures only its own."""

import logging

logger = logging.getLogger("atom_plugin")

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False
