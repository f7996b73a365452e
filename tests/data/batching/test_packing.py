import numpy as np
import pytest

from utils.data.batching.packing import PACK_MULTIPLE, collate, plan_micro_batches
from utils.data.batching.steps import count_steps, training_steps
from utils.data.examples import Examples


def random_examples(rng):
    lengths = rng.integers(2, rng.choice([5, 60, 400]), size=rng.integers(1, 70))
    offsets = np.cumsum([0, *lengths])
    trained = rng.random(offsets[-1]) < 0.6
    trained[offsets[:-1]], trained[offsets[1:] - 1] = False, True
    return Examples(rng.integers(1, 1000, offsets[-1], dtype=np.int32), trained, offsets)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_every_label_is_scored_once_within_the_budget(seed, packed):
    rng = np.random.default_rng(seed)
    examples, ranks, budget = random_examples(rng), rng.integers(1, 5), rng.choice([1, 100, 1000])
    shares = plan_micro_batches(examples.lengths, range(len(examples)), ranks, budget, packed)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    groups = [group for share in shares for group in share]
    assert sorted(example for group in groups for example in group) == list(range(len(examples)))
    loads = [sum(examples.lengths[group].sum() for group in share) for share in shares]
    assert max(loads) - min(loads) <= examples.lengths.max()
    for group in groups:
        batch = collate(examples, group, packed)
        assert len(group) <= 1 or batch.input_ids.numel() < budget + PACK_MULTIPLE["cpu"] * packed + 1
        assert batch.cu_seqlens.diff().tolist() == list(batch.lengths)
        assert sum(batch.lengths) == batch.input_ids.numel()
        want = [
            (tokens[place - 1], place - 1, tokens[place])
            for tokens, trained in (examples[example] for example in group)
            for place in np.flatnonzero(trained)
        ]
        inputs, places = (
            tensor.flatten()[batch.label_positions].tolist()
            for tensor in (batch.input_ids, batch.position_ids)
        )
        assert list(zip(inputs, places, batch.labels.tolist(), strict=True)) == want


def test_each_epoch_is_reshuffled_and_ends_with_its_partial_step():
    steps = list(training_steps(10, 4, count_steps(10, 4, epochs=2, max_steps=None), seed=0))
    assert [len(step.examples) for step in steps] == [4, 4, 2] * 2
    first, second = (
        np.concatenate([step.examples for step in steps if step.epoch == n]).tolist() for n in (1, 2)
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
