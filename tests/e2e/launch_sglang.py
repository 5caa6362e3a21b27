"""How the end-to-end suite starts SGLang and talks to it."""

import contextlib
import random
import threading

import httpx

from tests.e2e.server import ADMIN_KEY, Output, free_port, with_transports

PREEMPTIONS = "sglang:num_retracted_requests_total"
RUNNING = "sglang:num_running_reqs"
RANK_TITLES = ("sglang::scheduler",)
LOAD_ADAPTER, UNLOAD_ADAPTER = "/load_lora_adapter", "/unload_lora_adapter"
NETWORK_CONNECTOR = "mooncake_tcp"
_BOOTSTRAP_PORT = "--disaggregation-bootstrap-port"
_SMALL_PAGE = 16
_NATIVE_NAMES = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}


def command(options, port, scratch):
    """The command line, and the variables that it needs."""
    if options.activation == "flag":
        argv = [options.bin / "python", "-m", "sglang.launch_server", "--plugin", "atom"]
    else:
        argv = [options.bin / "sglang", "serve"]
    argv += ["--model-path", options.model, "--host", "127.0.0.1", "--port", port]
    argv += ["--enable-metrics", "--enable-cache-report", "--admin-api-key", ADMIN_KEY]
    env = {"PROMETHEUS_MULTIPROC_DIR": str(scratch)}
    if options.replicas == 1 and "--nnodes" not in options.args:  # Only those need a port to meet.
        env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/rendezvous"
    if options.activation == "config":
        (scratch / "serve.yaml").write_text("plugin: atom\n")
        argv += ["--config", scratch / "serve.yaml"]
    if options.dtype:
        argv += ["--dtype", options.dtype]
    if options.context:
        argv += ["--context-length", options.context]
    if options.chunk:
        sharing = options.replicas if options.deals_experts else 1
        argv += ["--chunked-prefill-size", options.chunk * sharing]
    if options.kv_tokens:
        page = 1 if options.is_hybrid else _SMALL_PAGE
        argv += ["--page-size", page, "--max-total-tokens", options.kv_tokens]
        # SGLang admits only what it expects to fit, so it must be made to expect too little.
        env["SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION"] = "2"
    if not options.async_scheduling:
        argv += ["--disable-overlap-schedule"]
    ranks = options.ranks * (options.replicas if options.deals_experts else 1)
    if ranks > 1:
        argv += ["--tp-size", ranks]
    if options.stages > 1:
        argv += ["--pp-size", options.stages]
    if options.replicas > 1:
        argv += ["--attn-dp-size" if options.deals_experts else "--dp-size", options.replicas]
    if options.deals_experts:
        argv += ["--ep-size", ranks]
    if options.tools:
        argv += ["--tool-call-parser", "hermes"]
    return [str(argument) for argument in argv], env


def node_args(rank, address, port):
    """Of one of two nodes, which meet at the first one's address."""
    return tuple(f"--nnodes 2 --node-rank {rank} --dist-init-addr {address}:{port}".split())


def transfer_options(connector, role, folder):
    args = "--disaggregation-mode", role, "--disaggregation-transfer-backend", connector
    args += _BOOTSTRAP_PORT, str(free_port()), "--num-reserved-decode-tokens", "2"
    return {"args": args, "env": {"PYTHONPATH": with_transports()}}


def lora_options(adapters, slots):
    """The flags and the variables. `adapters` has the folder of each name."""
    args = "--max-loras-per-batch", str(slots), "--max-lora-rank", "32", "--lora-paths"
    return (*args, *(f"{name}={folder}" for name, folder in adapters.items())), {}


def reload_adapter(server, name, folder):
    server.http.post(UNLOAD_ADAPTER, json={"lora_name": name}).raise_for_status()
    body = {"lora_name": name, "lora_path": str(folder)}
    server.http.post(LOAD_ADAPTER, json=body).raise_for_status()


def routing(replica):
    """The headers and the fields of a request for that replica."""
    return {}, {} if replica is None else {"routed_dp_rank": replica}


def generate_apart(prefill, decode, prompt, max_tokens, sampling, between):
    """As a router does it. `between` is called before the decode server is asked."""
    args = prefill.options.args
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": random.getrandbits(62)}
    room["bootstrap_port"] = int(args[args.index(_BOOTSTRAP_PORT) + 1])

    def ask_for_prefill():
        with contextlib.suppress(httpx.HTTPError):  # The decode server's answer tells.
            generate(prefill, prompt, max_tokens, sampling, **room)

    threading.Thread(target=ask_for_prefill, daemon=True).start()
    between()
    return generate(decode, prompt, max_tokens, sampling, **room)


def misdirections(prefill, prompt):
    """What a faulty router might tell a decode server of where the prompt's KV is."""
    nobody = {"bootstrap_host": "127.0.0.1", "bootstrap_port": free_port()}
    return {}, nobody, {"bootstrap_room": 7}, nobody | {"bootstrap_room": 2**70}


def send_misdirected(decode, prompt, misdirection):
    generate(decode, prompt, 5, {}, **misdirection)


def check_kv_was_transferred(decode):
    assert "Prefill batch" not in decode.log


def generate(server, prompt, max_tokens, sampling, **body):
    params = {_NATIVE_NAMES.get(name, name): value for name, value in sampling.items()}
    params = {"max_new_tokens": max_tokens, "ignore_eos": True, **params}
    wanted = params.pop("logprobs", 0) is not None
    if adapter := params.pop("adapter", None):
        body["lora_path"] = adapter
    body |= routing(params.pop("replica", None))[1]
    reply = _post(server, input_ids=prompt, sampling_params=params, return_logprob=wanted, **body)
    logprobs = [logprob for logprob, *_ in reply["meta_info"].get("output_token_logprobs", ())]
    return Output(reply["output_ids"], logprobs, reply["meta_info"]["cached_tokens"])


def prompt_logprobs(server, prompt):
    """The logprob of each token of `prompt` after the first."""
    params = {"max_new_tokens": 1, "temperature": 0}
    reply = _post(server, input_ids=prompt, sampling_params=params, logprob_start_len=0)
    return [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]


def _post(server, **body):
    reply = server.http.post("/generate", json={"return_logprob": True, **body})
    return reply.raise_for_status().json()
