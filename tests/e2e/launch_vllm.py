"""How the end-to-end suite starts vLLM and talks to it."""

import json

from tests.e2e.server import Output, free_port, wait_until, with_transports

PREEMPTIONS = "vllm:num_preemptions_total"
RUNNING = "vllm:num_requests_running"
RANK_TITLES = "VLLM::Worker", "VLLM::EngineCore"  # An engine with one rank has no worker.
NETWORK_CONNECTOR = "NixlConnector"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_SMALL_BLOCK, _HYBRID_BLOCK = 16, 48


def command(options, port, scratch):
    """The command line, and the variables that it needs."""
    argv = [options.bin / "vllm", "serve", options.model]
    argv += ["--host", "127.0.0.1", "--port", port, "--enable-prompt-tokens-details"]
    argv += ["--shutdown-timeout", 120]  # SGLang drains by default
    if options.activation == "flag":
        argv += ["--plugin", "atom"]
    elif options.activation == "config":
        (scratch / "serve.yaml").write_text("plugin: atom\n")
        argv += ["--config", scratch / "serve.yaml"]
    if options.dtype:
        argv += ["--dtype", options.dtype]
    if options.context:
        argv += ["--max-model-len", options.context]
    if options.chunk:
        argv += ["--max-num-batched-tokens", options.chunk]
        argv += ["--max-num-seqs", min(options.chunk, 64)]
    if options.kv_tokens:
        argv += ["--block-size", _SMALL_BLOCK]
        block = _HYBRID_BLOCK if options.is_hybrid else _SMALL_BLOCK
        argv += ["--num-gpu-blocks-override", options.kv_tokens // block]
    if not options.async_scheduling:
        argv += ["--no-async-scheduling"]
    if options.ranks > 1:
        argv += ["--tensor-parallel-size", options.ranks]
    if options.stages > 1:
        argv += ["--pipeline-parallel-size", options.stages]
    if options.replicas > 1:
        argv += ["--data-parallel-size", options.replicas]
    if options.deals_experts:
        argv += ["--enable-expert-parallel"]
    if options.tools:
        argv += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return [str(argument) for argument in argv], {}


def node_args(rank, address, port):
    """Of one of two nodes, which meet at the first one's address."""
    args = f"--nnodes 2 --node-rank {rank} --master-addr {address} --master-port {port}"
    return (*args.split(), *["--headless"] * rank)


def transfer_options(connector, role, folder):
    config = {"kv_connector": connector, "kv_buffer_device": "cpu"}
    config["kv_role"] = {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
    args = ()
    if connector == "ExampleConnector":
        config["kv_connector_extra_config"] = {"shared_storage_path": str(folder / "kv")}
        args = ("--no-enable-chunked-prefill",)
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), "UCX_NET_DEVICES": "lo"}
    env |= {"UCX_TLS": "tcp", "PYTHONPATH": with_transports()}
    return {"args": ("--kv-transfer-config", json.dumps(config), *args), "env": env}


def lora_options(adapters, slots):
    """The flags and the variables. `adapters` has the folder of each name."""
    args = "--enable-lora", "--max-loras", str(slots), "--max-lora-rank", "32", "--lora-modules"
    args += tuple(f"{name}={folder}" for name, folder in adapters.items())
    return args, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def reload_adapter(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    server.http.post(LOAD_ADAPTER, json=body).raise_for_status()


def routing(replica):
    """The headers and the fields of a request for that replica."""
    return {} if replica is None else {"X-data-parallel-rank": str(replica)}, {}


def generate_apart(prefill, decode, prompt, max_tokens, sampling, between):
    """As a router does it. `between` is called before the decode server is asked."""
    reply = _complete(prefill, prompt, 1, {"kv_transfer_params": {"do_remote_decode": True}})
    between()
    where = {"kv_transfer_params": reply.get("kv_transfer_params")}
    return generate(decode, prompt, max_tokens, sampling | where)


def misdirections(prefill, prompt):
    """What a faulty router might tell a decode server of where the prompt's KV is."""
    reply = _complete(prefill, prompt, 1, {"kv_transfer_params": {"do_remote_decode": True}})
    right = reply["kv_transfer_params"]
    far_blocks = [[10**6] * len(group) for group in right["remote_block_ids"]]
    wrong = {"remote_block_ids": []}, {"remote_engine_id": []}, {"remote_block_ids": far_blocks}
    for each in ({"do_remote_prefill": True}, *(right | change for change in wrong)):
        yield {"kv_transfer_params": each}


def send_misdirected(decode, prompt, misdirection):
    generate(decode, prompt, 5, misdirection)


def check_kv_was_transferred(decode):
    wait_until(lambda: decode.metrics()["vllm:external_prefix_cache_hits_total"] >= 192)


def _complete(server, prompt, max_tokens, sampling):
    body = {"model": server.options.model, "prompt": prompt, "max_tokens": max_tokens}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, **sampling}
    body["model"] = body.pop("adapter", None) or body["model"]
    headers, _ = routing(body.pop("replica", None))
    return server.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()


def generate(server, prompt, max_tokens, sampling):
    reply = _complete(server, prompt, max_tokens, sampling)
    (choice,) = reply["choices"]
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    logprobs = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
    return Output(choice["token_ids"], logprobs, cached)


def prompt_logprobs(server, prompt):
    """The logprob of each token of `prompt` after the first."""
    body = {"model": server.options.model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    rows = reply["choices"][0]["prompt_logprobs"]
    return [row[str(token)]["logprob"] for token, row in zip(prompt[1:], rows[1:], strict=True)]
