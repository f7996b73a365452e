"""--warmup_ratio and fractions of an epoch, in real runs."""

import pytest
import torch
from transformers import get_linear_schedule_with_warmup

from tests.runs import logged, train_here
from utils.errors import UserError


@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (0.5, 2), (1.3, 6)])
def test_a_fraction_of_an_epoch_takes_the_first_steps_of_whole_ones(epochs, steps, flags, tmp_path):
    more = ["--per_device_train_batch_size", 4, "--lr_scheduler_type", "constant", "--max_eval_examples", 1]
    summary = train_here(*flags, *more, "--num_train_epochs", epochs)  # 13 examples are 4 steps
    train_here(*flags, *more, "--max_steps", 6, "--output_dir", tmp_path / "longer")
    assert summary["optimizer_steps"] == summary["evaluations"][-1]["step"] == steps
    assert logged(tmp_path / "out", "loss") == logged(tmp_path / "longer", "loss")[:steps]


def test_a_warmup_ratio_gives_the_rates_of_transformers(flags, tmp_path):
    more = ["--lr_scheduler_type", "linear", "--learning_rate", 0.01, "--max_steps", 7]
    train_here(*flags, *more, "--warmup_ratio", 0.3, "--max_eval_examples", 1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    (factor,) = get_linear_schedule_with_warmup(optimizer, 3, 7).lr_lambdas  # its Trainer rounds 2.1 up
    assert logged(tmp_path / "out", "learning_rate") == pytest.approx([0.01 * factor(n) for n in range(7)])


def test_two_warmups_are_refused(flags):
    with pytest.raises(UserError, match="both given"):
        train_here(*flags, "--warmup_ratio", 0.1, "--num_warmup_steps", 2)
