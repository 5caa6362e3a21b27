"""Drives a target and its speculator with no host, as the shells do."""

import numpy as np
import torch

from atom_plugin.contract import Batch, KVCache, Limits, Mesh, RecurrentCache, TensorParallelGroup
from atom_plugin.hosts.speculation import with_config
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source, load_model
from atom_plugin.speculation.config import Speculation
from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Step
from atom_plugin.speculation.loading import draft_source, load_speculator, target_part
from atom_plugin.speculation.verification import tokens_kept

BLOCK, CONTEXT, ROWS, MOST_DRAFTS = 16, 160, 3, 4


class Engine:
    def __init__(self, target, backend, method, draft="", dtype=torch.float32, **options):
        fields, ranks = read_fields(str(target)), options.pop("ranks", TensorParallelGroup())
        limits = Limits(options.pop("tokens", 256), ROWS, CONTEXT, MOST_DRAFTS)
        quantise = options.pop("quantise", None)
        asked = Speculation(method, 3, range(1, 4), str(draft), **options)
        asked = with_config(asked, str(target), fields, quantise)
        source, part = Source.at(str(target), fields), target_part(asked, fields)
        self.model = load_model(source, dtype, backend, limits, Mesh(ranks), part=part)
        self.speculator = load_speculator(asked, draft_source(asked, None), self.model)
        self.drafter, self._device = self.speculator.drafter, backend.device
        blocks = ROWS * CONTEXT // BLOCK
        self.table = 1 + torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
        self.table = self.table.view(ROWS, -1)
        self._plan = next(iter(self.model.state.values())).kernel.new_plan(limits)

        def unwritten(_name, state):
            shape = 1 + blocks, state.spec.kv_heads, BLOCK, state.spec.cached_dim
            memory = torch.full(shape, torch.nan, dtype=dtype, device=self._device)
            return KVCache.within(memory, state.spec), self._plan

        def unwritten_slots(_name, state):  # A row's first block names its slot.
            memory = torch.full((1 + blocks, state.spec.slot_size), torch.nan, device=self._device)
            return RecurrentCache(memory), self._plan

        self.model.bind(unwritten)
        self.model.bind_recurrent(unwritten_slots)
        self.drafter.bind(unwritten)
        self.tokens = []  # of each row, with the last sampled
        self.accepted = self.drafted = 0

    def prefill(self, prompts, chunk=CONTEXT):
        self.tokens = [list(prompt) for prompt in prompts]
        for row, prompt in enumerate(prompts):
            self.speculator.begin(row)
            for start in range(0, len(prompt), chunk):
                piece, ahead = prompt[start : start + chunk], prompt[start + chunk :]
                inputs, (logits,) = self._run([row], [start], [piece])
                following = ahead[0] if ahead else int(logits[-1].argmax())
                self._follow(inputs, [row], [len(piece) - 1], [following])
            self.tokens[row].append(following)

    def chains(self):
        rows = list(range(len(self.tokens)))
        self._show(rows, [0] * len(rows), [[]] * len(rows))
        lengths = self._tensor([len(tokens) for tokens in self.tokens])
        histories = [np.array(tokens, dtype=np.int32) for tokens in self.tokens]
        return Chains(self._tensor(rows), self._tensor(rows), lengths, CONTEXT, histories)

    def decode(self, drafts=None):
        """One verify step, of these drafts or the speculator's."""
        rows = list(range(len(self.tokens)))
        drafts = drafts or self.speculator.draft(self.chains(), np.full(len(rows), 3))
        chunks = [[tokens[-1], *own] for tokens, own in zip(self.tokens, drafts, strict=True)]
        inputs, logits = self._run(rows, [len(tokens) - 1 for tokens in self.tokens], chunks)
        last_kept, start = [], 0
        for row, (own, scores) in enumerate(zip(drafts, logits, strict=True)):
            sampled = scores.argmax(-1).tolist()
            padded = torch.tensor([[*own, NO_DRAFT]]), torch.tensor([[*sampled, 0]])
            kept = int(tokens_kept(*padded))
            self.tokens[row] += sampled[:kept]
            self.speculator.learn(row, sampled[:kept])
            self.accepted, self.drafted = self.accepted + kept - 1, self.drafted + len(own)
            last_kept.append(start + kept - 1)
            start += len(sampled)
        self._follow(inputs, rows, last_kept, [tokens[-1] for tokens in self.tokens])

    def _follow(self, inputs, rows, last_kept, following):
        self.drafter.follow(Step(inputs, *map(self._tensor, (rows, last_kept, following))))

    def _run(self, rows, starts, chunks):
        self._show(rows, starts, chunks)
        inputs = self._tensor([token for chunk in chunks for token in chunk])
        return inputs, self.model.logits(self.model.forward(inputs)).split(list(map(len, chunks)))

    def _show(self, rows, starts, chunks):
        sizes = torch.tensor(list(map(len, chunks)))
        ends, table = torch.tensor(starts) + sizes, self.table[rows]
        positions = torch.cat([torch.arange(*span) for span in zip(starts, ends, strict=True)])
        slots = (
            table[torch.repeat_interleave(sizes), positions // BLOCK] * BLOCK + positions % BLOCK
        )
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        indices = (each.to(self._device) for each in (offsets, ends, positions, table, slots))
        self._plan.update(Batch(*indices, int(sizes.max()), offsets, ends))

    def _tensor(self, values):
        return torch.tensor(values, device=self._device)
