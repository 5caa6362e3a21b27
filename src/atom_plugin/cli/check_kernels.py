"""Run every kernel on this machine against the reference, and print errors and speeds."""

import argparse
import importlib.metadata

_PACKAGES = ("atom-plugin", "torch", "triton", "amd-aiter", "vllm", "sglang")
_DTYPES = ("bfloat16", "float16", "float32")
_ROW = "| {:<13} | {:<36} | {:<8} | {:<8} | {:>7} | {:>9} | {} |"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=_DTYPES, help="Only this dtype (default: all three).")
    parser.add_argument("--quick", action="store_true", help="Leave out the full-size problems.")


def run(arguments: argparse.Namespace) -> int:
    import torch  # here, so that --help is quick

    from atom_plugin.cli import kernel_suite
    from atom_plugin.kernels import selection

    backends = selection.unchecked_backends()
    device, isa = backends[0].device, backends[0].isa
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"Device: {name} ({isa}), ROCm {torch.version.hip or 'absent'}")
    print(f"Packages: {', '.join(filter(None, map(_installed, _PACKAGES)))}\n")
    print(_ROW.format("op", "problem", "dtype", "back end", "error", "time, us", "result"))
    print(_ROW.format(*("-" * width for width in (13, 36, 8, 8, 7, 9, 6))))
    failures = 0
    for dtype in [arguments.dtype] if arguments.dtype else _DTYPES:
        for problem in kernel_suite.problems(getattr(torch, dtype), not arguments.quick):
            for backend, result in zip(backends, problem.run(backends), strict=True):
                error = "" if result.error is None else f"{result.error:.1e}"
                time = "" if result.seconds is None else f"{result.seconds * 1e6:.1f}"
                cells = problem.op, problem.name, dtype, backend.name, error, time, result.verdict
                print(_ROW.format(*cells), flush=True)
                failures += result.failed
    print(f"\n{failures} failed.")
    return 1 if failures else 0


def _installed(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None
