"""Which rows of a source are used, and for what."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.data.sources.resolve import Source

HELD_OUT_ONE_IN = 20
MOST_HELD_OUT = 500


@dataclass(frozen=True)
class Selection:
    """Row numbers, counting through the source's train files and then its evaluation files."""

    train: np.ndarray
    eval: np.ndarray
    eval_origin: str
    is_held_out: bool  # chosen here, and not given by the user or by DeepSpeed-Chat's rule


def cut(rows: int, shares: Sequence[float], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """DeepSpeed-Chat's first share of the rows, in its order, and the rest.

    Its steps 2 and 3 take the other shares, so this must not differ from it by a single row.
    """
    order = np.random.RandomState(seed).permutation(rows)
    first = max(0, rows - sum(round(share / sum(shares) * rows) for share in shares[1:]))
    return order[:first], order[first:]


def select_rows(source: Source, train_rows: int, eval_rows: int, seed: int, needs_eval: bool) -> Selection:
    def our_share(rows: np.ndarray) -> np.ndarray:
        return rows[cut(len(rows), source.shares or (1,), seed)[0]]

    train, held = np.arange(train_rows), np.arange(train_rows, train_rows + eval_rows)
    origin = f"its {source.eval_split} split" if source.train else "--eval_data_path"
    cut_in_two = bool(source.named and not source.named.eval_split and source.train)
    if cut_in_two:
        train, held = cut(train_rows, (9, 1), seed)
        origin = "a tenth of its train split"
    train, held = our_share(train), our_share(held)
    is_held_out = False
    if source.train and not needs_eval:
        held, origin = held[:0], "--eval_data_path replaces its own"
    elif not source.eval and not cut_in_two:
        count = min(len(train) // HELD_OUT_ONE_IN, MOST_HELD_OUT)
        train, held, is_held_out = train[count:], train[:count], True
        origin = f"held out with --seed {seed}" if count else "too few rows to hold any out"
    # Evaluation rows stay shuffled, so that --max_eval_examples takes a fair sample.
    return Selection(train if source.shares else np.sort(train), held, origin, is_held_out)
