"""Our Triton attention, and the tables that tell it which tiles of a packed row see each other.

A key is in sight of one unbroken range of queries. That describes packed examples, shared prefixes and a
choice of queries alike, so no key is copied and no tile ends where an example does.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from utils.data.batching.packing import to_device
from utils.model.attention.layout import AttentionOptions, Packing

TILE, STEP = 64, 32  # the rows that a program owns, and those that it reads at a time
_MOST_SPARE_TILES = 64
_LEAST_PART = 256  # queries
_ALIGNMENT = 4


@dataclass(frozen=True)
class Tables:
    """Their places in `values` depend only on the two counts, so that a CUDA graph can be given others."""

    values: Tensor
    queries: int
    keys: int

    @property
    def query_tiles(self) -> int:
        return -(-self.queries // TILE)

    @property
    def key_tiles(self) -> int:
        return -(-self.keys // TILE)

    @property
    def spare_tiles(self) -> int:
        """A tile of keys with many queries is split. Each further part sums its gradient in one of these."""
        return min(_MOST_SPARE_TILES, self.key_tiles)

    @property
    def sizes(self) -> list[int]:
        """Of the tables in turn. The last is seldom that long."""
        keys, spare = self.key_tiles, self.spare_tiles
        most_runs = self.query_tiles * keys * TILE // (2 * STEP)
        sizes = [keys * TILE, keys * TILE, 3 * (keys + spare), 2 * spare, self.query_tiles + 1, 2 * most_runs]
        return [size + -size % _ALIGNMENT for size in sizes]

    @cached_property
    def parts(self) -> list[Tensor]:
        """Each key's first query, and the end of its queries; then what the next two functions give."""
        return list(self.values.tensor_split(np.cumsum(self.sizes[:-1]).tolist()))


def _key_work(starts: np.ndarray, ends: np.ndarray, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """A key tile and a range of queries for each tile of the gradient, own and spare.

    Then for each spare tile its key tile and, if it is the first of that one's, how many those are.
    """
    count, spans = len(starts), ends - starts
    size = max(_LEAST_PART, -(-int(spans.sum()) // (spare * STEP)) * STEP)
    further = np.maximum(spans - 1, 0) // size
    owners = np.repeat(np.arange(count), further)
    numbers = np.arange(len(owners)) - (further.cumsum() - further)[owners]
    tiles = np.concatenate([np.arange(count), owners])
    firsts = np.concatenate([starts, starts[owners] + (numbers + 1) * size])
    work = np.stack([tiles, firsts, np.minimum(firsts + size, ends[tiles])], axis=1)
    return work, np.stack([owners, further[owners] * (numbers == 0)], axis=1)


def _key_runs(starts: np.ndarray, ends: np.ndarray, query_tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each query tile's runs begin, and the start and end of each run of keys that it may see."""
    first_queries = np.arange(query_tiles)[:, None] * TILE
    is_seen = (starts < first_queries + TILE) & (first_queries < ends)
    tiles, edges = np.nonzero(np.diff(is_seen, prepend=False, append=False))
    return np.searchsorted(tiles, np.arange(query_tiles + 1)), edges * STEP


def make_tables(packing: Packing) -> Tables:
    queries, keys = packing.queries, len(packing.positions)
    layout = Tables(torch.empty(0), len(queries), keys)
    starts = np.searchsorted(queries, np.arange(layout.key_tiles * TILE))
    ends = np.concatenate([np.searchsorted(queries, packing.subtree_ends), starts[keys:]])
    *tables, runs = (
        starts,
        ends,
        *_key_work(starts[::TILE], ends.reshape(-1, TILE).max(1), layout.spare_tiles),
        *_key_runs(starts[::STEP], ends.reshape(-1, STEP).max(1), layout.query_tiles),
    )
    filled = [np.pad(t.ravel(), (0, size - t.size)) for t, size in zip(tables, layout.sizes, strict=False)]
    values = torch.from_numpy(np.concatenate([*filled, runs], dtype=np.int32))
    return Tables(to_device(values, packing.device), len(queries), keys)


def block_sparse(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """For 16 bits, without a window or dropout."""
    from utils.model.kernels.attention import Attention

    if Tables not in packing.cache:
        packing.cache[Tables] = make_tables(packing)
    return Attention.apply(query, key, value, packing.cache[Tables], options.scale, TILE, STEP)
