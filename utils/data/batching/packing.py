"""Cut a step's examples into micro-batches: shared evenly among the ranks, within a token budget."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from utils.data.examples import Examples

# A pack is filled up to a multiple of this, so that kernels and the allocator meet few shapes.
PACK_MULTIPLE = {"cpu": 16, "cuda": 128}


@dataclass(frozen=True)
class MicroBatch:
    """One packed row, or right-padded rows of one example each."""

    input_ids: Tensor  # [rows, length]
    position_ids: Tensor  # [rows, length]
    label_positions: Tensor  # flat indices of the positions that predict a label
    labels: Tensor  # the label of each of those
    cu_seqlens: Tensor  # int32: where each example of a packed row starts, and the last one ends
    lengths: tuple[int, ...]  # the same on the host, where reading them costs no synchronization

    def to(self, device: torch.device) -> "MicroBatch":
        if device.type == "cpu":
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{k: v.pin_memory().to(device, non_blocking=True) for k, v in tensors.items()})  # type: ignore[arg-type]


def _balance(lengths: np.ndarray, chosen: Sequence[int], parts: int) -> list[list[int]]:
    """Longest first, each into the part that has the fewest tokens so far."""
    groups: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for example in sorted(chosen, key=lambda example: -lengths[example]):
        load, part = loads[0]
        groups[part].append(example)
        heapq.heapreplace(loads, (load + int(lengths[example]), part))
    return groups


def _packed_groups(lengths: np.ndarray, chosen: Sequence[int], budget: int, most: int) -> list[list[int]]:
    parts = max(math.ceil(np.minimum(lengths[chosen], budget).sum() / budget), math.ceil(len(chosen) / most))
    while True:
        groups = _balance(lengths, chosen, parts)
        if all(
            len(group) == 1 or (lengths[group].sum() <= budget and len(group) <= most) for group in groups
        ):
            return [group for group in groups if group]
        parts += max(1, parts // 32)


def _padded_groups(lengths: np.ndarray, chosen: Sequence[int], budget: int, most: int) -> list[list[int]]:
    groups: list[list[int]] = []
    width = padding = 0
    for example in sorted(chosen, key=lambda example: -lengths[example]):
        padding += width - lengths[example]
        # Past a sixteenth of the budget, padding costs more than another micro-batch does.
        if not groups or len(groups[-1]) >= min(most, budget // width) or padding > budget // 16:
            groups.append([])
            width, padding = lengths[example], 0
        groups[-1].append(example)
    return groups


def plan_micro_batches(
    lengths: np.ndarray, chosen: Sequence[int], ranks: int, budget: int, packed: bool, most: int | None = None
) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as lists of at most `most` examples.

    An example longer than the budget goes alone. ZeRO needs the same count on every rank, so some lists
    may be empty.
    """
    cut = _packed_groups if packed else _padded_groups
    shares = [
        cut(lengths, share, budget, most or len(share)) if share else []
        for share in _balance(lengths, chosen, ranks)
    ]
    count = max(map(len, shares))
    return [share + [[] for _ in range(count - len(share))] for share in shares]


def collate(examples: Examples, chosen: Sequence[int], packed: bool, device: str = "cpu") -> MicroBatch:
    """Filling is token 0, never scored. In a packed row it is an example of its own, at position 0."""
    lengths = examples.lengths[list(chosen)]
    if packed:
        total = int(lengths.sum())
        starts = np.cumsum(lengths) - lengths
        shape = (1, max(1, math.ceil(total / PACK_MULTIPLE[device])) * PACK_MULTIPLE[device])
        spans = [*lengths.tolist(), shape[1] - total] if shape[1] > total else lengths.tolist()
    else:
        shape = (max(1, len(chosen)), int(lengths.max(initial=2)))
        starts = np.arange(len(chosen)) * shape[1]
        spans = [shape[1]] * shape[0]
    ids, positions = np.zeros((2, math.prod(shape)), dtype=np.int64)
    is_label = np.zeros(len(ids), dtype=bool)
    for example, start, length in zip(chosen, starts, lengths, strict=True):
        span = slice(start, start + length)
        ids[span], is_label[span] = examples[example]
        positions[span] = np.arange(length)
    labelled = np.flatnonzero(is_label)
    return MicroBatch(
        input_ids=torch.from_numpy(ids).view(shape),
        position_ids=torch.from_numpy(positions).view(shape),
        label_positions=torch.from_numpy(labelled - 1),
        labels=torch.from_numpy(ids[labelled]),
        cu_seqlens=torch.from_numpy(np.cumsum([0, *spans], dtype=np.int32)),
        lengths=tuple(spans),
    )


def count_labels(examples: Examples, chosen: Sequence[int]) -> int:
    return sum(int(np.count_nonzero(examples[example][1])) for example in chosen)
