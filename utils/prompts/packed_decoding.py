"""Greedy decoding on a packed row: shared prefixes are computed once, and a finished answer costs nothing.

Each prompt is followed in the row by empty places for its answer, so the row's tree never changes.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from utils.data.batching.micro_batches import plan_micro_batches
from utils.data.batching.packing import collate, to_device
from utils.data.batching.prefixes import Prefixes
from utils.data.examples import Examples
from utils.errors import UserError
from utils.machine.memory_plan import Path
from utils.model.attention.layout import KvCache
from utils.model.comparison import choose_path
from utils.model.objective import Objective, find_decoder

_CACHE_BYTES = 2**30
_MOST_GROWTH = 4  # beyond it, a pass costs as much for each answer
_FED_AT_ONCE = 2048


class PackedDecoder:
    def __init__(self, objective: Objective, prompts: list[list[int]], most_tokens: Sequence[int]) -> None:
        """`most_tokens` is the limit of each prompt's answer."""
        self._objective, self._device = objective, objective.model.device
        self._prompts = Examples.from_lists(prompts)
        self._with_places = Examples.from_lists(
            [prompt + [0] * most for prompt, most in zip(prompts, most_tokens, strict=True)]
        )

    def serves(self) -> bool:
        """By the start-up comparison of training. If not, the model is left on its own forward pass."""
        objective, examples = self._objective, self._with_places
        with suppress(UserError):  # a model that cannot be trained may still be asked
            choose_path(objective, lambda b: objective(b.to(self._device)), examples, examples.lengths.max())
        # A limit of length would change the keys of tokens that are already in the cache.
        if objective.path.shares_prefixes and objective.path.chunked and not objective.length_limits:
            return True
        objective.take(Path())
        return False

    def batches(self, least_tokens: int) -> list[Prefixes]:
        """Each has room for that many tokens beside the longest prompt, or more if their cache is small."""
        first = np.zeros(1, dtype=np.int64)
        self._feed(first, first, trial := KvCache(first, self._device))
        tokens = min(max(_CACHE_BYTES // trial.nbytes, least_tokens), _MOST_GROWTH * least_tokens)
        prompts = Prefixes.of(self._prompts, range(len(self._prompts)), share=True, whole=True)
        fed = replace(prompts, lengths=self._with_places.lengths[prompts.chosen] - 1)
        return plan_micro_batches(fed, 1, tokens + int(prompts.lengths.max()), packed=True)[0]

    @torch.no_grad()
    def _feed(self, ids: np.ndarray, rows: np.ndarray, cache: KvCache) -> Tensor:
        """The last hidden states of these rows, whose keys and values the cache gains."""
        positions, packing = cache.row.positions, cache.start_pass(rows)
        packing.fused_blocks = self._objective.path.fused_blocks
        input_ids, position_ids = (
            to_device(torch.from_numpy(array[rows])[None], self._device) for array in (ids, positions)
        )
        decoder = find_decoder(self._objective.model)
        with self._objective.autocast(self._device):
            outputs = decoder(
                input_ids=input_ids, position_ids=position_ids, packing=packing, use_cache=False
            )
        return outputs[0][0]

    @torch.no_grad()
    def decode(self, group: Prefixes, stops: Collection[int]) -> list[list[int]]:
        """The new tokens of each of the group's prompts, up to and including a stop token."""
        batch, head = collate(self._with_places, group, True), self._objective.model.get_output_embeddings()
        ids, cache = batch.input_ids[0].numpy(), KvCache(batch.positions, self._device)
        paths, starts = [path for path, _ in batch.examples], self._prompts.lengths[group.chosen]
        rows = np.unique(np.concatenate([path[:start] for path, start in zip(paths, starts, strict=True)]))
        answers: list[list[int]] = [[] for _ in paths]
        newest = {number: path[starts[number] - 1] for number, path in enumerate(paths)}  # of open answers
        while newest:
            parts = np.split(rows, range(_FED_AT_ONCE, len(rows), _FED_AT_ONCE))
            hidden = torch.cat([self._feed(ids, part, cache) for part in parts])
            with self._objective.autocast(self._device):
                tokens = head(hidden[np.searchsorted(rows, list(newest.values()))]).argmax(-1).tolist()
            for number, token in zip(list(newest), tokens, strict=True):
                at = starts[number] + len(answers[number])
                answers[number].append(token)
                if token in stops or at == len(paths[number]):
                    del newest[number]
                else:
                    newest[number] = paths[number][at]
                    ids[newest[number]] = token
            rows = np.array(list(newest.values()))
        return answers
