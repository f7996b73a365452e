"""The training loop."""

import math
import time
import warnings
from itertools import chain, islice, pairwise

import numpy as np
import torch
from transformers import get_scheduler

from utils.data.batching.steps import training_steps
from utils.data.prepare import PreparedData
from utils.errors import Stopped, UserError
from utils.settings import Settings
from utils.training.checkpoints import Checkpoints
from utils.training.evaluation import evaluate
from utils.training.reporting import Reporter, StepRecord
from utils.training.stopping import StopAgreed
from utils.training.train_state import save_train_state, schedule_next_save
from utils.training.trainer import Trainer

MOST_SKIPS_IN_A_ROW = 8
# Saving the model may fail, so a checkpoint comes first, unless the work since the last one is this little.
SECONDS_NOT_WORTH_A_CHECKPOINT = 60


def _diverged(what: str, dtype: torch.dtype) -> UserError:
    cure = "Lower the learning rates, and check that the model's own weights are finite."
    if dtype == torch.float16:
        cure = f"This model may overflow fp16: use --dtype bf16 or fp32. {cure}"
    return UserError(f"Training failed, and no model was saved: {what}.", cure)


def _check_skips(reporter: Reporter, dtype: torch.dtype) -> None:
    latest = reporter.records[-MOST_SKIPS_IN_A_ROW:]
    mostly_skipped = reporter.steps_done == reporter.steps and 2 * reporter.skipped_steps > reporter.steps
    if mostly_skipped or sum(record.skipped for record in latest) == MOST_SKIPS_IN_A_ROW:
        what = f"{reporter.skipped_steps} of {reporter.steps_done} steps had gradients that were not finite"
        raise _diverged(what, dtype)


def _evaluate_if_due(trainer: Trainer, data: PreparedData, settings: Settings, reporter: Reporter) -> None:
    """Before the first step, after the last, after each epoch, and every --eval_steps."""
    step = reporter.steps_done
    epoch = math.ceil(len(data.train) / settings.examples_per_step(trainer.comm.ranks.world_size))
    due = step == reporter.steps or step % epoch == 0 or step % (settings.eval_steps or epoch) == 0
    if due and len(data.eval) and not (reporter.evaluations and reporter.evaluations[-1].step == step):
        evaluation = evaluate(trainer, data.eval, step, settings.per_device_eval_batch_size)
        reporter.evaluated(evaluation)
        if not evaluation.loss < torch.inf:
            raise _diverged(
                f"the evaluation loss at step {step} is {evaluation.loss}", trainer.objective.dtype
            )


def _checkpoint_is_due(trainer: Trainer, reporter: Reporter, checkpoints: Checkpoints) -> bool:
    every, step = checkpoints.settings.save_steps, reporter.steps_done
    if step < reporter.steps:
        return step % every == 0 if every else trainer.stopping.save_agreed
    unsaved_seconds = sum(record.seconds for record in reporter.records[checkpoints.saved_step :])
    return bool(every) or trainer.comm.all_reduce_any(unsaved_seconds > SECONDS_NOT_WORTH_A_CHECKPOINT)


def _take_steps(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    data: PreparedData,
    settings: Settings,
    reporter: Reporter,
    checkpoints: Checkpoints,
) -> None:
    steps, done, ranks = reporter.steps, reporter.steps_done, trainer.comm.ranks
    # The schedule follows the step number, also over a step that was skipped.
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    schedule = get_scheduler(settings.lr_scheduler_type, optimizer, settings.warmup_steps(steps), steps)
    schedule.last_epoch = min(done, steps - 1) - 1
    schedule.step()
    order = training_steps(
        len(data.train), settings.examples_per_step(ranks.world_size), steps, settings.seed
    )
    _evaluate_if_due(trainer, data, settings, reporter)
    reporter.start()
    schedule_next_save(trainer)
    staged = None
    for step, following in pairwise(chain(islice(order, done, None), [None])):
        assert step is not None
        started = time.perf_counter()
        current = staged or trainer.stage(data.train, step.examples.tolist())
        seeds = np.random.SeedSequence([settings.seed, step.number, ranks.rank])
        trainer.dropout_seed = int(seeds.generate_state(1, np.uint64)[0])
        loss_sum = trainer.accumulate(current)
        # While the device works through this step, the host prepares the next.
        staged = trainer.stage(data.train, following.examples.tolist()) if following else None
        result = trainer.finish(current, loss_sum)
        tokens, rate = int(data.train.lengths[step.examples].sum()), float(schedule.get_last_lr()[0])
        if following:  # past the end, the polynomial schedule can divide by zero
            schedule.step()
        seconds = time.perf_counter() - started
        reporter.stepped(
            StepRecord(
                step.number, step.epoch, result.loss, tokens, seconds, rate, result.grad_norm, result.skipped
            )
        )
        _check_skips(reporter, trainer.objective.dtype)
        if trainer.stopping.agreed_signal:
            raise StopAgreed
        _evaluate_if_due(trainer, data, settings, reporter)
        if _checkpoint_is_due(trainer, reporter, checkpoints):
            save_train_state(checkpoints, trainer, optimizer, reporter)


def train(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    data: PreparedData,
    settings: Settings,
    reporter: Reporter,
    checkpoints: Checkpoints,
) -> None:
    """Takes the steps that `reporter` has not yet counted."""
    trainer.stopping.listen()
    try:
        _take_steps(trainer, optimizer, data, settings, reporter, checkpoints)
    except StopAgreed:
        save_train_state(checkpoints, trainer, optimizer, reporter)
        saved = checkpoints.saved_step
        without = " without --overwrite_output_dir" if settings.overwrite_output_dir else ""
        outlook = (
            f"Run the same command{without} to resume after step {saved}." if saved else "Nothing is saved."
        )
        message = f"Stopped after step {reporter.steps_done} of {reporter.steps}. {outlook}"
        raise Stopped(message, trainer.stopping.agreed_signal) from None
