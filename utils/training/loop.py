"""The training loop."""

import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import get_scheduler

from utils.data.batching.steps import Step, training_steps
from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.errors import Stopped, UserError
from utils.model.transforms.trainable import ParameterGroup
from utils.settings import Settings
from utils.training.best import BestWeights, is_out_of_patience, steps_between_evaluations
from utils.training.checkpoints import Checkpoints
from utils.training.divergence import find_divergence, skipped_too_often
from utils.training.evaluation import Evaluation, evaluate
from utils.training.reporting import Reporter
from utils.training.save_and_restore import save_train_state
from utils.training.stopping import StopAgreed
from utils.training.train_state import StepRecord, TrainState
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)

# Saving the model may fail, so a checkpoint comes first, unless the work since the last one is this little.
SECONDS_NOT_WORTH_A_CHECKPOINT = 60


def _make_schedule(settings: Settings, optimizer: torch.optim.Optimizer, steps: int) -> Any:
    return get_scheduler(settings.lr_scheduler_type, optimizer, settings.warmup_steps(steps), steps)


def refuse_zero_rate(settings: Settings, groups: Sequence[ParameterGroup], steps: int) -> None:
    problem = "The learning rate is 0 at every step, so the run would change nothing."
    if not any(group.learning_rate for group in groups):
        flag = "--lora_learning_rate" if settings.lora_learning_rate == 0 else "--learning_rate"
        raise UserError(problem, f"Give {flag} a value above 0, or leave it out.")
    factor = _make_schedule(settings, torch.optim.AdamW([torch.zeros(1)]), steps).lr_lambdas[0]
    if not any(map(factor, range(steps))):
        raise UserError(
            problem, "Warm-up starts at 0, and this run has one step. Leave it out, or take more steps."
        )


class _DivergedAfterBest(Exception):
    """Training cannot go on, but an earlier step is there to be saved."""


@dataclass(frozen=True)
class TrainingLoop:
    trainer: Trainer
    optimizer: torch.optim.Optimizer
    data: PreparedData
    state: TrainState
    reporter: Reporter
    checkpoints: Checkpoints
    best: BestWeights | None  # with --keep_best

    @property
    def settings(self) -> Settings:
        return self.checkpoints.settings

    @property
    def examples_per_step(self) -> int:
        return self.settings.examples_per_step(self.trainer.comm.ranks.world_size)

    @property
    def _has_ended(self) -> bool:
        state = self.state
        return state.step == state.steps or is_out_of_patience(state, self.settings.early_stopping_patience)

    def run(self) -> None:
        """Takes the steps that `state` has not yet counted."""
        state, stopping = self.state, self.trainer.stopping
        stopping.listen(state.checkpoint_timer_expired)
        try:
            self._take_steps()
            if state.step < state.steps:
                patience = self.settings.early_stopping_patience
                log.info(
                    "Stopping early, after step %d: no lower loss in %d evaluations.", state.step, patience
                )
        except _DivergedAfterBest as what:
            if self.trainer.comm.ranks.is_first:
                log.warning("WARNING: training ends after step %d, because %s.", state.step, what)
        except StopAgreed:
            self._save_checkpoint()
            without = " without --overwrite_output_dir" if self.settings.overwrite_output_dir else ""
            saved = self.checkpoints.saved_step
            outlook = (
                f"Run the same command{without} to resume after step {saved}."
                if saved
                else "Nothing is saved."
            )
            message = f"Stopped after step {state.step} of {state.steps}. {outlook}"
            raise Stopped(message, stopping.agreed_signal) from None

    def _take_steps(self) -> None:
        trainer, state, examples = self.trainer, self.state, self.data.train
        # The schedule follows the step number, also over a step that was skipped.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        schedule = _make_schedule(self.settings, self.optimizer, state.steps)
        schedule.last_epoch = min(state.step, state.steps - 1) - 1
        schedule.step()
        self._evaluate_if_due()
        self._fail_if_diverged()  # a signal may have come between a step and its verdict
        self.reporter.start()
        state.restart_checkpoint_timer()
        staged = None
        for step, following in pairwise(chain(self._steps_after(state.step), [None])):
            assert step is not None
            if self._has_ended:
                break
            started = time.perf_counter()
            current = staged or trainer.stage(examples, step.examples.tolist())
            seeds = np.random.SeedSequence([self.settings.seed, step.number, trainer.comm.ranks.rank])
            trainer.dropout_seed = int(seeds.generate_state(1, np.uint64)[0])
            loss_sum = trainer.accumulate(current)
            # While the device works through this step, the host prepares the next.
            staged = trainer.stage(examples, following.examples.tolist()) if following else None
            result = trainer.finish(current, loss_sum)
            tokens, rate = int(examples.lengths[step.examples].sum()), float(schedule.get_last_lr()[0])
            if following:  # past the end, the polynomial schedule can divide by zero
                schedule.step()
            seconds = time.perf_counter() - started
            record = StepRecord(
                step.number,
                step.epoch,
                result.loss,
                tokens,
                seconds,
                rate,
                result.grad_norm,
                result.skipped,
                current.computed_tokens,
                result.router_loss,
            )
            state.add_step(record)
            self.reporter.stepped(record)
            if what := skipped_too_often(state):
                self._fail(what, not_finite=True)
            if trainer.stopping.agreed_signal:
                raise StopAgreed
            self._evaluate_if_due()
            self._fail_if_diverged()
            if self._checkpoint_is_due():
                self._save_checkpoint()

    def _steps_after(self, done: int) -> Iterator[Step]:
        order = training_steps(
            len(self.data.train), self.examples_per_step, self.state.steps, self.settings.seed
        )
        return islice(order, done, None)

    def _examples_of(self, step: int) -> Examples:
        rows = [self.data.train[index] for index in next(self._steps_after(step - 1)).examples]
        tokens, loss_masks = zip(*rows, strict=True)
        offsets = np.cumsum([0, *map(len, tokens)], dtype=np.int64)
        return Examples(np.concatenate(tokens), np.concatenate(loss_masks), offsets)

    def _evaluate(self, examples: Examples) -> Evaluation:
        return evaluate(self.trainer, examples, self.state.step, self.settings.per_device_eval_batch_size)

    def _evaluate_if_due(self) -> None:
        """Before the first step, after the last, after each epoch, and at an interval."""
        state, step = self.state, self.state.step
        epoch = math.ceil(len(self.data.train) / self.examples_per_step)
        for_best = steps_between_evaluations(state.steps, len(self.data.eval), self.examples_per_step)
        interval = self.settings.eval_steps or (for_best if self.best else epoch)
        is_on_interval = not self.settings.eval_at_end_only and (step % epoch == 0 or step % interval == 0)
        due = step == state.steps or is_on_interval
        if due and len(self.data.eval) and not (state.evaluations and state.evaluations[-1].step == step):
            evaluation = self._evaluate(self.data.eval)
            state.evaluations.append(evaluation)
            self.reporter.evaluated(evaluation)
            if self.best and state.best is evaluation:
                self.best.copy_from(self.trainer.engine)
            if not evaluation.loss < torch.inf:
                self._fail(f"the evaluation loss at step {step} is {evaluation.loss}", not_finite=True)

    def _fail_if_diverged(self) -> None:
        if what := find_divergence(
            self.state,
            loss_now=lambda step: self._evaluate(self._examples_of(step)).loss,
            labels=lambda step: int(self._examples_of(step).loss_mask.sum()),
        ):
            self._fail(what, not_finite=False)

    def _fail(self, what: str, not_finite: bool) -> NoReturn:
        if self.best and self.state.best and self.state.best.step:
            raise _DivergedAfterBest(what)
        cure = "Lower the learning rates, or add a warm-up."
        if not_finite:
            cure = "Lower the learning rates, and check that the model's own weights are finite."
            if self.state.dtype == "fp16":
                cure = f"This model may overflow fp16: use --dtype bf16 or fp32. {cure}"
        if self.checkpoints.saved_step:
            cure += " Then start afresh, with --overwrite_output_dir or another --output_dir."
        self.checkpoints.mark_diverged()
        raise UserError(f"Training failed, and no model was saved: {what}.", cure)

    def _checkpoint_is_due(self) -> bool:
        state, every = self.state, self.settings.save_steps
        if not self._has_ended:
            return state.step % every == 0 if every else self.trainer.stopping.save_agreed
        unsaved_seconds = sum(record.seconds for record in state.records[self.checkpoints.saved_step :])
        return bool(every) or self.trainer.comm.all_reduce_any(
            unsaved_seconds > SECONDS_NOT_WORTH_A_CHECKPOINT
        )

    def _save_checkpoint(self) -> None:
        save_train_state(self.checkpoints, self.trainer, self.optimizer, self.state, self.best)
