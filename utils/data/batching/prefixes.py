"""What examples share from their start. Sorted by their tokens, each shares most with the one before it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.data.examples import Examples

# On a GPU, sharing costs a gather of the keys and values wherever our attention kernel cannot serve.
_LEAST_SAVING = {"cpu": 0, "cuda": 1 / 16}


@dataclass(frozen=True)
class Prefixes:
    chosen: np.ndarray  # the examples' numbers
    lengths: np.ndarray  # of what each feeds the model: the tokens before its last scored one
    shared: np.ndarray  # how many of those the example before it has too

    @classmethod
    def of(
        cls, examples: Examples, chosen: Sequence[int] | np.ndarray, share: bool, whole: bool = False
    ) -> "Prefixes":
        """Without `share`, the examples keep their order, and count as having nothing in common.

        With `whole`, every token is fed, for a model to which those after the last label matter.
        """
        inputs = [
            tokens if whole else tokens[: len(mask) - 1 - mask[::-1].argmax()]
            for tokens, mask in map(examples.__getitem__, chosen)
        ]
        order = sorted(range(len(inputs)), key=lambda i: inputs[i].tobytes()) if share else range(len(inputs))
        inputs, shared = [inputs[i] for i in order], np.zeros(len(inputs), dtype=np.int64)
        for index in range(1, len(inputs) * share):
            shared[index] = _common_length(inputs[index - 1], inputs[index])
        numbers = np.array([chosen[i] for i in order], dtype=np.int64)
        return cls(numbers, np.array([len(tokens) for tokens in inputs], dtype=np.int64), shared)

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def computed_tokens(self) -> int:
        """If all of these examples are in one micro-batch."""
        return int(self.lengths.sum() - self.shared.sum())

    @property
    def saving(self) -> float:
        return float(self.shared.sum() / max(1, self.lengths.sum()))

    def subset(self, indices: Sequence[int]) -> "Prefixes":
        kept = np.sort(np.asarray(indices, dtype=np.int64))
        shared = np.zeros_like(kept)
        if len(kept) > 1:  # two examples share as much as the least of the neighbours between them
            shared[1:] = np.minimum.reduceat(self.shared[: kept[-1] + 1], kept[:-1] + 1)
        return Prefixes(self.chosen[kept], self.lengths[kept], shared)

    def unshared(self) -> "Prefixes":
        return Prefixes(self.chosen, self.lengths, np.zeros_like(self.shared))


def step_prefixes(
    examples: Examples, chosen: Sequence[int] | np.ndarray, may_share: bool, device: str, whole: bool = False
) -> Prefixes:
    step = Prefixes.of(examples, chosen, may_share, whole)
    return step if step.saving >= _LEAST_SAVING[device] else step.unshared()


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length
