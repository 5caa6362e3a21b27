"""One of our models under a recorded graph, and the comparison of its replays with eager steps."""

from dataclasses import replace

import torch

from atom_plugin.contract import Limits
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source, load_model
from tests.gpu.graphs.hosts import BLOCK, batch_of
from tests.gpu.graphs.memory import GraphError
from tests.gpu.graphs.placement import CARD
from tests.gpu.graphs.recorder import Graph

CONTEXT = 256  # long enough for decoding to split the keys
LIMITS = Limits(tokens=32, sequences=5, context=CONTEXT)
_WIDTH = CONTEXT // BLOCK
_INDICES = "query_start", "seq_lens", "positions", "block_table", "slots"
_BLOCKS = 1 + LIMITS.sequences * _WIDTH
# An eager step has no padding, so it may get other kernels, which round otherwise. As a share of
# the logits' spread, by root mean square. A frozen length or a wrong key costs several times this.
_TOLERANCE = 0.03


class CapturedDecoder:
    """Its cache starts full of random keys, which stand for every sequence's history."""

    def __init__(self, model, folder, backend, host, drafts=0):
        size, mesh, fp8_cache = model.graph_size, model.mesh, model.fp8_cache
        torch.manual_seed(0)
        source = Source.at(str(folder), read_fields(str(folder)))
        self._model = load_model(source, torch.bfloat16, backend, LIMITS, mesh, fp8_cache)
        self._host, self._size, self._memory = host(_WIDTH, 1 + drafts), size, []
        self._plan = next(iter(self._model.state.values())).kernel.new_plan(LIMITS)
        self._model.bind(lambda _name, state: (self._new_cache(state.spec), self._plan))
        self._vocabulary = source.fields["vocab_size"]
        self._token_ids = torch.zeros(size * (1 + drafts), dtype=torch.int64, device=CARD)
        self._logits = torch.zeros(len(self._token_ids), self._vocabulary, device=CARD)
        self._host.start(self._update)
        self._update(self._host.dummy(size))
        self._step()  # SGLang does not plan again between this warm-up and the capture.
        self.graph = self._capture()

    def check(self):
        """A full batch and a padded one, with lengths at the ends of blocks and of the context."""
        self._prefill()
        self._check_replay([CONTEXT, 17, 1, 48][: self._size])
        self._check_replay([2, 130, 33][: self._size - 1])
        self._check_nothing_is_frozen([150, 7, 70][: self._size - 1])

    def _prefill(self):
        """An eager step that is larger than the graph's, as comes between any two replays."""
        self._update(batch_of([9, 40], [9, 1], _random_table(2)))
        self._forward(torch.randint(self._vocabulary, (10,), device=CARD))

    def _check_replay(self, lengths):
        batch, before = self._decodes(lengths), [each.clone() for each in self._memory]
        rows = len(batch.slots)
        token_ids = self._token_ids[:rows].random_(self._vocabulary)
        self._update(self._host.padded(batch, self._size))
        self.graph.replay()
        found, written = self._logits[:rows], self._rewind(before)
        self._update(batch)
        wanted = self._model.logits(self._forward(token_ids))
        if written != self._rewind(before):
            raise GraphError(f"the replay wrote to other blocks at {lengths}")
        error = float((found - wanted).square().mean(1).sqrt().max() / wanted.std())
        if not error <= _TOLERANCE:
            raise GraphError(f"the replay's logits are off by {error:.3g} at {lengths}")

    def _check_nothing_is_frozen(self, lengths):
        self._update(self._host.padded(self._decodes(lengths), self._size))
        self.graph.require_same_launches(self._capture())

    def _decodes(self, lengths):
        """Each sequence's token and its drafts, on a new block table."""
        new = self._host.tokens
        lengths = [max(length, new) for length in lengths]
        return batch_of(lengths, [new] * len(lengths), _random_table(len(lengths)))

    def _update(self, batch):
        on_card = {name: getattr(batch, name).to(CARD) for name in _INDICES}
        on_host = {"query_start_cpu": batch.query_start, "seq_lens_cpu": batch.seq_lens}
        self._plan.update(replace(batch, **on_card, **on_host))

    def _forward(self, token_ids):
        return self._model.forward(token_ids, [len(token_ids)] * self._model.build.mesh.replicas)

    def _step(self):
        self._model.logits(self._forward(self._token_ids), self._logits)

    def _capture(self):
        graph = Graph()
        with graph.capture():
            self._step()
        return graph

    def _new_cache(self, spec):
        def allocate(*shape):
            keys = torch.randn(shape, device=CARD)
            keys = keys.to(torch.float8_e4m3fn if spec.fp8 else spec.dtype).view(spec.cache_dtype)
            if spec.fp8:
                keys[keys == 0x80] = 0  # which is NaN in gfx942's FP8
            self._memory.append(keys)
            return keys

        return self._host.cache(allocate, spec, _BLOCKS)

    def _rewind(self, before):
        """Puts each cache back, and says which of its blocks had been written."""
        written = []
        for now, then in zip(self._memory, before, strict=True):
            written.append((now != then).flatten(1).any(1).nonzero().flatten().tolist())
            now.copy_(then)
        return written


def _random_table(sequences):
    blocks = 1 + torch.randperm(_BLOCKS - 1, dtype=torch.int32)
    return blocks.view(-1, _WIDTH)[:sequences]
