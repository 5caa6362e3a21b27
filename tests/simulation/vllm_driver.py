"""vLLM's real engine core and scheduler, with the fake model in place of the executor."""

import copy
import dataclasses
import functools
import itertools
import json
import logging
import random
import tempfile
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import DeviceConfig, ModelConfig, SpeculativeConfig, VllmConfig
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.engine import core
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from atom_plugin.hosts.vllm.scheduler import AtomScheduler
from tests.simulation.core import (
    RECURRENT,
    VOCAB,
    FakeModel,
    Output,
    Violation,
    continuation,
    in_order,
)


@dataclasses.dataclass
class Row:
    """What a worker keeps for a request. It knows its own tokens before the scheduler does."""

    tokens: list[int]
    computed: int
    slots: list[list[int]]
    truth: list[int]  # the prompt and its sequential continuation, to draft from


class FakeExecutor:
    """Computes each step when it is dispatched, from nothing but what the scheduler sends."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.model = FakeModel(scenario.windows, scenario.drafts)
        self.rng = random.Random(f"drafts {scenario.seed}")
        self.rows = {}
        self.steps = []
        self.admitted = []  # the context that each new or resumed request came with
        self.tamper = lambda output: None

    def execute_model(self, step, non_block=False):
        for request_id in {*step.finished_req_ids, *step.preempted_req_ids}:
            self.rows.pop(request_id, None)
        assert not step.kv_cache_block_copies, "the fake worker cannot copy blocks"
        for new in step.scheduled_new_reqs:
            self.admit(new)
        cached = step.scheduled_cached_reqs
        for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.add_blocks(self.rows[request_id], blocks or ())

        drafts = step.scheduled_spec_decode_tokens
        sampled = {
            request_id: self.run(self.rows[request_id], count, drafts.get(request_id, []))
            for request_id, count in step.num_scheduled_tokens.items()
        }
        self.sampled_for = [request_id for request_id, tokens in sampled.items() if tokens]
        output = ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()))
        self.tamper(output)
        self.steps.append(step)
        self.future = Future()
        self.future.set_result(output)
        return self.future

    def sample_tokens(self, grammar_output, non_block=False):
        return self.future

    def take_draft_token_ids(self):
        count = self.rng.randint(0, self.scenario.drafts)
        drafts = [self.draft(self.rows[request_id], count) for request_id in self.sampled_for]
        return DraftTokenIds(self.sampled_for, drafts)

    def admit(self, new):
        truth = list(new.prompt_token_ids)
        if self.scenario.drafts:
            truth += continuation(truth, new.sampling_params.max_tokens, self.scenario.windows)
        row = Row(
            list(new.prefill_token_ids), new.num_computed_tokens, [[] for _ in new.block_ids], truth
        )
        self.rows[new.req_id] = row
        self.admitted.append(list(row.tokens))
        self.add_blocks(row, new.block_ids)

    def add_blocks(self, row, block_ids):
        for window, slots, blocks in zip(self.scenario.windows, row.slots, block_ids, strict=False):
            size = block_size_of(self.scenario, window)
            if window == RECURRENT:
                slots += (block for block in blocks for _ in range(size))
            else:
                slots += (block * size + offset for block in blocks for offset in range(size))

    def carry_state_onward(self, row, count):
        """As vLLM's runners do, before a step that ends in another block."""
        for (window, states), slots in zip(self.model.groups, row.slots, strict=True):
            if window == RECURRENT and row.computed:
                states[slots[row.computed + count - 1]] = states.get(slots[row.computed - 1], {})

    def draft(self, row, count):
        guesses = [*row.truth[len(row.tokens) :], *[0] * count][:count]
        return [guess if self.rng.random() < 0.7 else (guess + 1) % VOCAB for guess in guesses]

    def run(self, row, count, drafts):
        end = row.computed + count - len(drafts)
        if end > len(row.tokens):
            raise Violation(f"position {end - 1} was scheduled, but its token does not exist")
        if -1 in drafts:  # async scheduling leaves the drafts to the worker
            drafts = self.draft(row, len(drafts))
        self.carry_state_onward(row, count)
        sampled = self.model.forward(
            row.slots, row.computed, row.tokens[row.computed : end] + drafts
        )[-1 - len(drafts) :]
        if end < len(row.tokens):
            row.computed = end
            return []
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        row.tokens += sampled[: accepted + 1]
        row.computed = end + accepted
        return sampled[: accepted + 1]


class Config(VllmConfig):
    max_concurrent_batches = 1  # derived in VllmConfig; each scenario sets it


@functools.cache
def base_config():
    logging.getLogger("vllm").setLevel(logging.ERROR)
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama))
        model = ModelConfig(model=folder, skip_tokenizer_init=True, dtype="float32")
        return VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))


def changed(config, **changes):
    """A copy that skips validation, so the platform at hand cannot refuse or rewrite a setting."""
    config = copy.copy(config)
    vars(config).update(changes)
    return config


def caches_prefixes(scenario):
    """With recurrent state, start-up turns it off for drafts."""
    return scenario.prefix_caching and not (scenario.drafts and RECURRENT in scenario.windows)


def state_cache_mode(scenario):
    """Only vLLM 0.34 has it."""
    return "align" if RECURRENT in scenario.windows and caches_prefixes(scenario) else "none"


def block_size_of(scenario, window):
    is_whole = window == RECURRENT and not caches_prefixes(scenario)
    return scenario.max_length if is_whole else scenario.block_size


def make_config(scenario, scheduler_class, inline):
    base = base_config()
    config = changed(
        base,
        max_concurrent_batches=scenario.steps_in_flight,
        model_config=changed(base.model_config, max_model_len=scenario.max_length),
        parallel_config=changed(
            base.parallel_config,
            distributed_executor_backend="uni" if inline and scenario.stages == 1 else "mp",
            pipeline_parallel_size=scenario.stages,
        ),
        cache_config=changed(
            base.cache_config,
            block_size=scenario.block_size,
            enable_prefix_caching=caches_prefixes(scenario),
            mamba_cache_mode=state_cache_mode(scenario),
            mamba_block_size=block_size_of(scenario, RECURRENT),
            num_gpu_blocks=1 + scenario.kv_tokens // scenario.block_size * len(scenario.windows),
        ),
        scheduler_config=changed(
            base.scheduler_config,
            scheduler_cls=scheduler_class,
            async_scheduling=scenario.steps_in_flight > scenario.stages,
            policy="priority" if scenario.priorities else "fcfs",
            enable_chunked_prefill=True,
            max_num_seqs=scenario.max_running,
            max_num_batched_tokens=scenario.step_tokens,
            max_num_scheduled_tokens=scenario.step_tokens,
            long_prefill_token_threshold=scenario.chunk_tokens,
            # Without it, prompts are admitted that will not fit, and are preempted half done.
            scheduler_reserve_full_isl=scenario.seed % 2 == 0,
        ),
    )
    config.__class__ = Config
    if scenario.drafts:
        config.speculative_config = SpeculativeConfig(
            method="ngram", num_speculative_tokens=scenario.drafts
        )
    return config


def recurrent_group(name, scenario):
    size = block_size_of(scenario, RECURRENT)
    spec = kv.MambaSpec(
        block_size=size, shapes=((2 * scenario.block_size,),), dtypes=(torch.float32,)
    )
    if hasattr(kv, "KVCacheGroupSpec"):  # vLLM 0.34
        spec = dataclasses.replace(spec, mamba_cache_mode=state_cache_mode(scenario))
        return kv.KVCacheGroupSpec([name], spec)
    layer = MambaManager.layer_config(spec, enable_prefix_caching=caches_prefixes(scenario))
    return kv.KVCacheGroup.from_layers({name: layer})


def kv_group(name, scenario, window):
    if window == RECURRENT:
        return recurrent_group(name, scenario)
    block_size = scenario.block_size
    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv, "KVCacheGroupSpec"):  # vLLM 0.34
        if window:
            return kv.KVCacheGroupSpec([name], kv.SlidingWindowSpec(**shape, sliding_window=window))
        return kv.KVCacheGroupSpec([name], kv.FullAttentionSpec(**shape))
    spec = kv.AttentionSpec(**shape)
    if window:
        layer = SlidingWindowManager.layer_config(spec, sliding_window=window)
    else:
        layer = FullAttentionManager.layer_config(spec)
    return kv.KVCacheGroup.from_layers({name: layer})


class Core(core.EngineCore):
    def _initialize_kv_caches(self, config):
        groups = [
            kv_group(f"layer{index}", self.model_executor.scenario, window)
            for index, window in enumerate(self.model_executor.scenario.windows)
        ]
        return kv.KVCacheConfig(config.cache_config.num_gpu_blocks, [], groups)


class VllmEngine:
    """`scheduler_class` None is vLLM's own. `inline` says that the model runs in the engine.

    With `audits`, the cache hit that each preempted request would resume on is checked at once.
    """

    def __init__(self, scenario, scheduler_class=AtomScheduler, inline=False, audits=False):
        self.executor = FakeExecutor(scenario)
        config = make_config(scenario, scheduler_class, inline)
        # Both are meant for one engine that owns its process.
        with mock.patch.multiple(core, freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT):
            self.core = Core(config, lambda config: self.executor, False)
        self.scheduler = self.core.scheduler
        self.requests = []
        self.clock = itertools.count()
        self.audits = audits

    def add(self, job, **options):
        stops = [] if job.stop_token is None else [job.stop_token]
        request = Request(
            request_id=job.id,
            prompt_token_ids=list(job.prompt),
            sampling_params=SamplingParams(max_tokens=job.max_tokens, stop_token_ids=stops),
            pooling_params=None,
            arrival_time=next(self.clock),
            priority=job.priority,
            block_hasher=self.core.request_block_hasher,
            **options,
        )
        self.requests.append(request)
        self.core.add_request(request)

    def abort(self, job):
        self.core.abort_requests([job.id])

    def id_is_free(self, job_id):
        return True

    def reset_cache(self):
        self.core.reset_prefix_cache(reset_running_requests=True)

    def step(self):
        by_client, executed = self.core.step_fn()
        self.core.post_step(executed)
        if self.audits and self.executor.steps:
            for request_id in (
                self.executor.steps[-1].preempted_req_ids & self.scheduler.requests.keys()
            ):
                self.audit_cache_hit(self.scheduler.requests[request_id])
        return [
            Output(out.request_id, out.new_token_ids, out.finished, out.error and out.error.message)
            for outputs in (by_client or {}).values()
            for out in outputs.outputs
        ]

    def audit_cache_hit(self, request):
        """Bad blocks are mostly recycled before anyone hits them, so tokens would rarely tell."""
        blocks, length, *_ = self.scheduler.kv_cache_manager.get_computed_blocks(request)
        if not length:
            return
        size, windows = self.executor.scenario.block_size, self.executor.scenario.windows
        model = FakeModel(windows)
        model.forward(in_order(length, windows), 0, request.all_token_ids[:length])
        for group, (window, cached), (_, right) in zip(
            blocks.blocks, self.executor.model.groups, model.groups, strict=True
        ):
            if window == RECURRENT:
                if cached.get(group[-1].block_id) != right[0]:
                    raise Violation(f"{request.request_id} would hit unwritten KV: its state")
                continue
            for position in range(length):
                block = group[position // size]
                slot = block.block_id * size + position % size
                if not block.is_null and cached.get(slot) != right[position]:
                    raise Violation(f"{request.request_id} would hit unwritten KV at {position}")

    def busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def leaks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        held = {
            "KV blocks": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),
            "requests": len(self.scheduler.requests),
            "worker rows": len(self.executor.rows),
        }
        if ledger := getattr(self.scheduler, "ledger", None):
            held["ledger entries"] = ledger.open_requests + ledger.steps_in_flight
        return [f"{count} {name}" for name, count in held.items() if count]

    def counts(self):
        ledger = getattr(self.scheduler, "ledger", None)
        return {
            "steps": sum(bool(step.num_scheduled_tokens) for step in self.executor.steps),
            "preemptions": sum(request.num_preemptions for request in self.requests),
            **(dataclasses.asdict(ledger.counters) if ledger else {}),
        }


def start(scenario, stock=False):
    scheduler_class = None if stock else AtomScheduler
    return VllmEngine(scenario, scheduler_class, inline=scenario.seed % 4 == 0, audits=True)
