"""Loss and perplexity: the mean over every scored token, each row counted once."""

import math
import time
from dataclasses import dataclass

import torch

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


@torch.no_grad()
def _summed_loss(trainer: Trainer, examples: Examples, most: int | None) -> torch.Tensor:
    while True:
        total = torch.zeros((), dtype=torch.float64, device=trainer.comm.device)
        tokens = evaluation_tokens(trainer.planning.size, trainer.planning.work, trainer.plan)
        try:
            for group in trainer.groups(examples, range(len(examples)), tokens, most)[
                trainer.comm.ranks.rank
            ]:
                trainer.stopping.before_micro_batch()
                total += trainer.engine(trainer.batch(examples, group))
            trainer.stopping.after_micro_batches()
            return total
        except torch.OutOfMemoryError:
            pass  # handled outside, once the traceback has let go of the activations
        trainer.use_less_memory(recoverable=trainer.plan.zero_stage == 0)


def evaluate(trainer: Trainer, examples: Examples, step: int, most_per_batch: int | None) -> Evaluation:
    started = time.perf_counter()
    trainer.objective.eval()
    loss = float(trainer.comm.all_reduce_sum(_summed_loss(trainer, examples, most_per_batch))) / int(
        examples.loss_mask.sum()
    )
    ppl = math.inf if loss > 700 else math.exp(loss)
    return Evaluation(step, loss, ppl, int(examples.lengths.sum()), time.perf_counter() - started)
