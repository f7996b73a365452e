import numpy as np
import pytest

from utils.data.batching.micro_batches import plan_micro_batches
from utils.data.batching.packing import PACK_MULTIPLE, collate
from utils.data.batching.prefixes import Prefixes, step_prefixes
from utils.data.batching.steps import count_steps, training_steps
from utils.data.examples import Examples


def random_examples(rng):
    """Of three distinct tokens, after one of two long prefixes or none, so that they branch at any depth."""
    prefixes = [rng.integers(1, 4, size) for size in (0, 30, 90)]
    longest = rng.choice([5, 60, 400])
    rows = [
        [*prefixes[rng.integers(3)], *rng.integers(1, 4, rng.integers(2, longest))]
        for _ in range(rng.integers(1, 70))
    ]
    examples = Examples.from_lists(rows)
    examples.loss_mask[rng.random(len(examples.tokens)) < 0.4] = False
    examples.loss_mask[examples.offsets[:-1] + rng.integers(1, examples.lengths)] = True
    return examples


def labelled_contexts(examples, chosen):
    """Each scored token, after all that precedes it."""
    return [tuple(examples[n][0][: at + 1].tolist()) for n in chosen for at in np.flatnonzero(examples[n][1])]


def contexts_in(batch):
    contexts, path = [], []
    for token, position in zip(batch.input_ids.flatten().tolist(), batch.positions, strict=True):
        path = [*path[:position], token]
        contexts.append(tuple(path))
    return contexts


@pytest.mark.parametrize(("packed", "share"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("seed", range(30))
def test_every_label_is_scored_once_in_its_own_context_within_the_budget(seed, packed, share):
    rng = np.random.default_rng(seed)
    examples, ranks, budget = random_examples(rng), rng.integers(1, 5), rng.choice([1, 100, 1000])
    shares = plan_micro_batches(Prefixes.of(examples, range(len(examples)), share), ranks, budget, packed)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    groups = [group for share in shares for group in share]
    assert sorted(example for group in groups for example in group.chosen) == list(range(len(examples)))
    if not share:
        loads = [sum(group.computed_tokens for group in of_rank) for of_rank in shares]
        assert max(loads) - min(loads) <= examples.lengths.max()
    for group in groups:
        batch, want = collate(examples, group, packed), labelled_contexts(examples, group.chosen)
        assert len(group) <= 1 or batch.input_ids.numel() < budget + PACK_MULTIPLE["cpu"] * packed + 1
        contexts = contexts_in(batch)
        got = [
            (*contexts[at], label)
            for at, label in zip(batch.label_positions, batch.labels.tolist(), strict=True)
        ]
        assert [got[index] for index in batch.label_order] == want
        counts = [*batch.label_counts.tolist(), *[1] * (len(got) - len(batch.label_counts))]
        assert counts == np.bincount(batch.label_order).tolist()
        if share:  # nothing twice, and nothing that no label needs
            needed = {context[:end] for context in want for end in range(1, len(context))}
            assert sorted(contexts[: group.computed_tokens]) == sorted(needed) and len(got) == len(set(want))


def test_examples_that_share_stay_together_on_a_rank_and_in_a_micro_batch():
    rng = np.random.default_rng(0)
    documents = [[7, 7, first, *rng.integers(1, 99, 300)] for first in range(4)]
    examples = Examples.from_lists([[*documents[n % 4], 100 + n, 1, 2] for n in range(32)])
    step = Prefixes.of(examples, range(32), share=True)
    for ranks, budget in ((1, 400), (2, 400), (4, 2000)):
        shares = plan_micro_batches(step, ranks, budget, packed=True)
        assert [group.computed_tokens for of_rank in shares for group in of_rank] == [303 + 8 * 2] * 4


def test_a_gpu_shares_only_where_that_repays_gathering_the_keys():
    little, much = (Examples.from_lists([[1] * size + [2 + n] * 100 for n in range(8)]) for size in (2, 20))
    assert (
        step_prefixes(little, range(8), True, "cpu").saving
        > 0
        == step_prefixes(little, range(8), True, "cuda").saving
    )
    assert step_prefixes(much, range(8), True, "cuda").saving > 0.1


def test_each_epoch_is_reshuffled_and_ends_with_its_partial_step():
    steps = list(training_steps(10, 4, count_steps(10, 4, epochs=2, max_steps=None), seed=0))
    assert [len(step.examples) for step in steps] == [4, 4, 2] * 2
    first, second = (
        np.concatenate([step.examples for step in steps if step.epoch == n]).tolist() for n in (1, 2)
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
