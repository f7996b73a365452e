"""Tokenized examples, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

# `source` and `file` are indices. Rows and lines count from 1, and a file without lines has line 0.
ORIGIN = np.dtype([("source", "i8"), ("file", "i8"), ("row", "i8"), ("line", "i8"), ("has_replies", "i8")])


@dataclass(frozen=True)
class Origins:
    """Where each example comes from, and whether it has replies or is scored as a whole text."""

    table: np.ndarray  # of ORIGIN
    sources: Sequence[str]
    files: Sequence[str]


@dataclass(frozen=True)
class Examples:
    """Example i is `tokens[offsets[i]:offsets[i + 1]]`. The arrays may be memory-mapped.

    `loss_mask` marks the tokens that are scored. Nothing predicts an example's first token, so it is
    never marked, and every example has at least one marked token.
    """

    tokens: np.ndarray  # int32
    loss_mask: np.ndarray  # bool, one per token
    offsets: np.ndarray  # int64, one more than there are examples
    origins: Origins | None = None  # kept for evaluation examples

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Examples":
        """Examples in which every token after the first is scored."""
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        tokens = np.array([token for row in rows for token in row], dtype=np.int32)
        loss_mask = np.ones(len(tokens), dtype=bool)
        loss_mask[offsets[:-1]] = False
        return cls(tokens, loss_mask, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return self.tokens[span], self.loss_mask[span]

    def first(self, count: int | None) -> "Examples":
        offsets = self.offsets[: (count or len(self)) + 1]
        origins = self.origins and replace(self.origins, table=self.origins.table[: len(offsets) - 1])
        return Examples(self.tokens[: offsets[-1]], self.loss_mask[: offsets[-1]], offsets, origins)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)
