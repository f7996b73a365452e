"""Which examples make each optimizer step. Only the seed, the data and the step size decide it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: int  # from 1
    examples: np.ndarray


def count_steps(examples: int, examples_per_step: int, epochs: float, max_steps: int | None) -> int:
    # Rounded first, or 0.1 x 30 would come to four steps.
    return max_steps or max(1, math.ceil(round(epochs * math.ceil(examples / examples_per_step), 9)))


def training_steps(examples: int, examples_per_step: int, steps: int, seed: int) -> Iterator[Step]:
    """Every epoch has its own order and ends with its own partial step."""

    def endless() -> Iterator[Step]:
        numbers = count(1)
        for epoch in count(1):
            order = np.random.default_rng([seed, epoch]).permutation(examples)
            for start in range(0, examples, examples_per_step):
                yield Step(next(numbers), epoch, order[start : start + examples_per_step])

    return islice(endless(), steps)


def split_by_length(chosen: np.ndarray, lengths: np.ndarray, limits: Sequence[int]) -> list[np.ndarray]:
    """The chosen examples, in groups that exceed the same of the ascending `limits`."""
    exceeded = np.searchsorted(limits, lengths[chosen])
    return [chosen[exceeded == count] for count in np.unique(exceeded)]
