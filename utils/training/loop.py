"""The training loop."""

import time
import warnings
from itertools import chain, pairwise

import torch
from transformers import get_scheduler

from utils.data.prepare import PreparedData
from utils.data.steps import training_steps
from utils.errors import UserError
from utils.settings import Settings
from utils.training.evaluation import evaluate
from utils.training.reporting import Reporter, StepRecord
from utils.training.trainer import Trainer

MOST_SKIPS_IN_A_ROW = 8


def _diverged(what: str, dtype: torch.dtype) -> UserError:
    cure = "Lower the learning rates, and check that the model's own weights are finite."
    if dtype == torch.float16:
        cure = f"This model may overflow fp16: use --dtype bf16 or fp32. {cure}"
    return UserError(f"Training failed, and no model was saved: {what}.", cure)


def train(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    data: PreparedData,
    steps: int,
    settings: Settings,
    reporter: Reporter,
) -> None:
    def evaluate_at(step: int) -> None:
        if len(data.eval):
            evaluation = evaluate(trainer, data.eval, step, settings.per_device_eval_batch_size)
            reporter.evaluated(evaluation)
            if not evaluation.loss < torch.inf:
                raise _diverged(
                    f"the evaluation loss at step {step} is {evaluation.loss}", trainer.objective.dtype
                )

    # The schedule follows the step number, also over a step that was skipped.
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    schedule = get_scheduler(settings.lr_scheduler_type, optimizer, settings.num_warmup_steps, steps)
    order = training_steps(
        len(data.train), settings.examples_per_step(trainer.team.ranks.count), steps, settings.seed
    )
    evaluate_at(0)
    reporter.start()
    staged, skips_in_a_row = None, 0
    for step, following in pairwise(chain(order, [None])):
        assert step is not None
        started = time.perf_counter()
        current = staged or trainer.stage(data.train, step.examples.tolist())
        loss_sum = trainer.accumulate(current)
        # While the device works through this step, the host prepares the next.
        staged = trainer.stage(data.train, following.examples.tolist()) if following else None
        result = trainer.finish(current, loss_sum)
        tokens, rate = int(data.train.lengths[step.examples].sum()), float(schedule.get_last_lr()[0])
        schedule.step()
        seconds = time.perf_counter() - started
        reporter.stepped(
            StepRecord(
                step.number, step.epoch, result.loss, tokens, seconds, rate, result.grad_norm, result.skipped
            )
        )
        skips_in_a_row = skips_in_a_row + 1 if result.skipped else 0
        if skips_in_a_row >= MOST_SKIPS_IN_A_ROW or (
            following is None and 2 * reporter.skipped_steps > steps
        ):
            what = f"{reporter.skipped_steps} of {step.number} steps had gradients that were not finite"
            raise _diverged(what, trainer.objective.dtype)
        if step.ends_epoch or following is None:
            evaluate_at(step.number)
