"""Lays examples out as one micro-batch: packed in a row that holds each shared prefix once, or padded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from utils.data.batching.prefixes import Prefixes
from utils.data.examples import Examples

# A pack is filled up to a multiple of this, so that kernels and the allocator meet few shapes.
PACK_MULTIPLE = {"cpu": 16, "cuda": 128}


@dataclass(frozen=True)
class MicroBatch:
    """One packed row, or right-padded rows of one example each.

    In a packed row, a token follows the nearest one before it whose position is one less. So the positions
    alone say where examples begin and where they branch.
    """

    input_ids: Tensor  # [rows, length]
    position_ids: Tensor  # [rows, length]
    label_positions: Tensor  # flat indices of the tokens that predict a label; a branch predicts several
    labels: Tensor  # the label of each of those
    label_counts: Tensor  # of the first labels, which several examples share; the others count once
    # These stay on the host, where reading them costs no synchronization.
    positions: np.ndarray
    predictors: np.ndarray  # `label_positions`
    label_order: np.ndarray  # for each example's scored tokens in turn, their index in `labels`
    examples: list[tuple[np.ndarray, int]]  # the flat indices of each one's tokens, and its count of labels

    def to(self, device: torch.device) -> "MicroBatch":
        if device.type == "cpu":
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: to_device(value, device) for name, value in tensors.items()})  # type: ignore[arg-type]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _merge_labels(predictors: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs, most frequent first: where each first occurs, its count, and each pair's number."""
    _, first, inverse, counts = np.unique(predictors << 32 | labels, True, True, True)
    order = np.lexsort((first, -counts))
    return first[order], counts[order], np.argsort(order)[inverse]


def collate(examples: Examples, group: Prefixes, packed: bool, device: str = "cpu") -> MicroBatch:
    """Filling is token 0, never scored. In a packed row it makes examples of its own."""
    width, added = int(group.lengths.max(initial=2)), group.lengths - group.shared
    if packed:
        starts, multiple = np.cumsum(added) - added, PACK_MULTIPLE[device]
        shape = (1, max(1, math.ceil(added.sum() / multiple)) * multiple)
    else:
        starts, shape = np.arange(len(group)) * width, (max(1, len(group)), width)
    ids = np.zeros(math.prod(shape), dtype=np.int64)
    positions = (np.arange(len(ids)) - added.sum() * packed) % width
    path = np.zeros(width, dtype=np.int64)  # the index in `ids` of each of the example's tokens
    found: list[np.ndarray] = [np.zeros((2, 0), dtype=np.int64)]
    paths = []
    for example, start, shared, length in zip(group.chosen, starts, group.shared, group.lengths, strict=True):
        tokens, loss_mask = examples[example]
        own = path[shared:length] = np.arange(start, start + length - shared)
        ids[own], positions[own] = tokens[shared:length], np.arange(shared, length)
        scored = np.flatnonzero(loss_mask)
        found.append(np.stack([path[scored - 1], tokens[scored]]))
        paths.append((path[:length].copy(), len(scored)))
    predictors, labels = np.concatenate(found, axis=1)
    kept, counts, order = _merge_labels(predictors, labels)
    return MicroBatch(
        input_ids=torch.from_numpy(ids).view(shape),
        position_ids=torch.from_numpy(positions).view(shape),
        label_positions=torch.from_numpy(predictors[kept]),
        labels=torch.from_numpy(labels[kept]),
        label_counts=torch.from_numpy(counts[counts > 1].astype(np.float32)),
        positions=positions,
        predictors=predictors[kept],
        label_order=order,
        examples=paths,
    )


def count_labels(examples: Examples, chosen: Sequence[int]) -> int:
    return sum(int(np.count_nonzero(examples[example][1])) for example in chosen)
