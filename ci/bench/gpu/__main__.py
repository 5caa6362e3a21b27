"""Runs the doctor, the self-check, an accuracy entry, and the plugin against the stock host.

It uses this Python's host and plugin, installs nothing, and writes one report for a bug.
"""

import argparse
import re
import sys
from importlib.util import find_spec
from pathlib import Path

PARTS = ("doctor", "self-check", "accuracy", "plugin", "stock")
_GPU_DEVICES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")
# The servers are ours to place and to switch, and nothing else can reach them.
_RESERVED = re.compile(r"--(plugin|host|port|uds|api[-_]key|ssl[-_].*)(=|$)")


def main(argv):
    parser = _parser()
    own, flags = (
        (argv[: argv.index("--")], argv[argv.index("--") + 1 :]) if "--" in argv else (argv, [])
    )
    args = parser.parse_args(own)
    if reserved := [word.partition("=")[0] for word in flags if _RESERVED.match(word)]:
        parser.error(f"drop {' and '.join(reserved)}: it starts its own servers, on loopback")
    if set(args.skip) == set(PARTS):
        parser.error("--skip leaves nothing to run")
    if obstacle := _obstacle():
        parser.exit(2, f"ci/benchmark gpu: {obstacle}\n")

    from ci.bench import contenders  # here, since they need the host's packages
    from ci.bench.gpu import run

    contenders.unwind_on_signals()
    try:
        return run.everything(args, flags, [part for part in PARTS if part not in args.skip])
    except run.BadArgument as error:
        parser.error(str(error))


def _parser():
    usage = "%(prog)s [OPTIONS] [-- SERVE-FLAGS]"
    parser = argparse.ArgumentParser("ci/benchmark gpu", usage, __doc__)
    add = parser.add_argument
    add("--model", help="what both servers serve (default: the accuracy entry's model)")
    add("--entry", default="llama3-8b", help="of the accuracy catalogue (default: %(default)s)")
    add("--data-dir", type=Path, metavar="DIR", help="read its data here, not from the hub")
    add("--limit", type=_positive, metavar="N", help="at most this many of its rows")
    add("--rounds", type=_positive, default=3, metavar="N", help="of each workload (default: 3)")
    add(
        "--timeout",
        type=_positive,
        default=3600,
        metavar="SECONDS",
        help="for a part, or a server's start",
    )
    add("--skip", action="append", default=[], choices=PARTS, help="may be repeated")
    add("--output", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    return parser


def _positive(text):
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _obstacle():
    """The driver is asked first, which needs nothing installed."""
    if not any(Path(device).exists() for device in _GPU_DEVICES):
        return (
            "this machine has no GPU. A container needs --device /dev/kfd --device /dev/dri."
            " For a dry run without one, use `atom-plugin doctor MODEL --gpu mi300x`"
        )
    if not find_spec("atom_plugin") or not (find_spec("vllm") or find_spec("sglang")):
        return f"{sys.executable} lacks the plugin or a host. Run it in an image of docs/rocm.md"

    from atom_plugin.errors import AtomError
    from atom_plugin.kernels.selection import on_gpu

    try:
        return None if on_gpu() else "torch finds no GPU, or ATOM_BACKEND asks for the CPU"
    except AtomError as error:
        return error.cause


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
