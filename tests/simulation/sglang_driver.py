"""SGLang's real scheduler, event loop, KV pools and sampler, with the fake model as the forward.

Importing this chooses SGLang's platform, so it needs a process in which SGLang is not yet loaded.
"""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import os
import sys
import tempfile
from array import array
from collections import deque
from pathlib import Path
from unittest import mock

from tests.simulation import sglang_platform
from tests.simulation.core import RECURRENT, VOCAB, Output

SCRATCH = tempfile.TemporaryDirectory(prefix="atom-simulator-")
sys.path.append(SCRATCH.name)
os.environ |= sglang_platform.environment(SCRATCH.name) | {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # SGLang admits only what it expects to fit, so it retracts only if it expects too little.
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "2",
}

# ruff: noqa: E402
import torch
import zmq
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.distributed import bootstrap
from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as host
from sglang.srt.managers.scheduler_components import ipc_channels
from sglang.srt.mem_cache import allocation, memory_pool
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from atom_plugin.hosts.sglang.scheduler import AtomScheduler
from tests.simulation.sglang_worker import FakeWorker, assign_draft_slots

torch.set_num_threads(1)
logging.disable(logging.WARNING)
allocation.assign_req_to_token_pool_func = assign_draft_slots
speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None  # Drafts overlap on a GPU.
# SGLang's own needs a GPU to be built. Its config makes the pools, and no model is run.
ModelRegistry.models["Qwen3NextForCausalLM"] = LlamaForCausalLM


class Socket(deque):
    """In place of a ZeroMQ socket, whose timing would not replay."""

    def __bool__(self):
        return True

    def send(self, message, flags=0, **_):
        self.append(message)

    def recv(self, flags=0, **_):
        if not len(self):
            raise zmq.Again
        return self.popleft()

    send_pyobj, recv_pyobj = send, recv


@functools.cache
def checkpoint(window):
    """The config of a tiny model. SGLang fills in random weights."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB}
    config |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 2**16, "eos_token_id": None}
    if window == RECURRENT:
        config |= {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
        config |= {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 32}
        config |= {f"linear_num_{part}_heads": 1 for part in ("key", "value")}
        config |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
        config |= {
            "pad_token_id": None,
            "num_key_value_heads": 1,
            "rope_scaling": {"rope_type": "default"},
        }
    elif window:
        config |= {"num_hidden_layers": 2, "is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0]}
        config |= {"sliding_window": window}
    folder = Path(SCRATCH.name, f"model-{window}")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def server_args(scenario, **overrides):
    page = 1 if scenario.seed % 3 == 1 else scenario.block_size
    chunk = min(scenario.chunk_tokens or scenario.step_tokens, scenario.step_tokens)
    settings = {
        "model_path": checkpoint(scenario.windows[-1]),
        "load_format": "dummy",
        "dtype": "float32",
        "device": "cpu",
        "skip_tokenizer_init": True,
        "random_seed": 0,
        "mem_fraction_static": 0.9,
        "context_length": scenario.max_length + 8,
        "page_size": page,
        "max_total_tokens": scenario.kv_tokens + page,
        "max_running_requests": scenario.max_running,
        "chunked_prefill_size": max(chunk // page, 1) * page,
        "max_prefill_tokens": scenario.step_tokens,
        "enable_mixed_chunk": scenario.seed % 5 == 1,
        "disable_overlap_schedule": scenario.steps_in_flight == 1,
        "disable_radix_cache": not scenario.prefix_caching,
        "enable_priority_scheduling": scenario.priorities,
        "schedule_low_priority_values_first": True,
        "priority_scheduling_preemption_threshold": 0,
    }
    if RECURRENT in scenario.windows:  # as our start-up sets it
        settings |= {"mamba_radix_cache_strategy": "no_buffer", "max_mamba_cache_size": 24}
        if scenario.prefix_caching:
            settings |= {"page_size": 1, "disable_overlap_schedule": True}
    elif scenario.windows[-1]:
        settings["swa_full_tokens_ratio"] = 1.0
    if scenario.drafts:
        settings["speculative_algorithm"] = "NGRAM"
        settings["speculative_num_draft_tokens"] = scenario.drafts + 1
        settings["speculative_ngram_max_bfs_breadth"] = 1
    return ServerArgs(**settings | overrides)


@functools.cache
def stepped(scheduler_class):
    """`scheduler_class`, with an event loop that returns after each turn."""

    class Stepped(scheduler_class):
        preemptions = 0

        def _add_request_to_queue(self, req, *args, **kwargs):
            self.preemptions += req.is_retracted
            super()._add_request_to_queue(req, *args, **kwargs)

        def turn(self):
            self.gracefully_exit = False
            self._kept = vars(self).get("result_queue")  # 0.5.23's loop starts a new one
            host.dispatch_event_loop(self)

        def ingest_requests(self, *args, **kwargs):
            self.gracefully_exit = True
            if self._kept is not None:
                self.result_queue = self._kept
            return super().ingest_requests(*args, **kwargs)

    return Stepped


def build(scheduler_class, args):
    """What follows is meant for one engine that owns its process, or is slow and has no bearing."""
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    with contextlib.ExitStack() as stack:

        def patch(*target):
            stack.enter_context(mock.patch.object(*target))

        patch(ipc_channels, "get_zmq_socket", lambda *_, **__: Socket())
        patch(host, "create_load_snapshot_writer", lambda *_, **__: None)
        patch(host, "create_scheduler_watchdog", lambda *_, **__: mock.Mock(watchdog_timeout=0))
        patch(memory_pool.MHATokenToKVPool, "_init_kv_copy_and_warmup", lambda _: None)  # Triton
        patch(attention_backend_setup, "attn_backend_wrapper", lambda _, attention: attention)
        patch(gc, "collect", lambda *_: 0)
        if torch.distributed.is_initialized():
            patch(bootstrap, "init_parallel_runtime", lambda **_: None)
        scheduler = stepped(scheduler_class)(args, PortArgs.init_new(args))
    scheduler._war_barrier_enabled = False
    scheduler.metrics_reporter.start_scheduler_time_accounting()
    return scheduler


class SglangEngine:
    """`scheduler_class` None is SGLang's own. `inline` says that the model runs in the engine."""

    def __init__(self, scenario, scheduler_class=AtomScheduler, inline=False, **overrides):
        args = server_args(scenario, **overrides)
        self.scheduler = build(scheduler_class or host.Scheduler, args)
        if not inline:
            self.scheduler._lands_early = False
        self.worker = FakeWorker(self.scheduler, scenario)
        # Its admission is too careful to retract often, so SGLang's own test switch helps.
        self.retract_every = 5 if scenario.seed % 2 else None
        self.priorities = scenario.priorities
        self.open_ids = set()

    def send(self, message):
        io_struct.sock_send(self.scheduler.ipc_channels.recv_from_tokenizer, message)

    def add(self, job, stream=True, logprobs_from=None, **sampling):
        stops = None if job.stop_token is None else [job.stop_token]
        params = SamplingParams(
            max_new_tokens=job.max_tokens, stop_token_ids=stops, temperature=0, **sampling
        )
        params.normalize(self.scheduler.tokenizer)
        self.open_ids.add(job.id)
        self.send(
            io_struct.TokenizedGenerateReqInput(
                rid=rid(job),
                input_ids=array("q", job.prompt),
                sampling_params=params,
                stream=stream,
                priority=job.priority if self.priorities else None,
                return_logprob=logprobs_from is not None,
                logprob_start_len=-1 if logprobs_from is None else logprobs_from,
                top_logprobs_num=0,
                **dict.fromkeys(["input_text", "input_embeds", "mm_inputs", "token_type_ids"]),
                token_ids_logprob=None,
            )
        )

    def abort(self, job):
        self.send(io_struct.AbortReq(rid=rid(job)))

    def id_is_free(self, job_id):
        return job_id not in self.open_ids

    def reset_cache(self):
        self.send(io_struct.PauseGenerationReqInput(mode="retract"))
        self.send(io_struct.FlushCacheReqInput())
        self.send(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))

    def messages(self):
        channels = self.scheduler.ipc_channels
        for sender in (channels.send_to_detokenizer, channels.send_to_tokenizer):
            while len(sender.socket):
                yield io_struct.sock_recv(sender.socket)

    def step(self):
        host.TEST_RETRACT, host.TEST_RETRACT_INTERVAL = bool(self.retract_every), self.retract_every
        self.scheduler.turn()
        outputs = []
        for message in self.messages():
            if isinstance(message, io_struct.AbortReq):
                outputs.append(output(message.rid, [], message.finished_reason or {}))
            elif isinstance(message, io_struct.BatchTokenIDOutput):
                outputs += map(output, message.rids, token_rows(message), message.finished_reasons)
        self.open_ids -= {each.id for each in outputs if each.finished}
        return outputs

    def busy(self):
        scheduler = self.scheduler
        return len(scheduler.ipc_channels.recv_from_tokenizer) > 0 or not scheduler.is_fully_idle()

    def leaks(self):
        scheduler = self.scheduler
        self.step()  # Once idle, SGLang checks every pool itself, and raises.
        pool, rows = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
        if scheduler.is_hybrid_swa:
            spare = pool.full_available_size() + scheduler.tree_cache.full_evictable_size()
        elif scheduler.tree_cache.supports_mamba():
            spare = pool.available_size() + scheduler.tree_cache.full_evictable_size()
        else:
            spare = pool.available_size() + scheduler.tree_cache.evictable_size()
        held = {
            "KV slots": scheduler.max_total_num_tokens - spare,
            "request rows": rows.size - rows.available_size(),
            "unanswered requests": len(self.open_ids),
        }
        if ledger := getattr(scheduler, "ledger", None):
            held["ledger entries"] = ledger.open_requests + ledger.steps_in_flight
        return [f"{count} {name}" for name, count in held.items() if count]

    def counts(self):
        ledger = getattr(self.scheduler, "ledger", None)
        return {
            "steps": len(self.worker.steps),
            "preemptions": self.scheduler.preemptions,
            **(dataclasses.asdict(ledger.counters) if ledger else {}),
        }


class _RoundOver(Exception):
    pass


class LastStage(SglangEngine):
    """In SGLang's pipeline loop. The stages before it only hand its outputs back, a round later."""

    def __init__(self, scenario, scheduler_class):
        super().__init__(scenario, scheduler_class, disable_overlap_schedule=True)
        scheduler, wire = self.scheduler, deque()
        self._stages, scheduler._has_stages = scenario.stages, True
        scheduler._pp_send_dict_to_next_stage = lambda tensors, **_: wire.append(tensors) or []
        scheduler._pp_recv_dict_from_prev_stage = lambda: (wire.popleft(), None)
        with self._as_pipeline():
            scheduler.init_pp_loop_state()
        scheduler.init_pp_loop_state = lambda: None
        scheduler.turn = self._run_a_round

    def _as_pipeline(self):
        """SGLang's own override would want a process for each stage."""
        return mock.patch.object(type(get_parallel()), "pp_size", self._stages, create=True)

    def _run_a_round(self):
        scheduler, turns = self.scheduler, iter(range(self._stages))

        def ingest_requests(**options):
            if next(turns, None) is None:
                raise _RoundOver
            return host.Scheduler.ingest_requests(scheduler, **options)

        scheduler.ingest_requests = ingest_requests
        with self._as_pipeline(), contextlib.suppress(_RoundOver):
            scheduler.event_loop_pp()

    def reset_cache(self):
        """This loop has no pause."""

    def busy(self):
        with self._as_pipeline():
            return super().busy()


def rid(job):
    return f"{job.id}."  # An abort takes every id that begins with the one it names.


def token_rows(message):
    if hasattr(message, "output_ids"):  # SGLang 0.5.23
        return message.output_ids
    return [io_struct.row_output_ids(message, row) for row in range(len(message.rids))]


def output(rid, tokens, reason):
    error = reason.get("message") if reason and reason.get("status_code") else None
    return Output(rid[:-1], list(tokens), reason is not None, error)


def start(scenario, stock=False):
    if scenario.stages > 1:
        return LastStage(scenario, None if stock else AtomScheduler)
    return SglangEngine(scenario, None if stock else AtomScheduler, inline=scenario.seed % 4 == 0)
