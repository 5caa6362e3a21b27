"""A real server on loopback, under whichever host is installed.

What differs between the hosts is in launch_vllm.py and launch_sglang.py.
"""

import contextlib
import importlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from atom_plugin.weights.hub import folder_with
from tests.conftest import HOST

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ADMIN_KEY = "test"  # SGLang 1.0 takes no control call without one
PATIENCE = 600  # seconds: only there to end a hang
# A host closes an idle connection, which a client might be about to reuse.
_NO_KEEP_ALIVE = {"Connection": "close"}

LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,  # or the hosts download GPT-OSS's chat vocabulary
}


@dataclass
class Options:
    """What to ask of the host, in words that both understand. None leaves the default."""

    host: str = HOST
    bin: Path = Path(sys.executable).parent  # of the host's environment
    model: str = SMOLLM
    activation: str | None = "flag"  # or "config", or "env"
    dtype: str | None = None
    context: int | None = None
    chunk: int | None = None  # tokens a step
    kv_tokens: int | None = None  # a cache this small, set up so that it preempts
    is_hybrid: bool = False  # The hosts then choose the size of a block.
    async_scheduling: bool = True
    ranks: int = 1  # of one stage of one replica
    stages: int = 1
    replicas: int = 1
    deals_experts: bool = False  # over all the ranks of a stage, in every replica
    is_follower: bool = False  # on a later node, where it serves no requests
    prefix: tuple[str, ...] = ()  # of its command
    tools: bool = False
    compiler: bool = (
        False  # Serving on a CPU must need none, so by default one that is called fails.
    )
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Output:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int = field(default=0, compare=False)


def commit_of(model):
    """The hosts ask the hub for the newest, and a mirror may name one that it does not hold."""
    return folder_with(model, ["config.json"]).name


def with_transports():
    """A PYTHONPATH that has the libraries by which the host moves KV. ci/slow installs them."""
    paths = os.environ.get("PYTHONPATH"), f"{sys.prefix}/transports"
    return os.pathsep.join(filter(None, paths))


def launcher(host=HOST):
    return importlib.import_module(f"tests.e2e.launch_{host}")


class Server:
    """Starts at once. Entering it waits until it serves, and leaving it ends all its processes."""

    def __init__(self, **options):
        self.options = Options(**options)
        self._launcher = launcher(self.options.host)
        self.scratch = Path(tempfile.mkdtemp(prefix="atom-server-"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, headers=_NO_KEEP_ALIVE
        )
        self.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            default_headers=_NO_KEEP_ALIVE,
        )
        command, host_env = self._launcher.command(self.options, self.port, self.scratch)
        if self.options.model in (SMOLLM, GPT2):
            command += ["--revision", commit_of(self.options.model)]
        env = {name: value for name, value in os.environ.items() if name != "ATOM_PLUGIN"}
        if self.options.activation == "env":
            env["ATOM_PLUGIN"] = "1"
        if not self.options.compiler:
            env |= {"CC": "false", "CXX": "false"}
        env |= {**LOOPBACK, **host_env, **self.options.env}
        with open(self.scratch / "log", "wb") as log:
            self.process = subprocess.Popen(
                [*self.options.prefix, *command, *self.options.args],
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._seen = {psutil.Process(self.process.pid)}

    def __enter__(self):
        if self.options.is_follower:  # It waits for the first node.
            return self
        try:
            wait_until(lambda: self.process.poll() is not None or self.health() == 200)
            assert self.process.poll() is None, f"the server did not start:\n{self.log[-6000:]}"
            self.processes()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return (self.scratch / "log").read_text(errors="replace")

    @property
    def active(self):
        """The fields of the one `atom: active` line."""
        (line,) = re.findall(r"atom: active (.*)", self.log)
        return dict(pair.split("=") for pair in line.split())

    def health(self):
        """The status of /health, or None when nothing listens."""
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def metrics(self):
        """Each sample's value by name, summed over its labels."""
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def generate(self, prompt, max_tokens, **sampling):
        """Exactly `max_tokens` tokens after the token ids in `prompt`, greedy unless told."""
        return self._launcher.generate(self, prompt, max_tokens, {"temperature": 0, **sampling})

    def generate_together(self, requests):
        """`generate(**request)` for each, all at once."""
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.generate(**request), requests))

    def processes(self):
        """Every process of this server that still runs, orphans included."""
        for process in list(self._seen):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(process.children(recursive=True))
        return [process for process in self._seen if _runs(process)]

    def ranks(self):
        """The processes that run the model, by replica, stage and rank."""
        titles = {each: " ".join(each.cmdline()) for each in self.processes()}
        for wanted in self._launcher.RANK_TITLES:
            if found := [each for each, title in titles.items() if title.startswith(wanted)]:
                return sorted(found, key=titles.get)
        raise AssertionError(f"no rank among {titles}")

    def engine(self):
        """The process that runs the model. Of several, the last."""
        return self.ranks()[-1]

    def wait_for_exit(self):
        """The exit status, once every process has gone."""
        wait_until(lambda: not self.processes())
        return self.process.wait()

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def refusal(**options):
    """The last line of a server that must stop during start-up."""
    server = Server(**options)
    try:
        wait_until(lambda: not server.processes() or server.health() == 200)
        refused = not server.processes() and server.process.wait() != 0
        assert refused, f"it was not refused:\n{server.log[-6000:]}"
        assert "Traceback" not in server.log, server.log[-6000:]
        # After several ranks, Python may go on to say that it has freed their shared memory.
        *_, last_words = (line for line in server.log.splitlines() if "resource_tr" not in line)
        assert last_words.count("atom: ") == 1, server.log[-6000:]
        return last_words
    finally:
        server.kill()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
