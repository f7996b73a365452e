"""Which tokens of a packed row see which, in the forms that the kernels need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from utils.data.batching.packing import PACK_MULTIPLE, to_device
from utils.machine.memory_plan import GATHERED_KEYS


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of a key that has no value


@dataclass(frozen=True)
class Sequences:
    """Sequences end to end, for a variable-length kernel. Each one's queries are its last tokens."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_rows: Tensor | None  # where its keys lie in the row; None if they are the row itself

    @classmethod
    def of(cls, runs: list[tuple[int, np.ndarray]], device: torch.device, gathered: bool) -> "Sequences":
        """`runs` holds each sequence's count of queries, and the rows of its keys."""
        lengths = tuple(count for count, _ in runs), tuple(len(path) for _, path in runs)
        ends = torch.from_numpy(np.cumsum([[0, *row] for row in lengths], axis=1, dtype=np.int32))
        rows = torch.from_numpy(np.concatenate([path for _, path in runs])) if gathered else None
        starts = (to_device(row, device) for row in ends)
        return cls(*lengths, next(starts), next(starts), None if rows is None else to_device(rows, device))


class Packing:
    """A row as a forest, in which a token's parent is the nearest one before it whose position is one less.

    It reaches the attention function as a keyword of the model.
    """

    def __init__(
        self, positions: np.ndarray, device: torch.device, queries: np.ndarray | None = None
    ) -> None:
        self.positions, self.device = positions, device
        self.queries = np.arange(len(positions)) if queries is None else queries  # the rows that attend
        self.query_rows = None if queries is None else to_device(torch.from_numpy(queries), device)
        self.longest = int(positions.max()) + 1
        self.fused_blocks = False  # whether blocks may take our code in place of their own
        self.kernel: Any = None  # in place of a device's own, where only memory is measured
        self.kv_cache: KvCache | None = None  # in decoding, where these are a longer row's newest tokens
        self._scored: Packing | None = None
        self.windows_seen: list[int | None] = []  # one per call, for the start-up check
        self.cache: dict[Any, Any] = {}  # what a kernel or a block derives from it, for the next block

    def score_only(self, predictors: np.ndarray) -> None:
        """Nothing reads the last block's output but the loss."""
        needed = np.zeros(len(self.positions), dtype=bool)
        needed[predictors] = True
        # Filled up so that kernels meet few shapes, but not in the start-up check's short row, which would
        # then keep all its tokens.
        multiple, count = PACK_MULTIPLE[self.device.type] if len(needed) > 32 else 1, int(needed.sum())
        needed[np.flatnonzero(~needed)[: -count % multiple if count else multiple]] = True
        self._scored = Packing(self.positions, self.device, np.flatnonzero(needed))
        self._scored.windows_seen, self._scored.kernel = self.windows_seen, self.kernel

    @property
    def for_last_block(self) -> "Packing":
        return self._scored or self

    @cached_property
    def _branch_starts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.positions, prepend=-2) != 1)

    @cached_property
    def needs_gathering(self) -> bool:
        """Whether any sequence has fewer queries than keys."""
        return self.query_rows is not None or bool(self.positions[self._branch_starts].any())

    def _branches(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """The start and end of each unbroken run of tokens, and the rows from its root to its end."""
        path = np.zeros(0, dtype=np.int64)
        for start, end in pairwise([*self._branch_starts.tolist(), len(self.positions)]):
            path = np.concatenate([path[: self.positions[start]], np.arange(start, end)])
            yield start, end, path

    @cached_property
    def subtree_ends(self) -> np.ndarray:
        """Row j is in sight of rows j up to subtree_ends[j], and of no other."""
        ends = np.zeros(len(self.positions), dtype=np.int64)
        for _, end, path in self._branches():
            ends[path] = end
        return ends

    @cached_property
    def sequences(self) -> list[Sequences]:
        """In batches, so that only a bounded number of keys is gathered at once."""
        batches: list[list[tuple[int, np.ndarray]]] = [[]]
        keys = 0
        for start, end, path in self._branches():
            rows = self.queries[slice(*np.searchsorted(self.queries, [start, end]))]
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else ():
                seen = path[: self.positions[run[-1]] + 1]
                if self.needs_gathering and keys and keys + len(seen) > GATHERED_KEYS:
                    batches.append([])
                    keys = 0
                batches[-1].append((len(run), seen))
                keys += len(seen)
        return [Sequences.of(runs, self.device, self.needs_gathering) for runs in batches]


class KvCache:
    """Each attention's keys and values for a whole row, whose queries are the tokens now being fed."""

    def __init__(self, positions: np.ndarray, device: torch.device) -> None:
        self.row = Packing(positions, device)
        self._layers: list[Sequence[Tensor]] = []
        self._next_layer = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def start_pass(self, rows: np.ndarray) -> Packing:
        """Returns what the model is to be given with the tokens of these rows."""
        positions, device = self.row.positions, self.row.device
        self.row, self._next_layer = Packing(positions, device, rows), 0
        packing = Packing(positions[rows], device)
        packing.kv_cache = self
        return packing

    def update(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each attention calls this in turn."""
        assert self.row.query_rows is not None
        if self._next_layer == len(self._layers):
            # Heads first in memory, as attention wants them.
            shapes = ((new.shape[1], len(self.row.positions), new.shape[2]) for new in (key, value))
            self._layers.append([value.new_zeros(shape).transpose(0, 1) for shape in shapes])
        keys, values = self._layers[self._next_layer]
        keys[self.row.query_rows], values[self.row.query_rows] = key, value
        self._next_layer += 1
        return keys, values
