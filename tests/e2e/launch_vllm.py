"""How the end-to-end suite starts vLLM and talks to it."""

from tests.e2e.server import Output

PREEMPTIONS = "vllm:num_preemptions_total"
RUNNING = "vllm:num_requests_running"
_SMALL_BLOCK = 16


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
        argv += ["--num-gpu-blocks-override", options.kv_tokens // _SMALL_BLOCK]
    if not options.async_scheduling:
        argv += ["--no-async-scheduling"]
    if options.ranks > 1:
        argv += ["--tensor-parallel-size", options.ranks]
    if options.tools:
        argv += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return [str(argument) for argument in argv], {}


def generate(server, prompt, max_tokens, sampling):
    body = {"model": server.options.model, "prompt": prompt, "max_tokens": max_tokens}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, **sampling}
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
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


def engine_title(ranks):
    return "EngineCore" if ranks == 1 else f"Worker_TP{ranks - 1}"
