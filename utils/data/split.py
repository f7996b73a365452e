"""Which rows of a source are used, and for what."""

from collections.abc import Sequence

import numpy as np


def cut(rows: int, shares: Sequence[float], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """DeepSpeed-Chat's first share of the rows, in its order, and the rest.

    Its steps 2 and 3 take the other shares, so this must not differ from it by a single row.
    """
    order = np.random.RandomState(seed).permutation(rows)
    first = max(0, rows - sum(round(share / sum(shares) * rows) for share in shares[1:]))
    return order[:first], order[first:]
