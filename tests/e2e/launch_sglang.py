"""How the end-to-end suite starts SGLang and talks to it."""

from tests.e2e.server import ADMIN_KEY, Output

PREEMPTIONS = "sglang:num_retracted_requests_total"
RUNNING = "sglang:num_running_reqs"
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
    env = {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        "PROMETHEUS_MULTIPROC_DIR": str(scratch),
    }
    if options.activation == "config":
        (scratch / "serve.yaml").write_text("plugin: atom\n")
        argv += ["--config", scratch / "serve.yaml"]
    if options.dtype:
        argv += ["--dtype", options.dtype]
    if options.context:
        argv += ["--context-length", options.context]
    if options.chunk:
        argv += ["--chunked-prefill-size", options.chunk]
    if options.kv_tokens:
        argv += ["--page-size", _SMALL_PAGE, "--max-total-tokens", options.kv_tokens]
        # SGLang admits only what it expects to fit, so it must be made to expect too little.
        env["SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION"] = "2"
    if not options.async_scheduling:
        argv += ["--disable-overlap-schedule"]
    if options.ranks > 1:
        argv += ["--tp-size", options.ranks]
    if options.tools:
        argv += ["--tool-call-parser", "hermes"]
    return [str(argument) for argument in argv], env


def generate(server, prompt, max_tokens, sampling):
    params = {_NATIVE_NAMES.get(name, name): value for name, value in sampling.items()}
    params = {"max_new_tokens": max_tokens, "ignore_eos": True, **params}
    wanted = params.pop("logprobs", 0) is not None
    reply = _post(server, input_ids=prompt, sampling_params=params, return_logprob=wanted)
    logprobs = [logprob for logprob, *_ in reply["meta_info"].get("output_token_logprobs", ())]
    return Output(reply["output_ids"], logprobs, reply["meta_info"]["cached_tokens"])


def prompt_logprobs(server, prompt):
    """The logprob of each token of `prompt` after the first."""
    params = {"max_new_tokens": 1, "temperature": 0}
    reply = _post(server, input_ids=prompt, sampling_params=params, logprob_start_len=0)
    return [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]


def engine_title(ranks):
    return "sglang::scheduler" + ("" if ranks == 1 else f"_TP{ranks - 1}")


def _post(server, **body):
    reply = server.http.post("/generate", json={"return_logprob": True, **body})
    return reply.raise_for_status().json()
