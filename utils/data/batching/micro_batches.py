"""Cuts a step into micro-batches: balanced among the ranks, and within a budget of computed tokens."""

import heapq
import math
from bisect import bisect_left
from itertools import pairwise

import numpy as np

from utils.data.batching.prefixes import Prefixes


def _balance(lengths: np.ndarray, parts: int) -> list[list[int]]:
    """Longest first, each into the part that has the fewest tokens so far."""
    groups: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for index in np.argsort(-lengths, kind="stable").tolist():
        load, part = loads[0]
        groups[part].append(index)
        heapq.heapreplace(loads, (load + int(lengths[index]), part))
    return groups


def _running_totals(step: Prefixes) -> np.ndarray:
    """Examples i to j, without j, compute totals[j] - totals[i] + shared[i] tokens together."""
    return np.concatenate([[0], np.cumsum(step.lengths - step.shared)])


def _neighbours_together(step: Prefixes, parts: int) -> list[list[int]]:
    """Runs of consecutive examples, of which the largest is as small as it can be."""
    totals = _running_totals(step)

    def cuts(limit: int) -> list[int]:
        found = [0]
        for _ in range(parts):
            start = found[-1]
            room = totals[start] + limit - (step.shared[start] if start < len(step) else 0)
            found.append(max(start, int(np.searchsorted(totals, room, side="right")) - 1))
        return found

    limit = bisect_left(range(step.computed_tokens + 1), True, key=lambda limit: cuts(limit)[-1] == len(step))
    return [list(range(start, end)) for start, end in pairwise(cuts(limit))]


def _divide_among_ranks(step: Prefixes, ranks: int) -> list[Prefixes]:
    if ranks == 1:
        return [step]
    ways = [_neighbours_together(step, ranks)] if step.shared.any() else []
    ways.append(_balance(step.lengths, ranks))  # the more even, where little is shared
    divisions = ([step.subset(part) for part in way] for way in ways)
    return min(divisions, key=lambda shares: max(share.computed_tokens for share in shares))


def _shared_groups(step: Prefixes, budget: int, most: int) -> list[list[int]]:
    """Runs of consecutive examples, cut where that computes the fewest tokens twice."""
    totals, count = _running_totals(step), len(step)
    if totals[-1] <= budget and count <= most:
        return [list(range(count))]
    costs, starts, first = np.zeros(count + 1), np.zeros(count + 1, dtype=np.int64), 0
    for end in range(1, count + 1):
        while first < end - 1 and (
            totals[end] - totals[first] + step.shared[first] > budget or end - first > most
        ):
            first += 1
        sizes = totals[end] - totals[first:end] + step.shared[first:end]
        # A micro-batch has a fixed cost, and the square prefers those of equal size.
        options = costs[first:end] + sizes + budget / 16 + sizes**2 / (32 * budget)
        starts[end] = first + options.argmin()
        costs[end] = options.min()
    cuts = [count]
    while cuts[-1]:
        cuts.append(int(starts[cuts[-1]]))
    return [list(range(start, end)) for start, end in pairwise(reversed(cuts))]


def _packed_groups(step: Prefixes, budget: int, most: int) -> list[list[int]]:
    lengths = step.lengths
    parts = max(math.ceil(np.minimum(lengths, budget).sum() / budget), math.ceil(len(step) / most))
    while True:
        groups = _balance(lengths, parts)
        if all(
            len(group) == 1 or (lengths[group].sum() <= budget and len(group) <= most) for group in groups
        ):
            return [group for group in groups if group]
        parts += max(1, parts // 32)


def _padded_groups(step: Prefixes, budget: int, most: int) -> list[list[int]]:
    groups: list[list[int]] = []
    width = padding = 0
    for index in np.argsort(-step.lengths, kind="stable").tolist():
        padding += width - step.lengths[index]
        # Past a sixteenth of the budget, padding costs more than another micro-batch does.
        if not groups or len(groups[-1]) >= min(most, budget // width) or padding > budget // 16:
            groups.append([])
            width, padding = step.lengths[index], 0
        groups[-1].append(index)
    return groups


def plan_micro_batches(
    step: Prefixes, ranks: int, budget: int, packed: bool, most: int | None = None
) -> list[list[Prefixes]]:
    """For each rank, its micro-batches, of at most `most` examples each.

    An example longer than the budget goes alone. ZeRO needs the same count on every rank, so some
    micro-batches may be empty.
    """
    cut = _shared_groups if step.shared.any() else _packed_groups if packed else _padded_groups
    shares = [
        [share.subset(group) for group in cut(share, budget, most or len(share))] if share else []
        for share in _divide_among_ranks(step, ranks)
    ]
    count = max(map(len, shares))
    return [share + [step.subset([])] * (count - len(share)) for share in shares]
