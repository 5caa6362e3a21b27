"""A server in the serving benchmark, and the best known settings of those that run on vLLM."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx
import psutil

from atom_plugin.hosts import sglang, vllm
from atom_plugin.weights.hub import folder_with
from tests.e2e.server import LOOPBACK, free_port

ENVS = Path(os.environ.get("ENVS", Path(__file__).parents[2] / ".envs"))
VLLM, SGLANG = (ENVS / f"{h.package}-{h.supported[0]}/bin" for h in (vllm.HOST, sglang.HOST))
CORES = sorted(os.sched_getaffinity(0))
LONGEST = 8192
US, US_ON_SGLANG = "atom+vllm", "atom+sglang"
CPU = Path("/proc/cpuinfo").read_text()
HAS_BF16 = "avx512_bf16" in CPU
USES_ZENTORCH = "AuthenticAMD" in CPU and "avx512" in CPU  # elsewhere, vLLM ignores it


@dataclass
class Contender:
    family: str
    variant: str
    command: list
    env: dict = field(default_factory=dict)
    slots: int = sys.maxsize
    context: int = LONGEST
    worth_it_if: "Contender | None" = None  # that one still leads its family at something
    races_with: str | None = None  # another family, if only the best of both can stay up
    active_lines: tuple = ()  # what its log must say, since a host starts without a failed plugin
    log: Path | None = None  # by default, a file that goes with the server
    patience: float = math.inf  # seconds, for it to start

    def takes(self, workload):
        return workload.clients <= self.slots and workload.tokens_in < self.context

    @property
    def name(self):
        return f"{self.family} {self.variant}".strip()

    @property
    def is_ours(self):
        return "--plugin" in self.command

    @contextlib.contextmanager
    def serving(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [str(word() if callable(word) else word) for word in self.command]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        with (
            tempfile.TemporaryDirectory() as scratch,
            open(self.log or f"{scratch}/log", "w+") as log,
        ):
            rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous"}
            env = os.environ | LOOPBACK | rendezvous | self.env
            started = time.monotonic()
            self._process = psutil.Popen(
                command, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )
            try:
                while not self._healthy():
                    late = time.monotonic() - started > self.patience
                    if late or self._process.poll() is not None:
                        when = f" within {self.patience} s" if late else ""
                        tail = Path(log.name).read_text(errors="replace")[-4000:]
                        sys.exit(f"{self.name} did not start{when}:\n{tail}")
                    time.sleep(0.25)
                self.start_seconds = time.monotonic() - started
                said = Path(log.name).read_text(errors="replace")
                for line in ("atom: active",) if self.is_ours else self.active_lines:
                    if line not in said:
                        sys.exit(f"the plugin is not active in {self.name}: no {line!r} in its log")
                self.idle_bytes = self.resident_bytes()
                yield self
            finally:
                end_session(self._process)

    def resident_bytes(self):
        """Memory that its processes hold, apart from the libraries that they map."""
        return sum(
            sum(each.anonymous if ".so" in each.path else each.pss for each in p.memory_maps())
            for p in self._processes()
        )

    def _processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _healthy(self):
        try:
            return httpx.get(f"{self.url}/health", timeout=60, trust_env=False).status_code == 200
        except httpx.TransportError:
            return False


def unwind_on_signals():
    """Servers have sessions of their own, so they end only if this process gets to end them."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)


def end_session(leader):
    """Ends a process that leads a session and all that it started, and waits for their memory."""
    members = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        if leader.poll() is None:  # Some may have sessions of their own.
            members.update(psutil.Process(leader.pid).children(recursive=True))
    for process in psutil.process_iter():  # and some may be orphans
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process.pid) == leader.pid:
                members.add(process)
    for process in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs([each for each in members if each.pid != leader.pid], timeout=10)
    with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
        leader.wait(60)  # One that is stuck in a GPU's driver never ends.


def ours(model, *flags, family=US):
    command = [VLLM / "vllm", "serve", model, "--plugin", "atom", *flags]
    return Contender(family, "", command)


def vllm_cpu(model, build, dtype, *flags, kv_bytes=1 << 30):
    home = ENVS / build
    preloaded = [*Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4"), home / "lib/libiomp5.so"]
    env = {
        "LD_PRELOAD": ":".join(map(str, preloaded)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
    }
    command = [home / "bin/vllm", "serve", model, "--dtype", dtype, "--max-model-len", LONGEST]
    command += ["--kv-cache-memory-bytes", kv_bytes, *flags]
    mode = "eager" if "--enforce-eager" in flags else "compiled"
    return Contender(
        "vllm-cpu", f"{'zentorch ' * (build == 'zentorch')}{dtype} {mode}", command, env
    )


def pace(model, *flags):
    """AMD's plugin for vLLM's CPU build."""
    stock = vllm_cpu(model, "pace", "bfloat16", *flags)
    # It runs in the engine's process, whose threads vLLM does not set. They stay unbound:
    # OpenMP would bind the front end to one core, and the engine would inherit only that.
    threads = {"OMP_NUM_THREADS": str(len(CORES))}
    lines = "pace-vllm: PaceWorker active", "pace-vllm: PaceKVCache allocated"
    return replace(stock, family="pace", env=stock.env | threads, active_lines=lines)


def downloaded(model):
    return folder_with(model, ["*.json", "*.txt", "*.safetensors"])
