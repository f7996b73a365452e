"""Loss and perplexity: the mean over every scored token, each row counted once."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from utils.data.batching.packing import to_device
from utils.data.batching.prefixes import Prefixes
from utils.data.examples import Examples
from utils.machine.memory_plan import evaluation_tokens
from utils.training.trainer import Trainer


@dataclass(frozen=True)
class Evaluation:
    step: int
    loss: float
    ppl: float
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Scores:
    """One value for each example."""

    losses: np.ndarray  # summed over its scored tokens
    correct: np.ndarray  # how many of those are the likeliest token
    labels: np.ndarray  # how many there are


def _add_scores(trainer: Trainer, examples: Examples, group: Prefixes, totals: Tensor) -> None:
    batch, device = trainer.batch(examples, group), trainer.comm.device
    counts = np.array([np.count_nonzero(examples[n][1]) for n in group.chosen], dtype=np.int64)
    owners, order = to_device(
        torch.from_numpy(np.stack([group.chosen.repeat(counts), batch.label_order])), device
    )
    totals.index_add_(1, owners, trainer.engine(batch, per_label=True).index_select(1, order).double())


@torch.no_grad()
def score_examples(trainer: Trainer, examples: Examples, most_per_batch: int | None) -> Scores:
    """Every rank calls this, and gets the scores of all the examples."""
    trainer.objective.eval()
    while True:
        totals = torch.zeros(2, len(examples), dtype=torch.float64, device=trainer.comm.device)
        tokens = evaluation_tokens(trainer.planning.size, trainer.planning.work, trainer.plan)
        try:
            for group in trainer.groups(examples, range(len(examples)), tokens, most_per_batch)[
                trainer.comm.ranks.rank
            ]:
                trainer.stopping.before_micro_batch()
                _add_scores(trainer, examples, group, totals)
            trainer.stopping.after_micro_batches()
            break
        except torch.OutOfMemoryError:
            pass  # handled outside, once the traceback has let go of the activations
        trainer.use_less_memory(recoverable=trainer.plan.zero_stage == 0)
    losses, correct = trainer.comm.all_reduce_sum(totals).cpu().numpy()
    return Scores(losses, correct, np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=np.int64))


def evaluate(trainer: Trainer, examples: Examples, step: int, most_per_batch: int | None) -> Evaluation:
    started = time.perf_counter()
    scores = score_examples(trainer, examples, most_per_batch)
    loss = float(scores.losses.sum() / scores.labels.sum())
    ppl = math.inf if loss > 700 else math.exp(loss)
    return Evaluation(step, loss, ppl, int(examples.lengths.sum()), time.perf_counter() - started)
