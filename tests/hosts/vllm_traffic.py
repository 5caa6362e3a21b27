"""Steps vLLM's real engine and our runner by hand, with and without steady decode, in a fork."""

import hashlib
from types import SimpleNamespace

import numpy as np
from vllm import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from tests.hosts.start_vllm import resolve

FLAGS = "--max-model-len 128 --block-size 16 --num-gpu-blocks-override 24 --max-num-seqs 8"
FLAGS += " --max-num-batched-tokens 32"


class Engine:
    def __init__(self, model):
        self.core = EngineCore(resolve(model, FLAGS), UniProcExecutor, False)
        self.runner = runner = self.core.model_executor.driver_worker.worker.model_runner
        sample_tokens, sample = runner.sample_tokens, runner.sampler._kernel.sample

        def sample_and_note(logits, *args):
            self.logits = logits
            return sample(logits, *args)

        def sample_tokens_and_note(grammar):
            self.logits = None
            output = sample_tokens(grammar)
            self.note(output)
            return output

        runner.sample_tokens, runner.sampler._kernel.sample = (
            sample_tokens_and_note,
            sample_and_note,
        )

    def note(self, output):
        steady = self.logits is None
        logits = self.runner._run._step.logits if steady else self.logits
        digests = [hashlib.sha256(row.numpy()).hexdigest() for row in logits]
        self.steps.append(
            SimpleNamespace(
                logits=dict(zip(output.req_ids, digests, strict=True)),
                tokens=dict(zip(output.req_ids, map(list, output.sampled_token_ids), strict=True)),
                records={name: self.record_of(name) for name in output.req_ids},
                steady=steady,
            )
        )

    def record_of(self, name):
        states = self.runner.req_states
        index = states.req_id_to_index[name]
        return (
            states.all_token_ids[index, : states.total_len[index]].tolist(),
            int(states.total_len[index]),
            int(states.last_sampled_tokens[index]),
            int(states.num_computed_tokens[index]),
            int(states.num_computed_prefill_tokens[index]),
        )

    def add(self, name, prompt, bad_word=None, **sampling):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 40, **sampling})
        params._bad_words_token_ids = bad_word and [bad_word]
        hasher = self.core.request_block_hasher
        self.requests.append(Request(name, list(prompt), params, None, block_hasher=hasher))
        self.core.add_request(self.requests[-1])

    def play(self, events, steady):
        """`events` gives, by the engine's turn, a request to add or the name of one to abort."""
        self.runner._can_be_steady = steady and type(self.runner)._can_be_steady.func(self.runner)
        self.steps, self.requests, errors, turn = [], [], {}, 0
        np.random.seed(0)  # from which vLLM seeds a request that has no seed
        assert self.core.reset_prefix_cache()
        while turn <= max(events) or self.core.scheduler.has_requests() or self.core.batch_queue:
            if isinstance(event := events.get(turn), str):
                self.core.abort_requests([event])
            elif event:
                self.add(**event)
            for outputs in (self.core.step_fn()[0] or {}).values():
                errors |= {
                    out.request_id: out.error.message for out in outputs.outputs if out.error
                }
            turn += 1
        return self.steps, errors, sum(request.num_preemptions for request in self.requests)


def play_both_ways(model, scripts):
    engine = Engine(model)
    return {
        name: [engine.play(events, steady) for steady in (True, False)]
        for name, events in scripts.items()
    }
