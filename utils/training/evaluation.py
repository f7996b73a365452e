"""Evaluation: loss, perplexity, token accuracy and exact match, all from one forward pass."""

import math
import time
from dataclasses import dataclass, field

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
    """A checkpoint stores the fields in this order. Release 0.1.0 stored the first five."""

    step: int
    loss: float
    ppl: float
    tokens: int
    seconds: float
    token_accuracy: float | None = None
    exact_match: float | None = None  # None where only whole texts are scored
    sources: dict[str, dict[str, float]] = field(default_factory=dict)  # each one's metrics, if several

    @property
    def metrics(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in ("loss", "ppl", "token_accuracy", "exact_match")}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Scores:
    """One value for each example. A reply is a run of scored tokens, and a whole text has none."""

    losses: np.ndarray  # summed over its scored tokens
    correct: np.ndarray  # how many of those are the likeliest token
    labels: np.ndarray  # how many there are
    exact_replies: np.ndarray  # how many of its replies have only correct tokens
    replies: np.ndarray

    def metrics(self, chosen: np.ndarray | slice = slice(None)) -> dict[str, float]:
        """Each scored token counts once, and for exact match each reply."""
        labels, replies = self.labels[chosen].sum(), self.replies[chosen].sum()
        loss = float(self.losses[chosen].sum() / labels)
        return {
            "loss": loss,
            "ppl": math.inf if loss > 700 else math.exp(loss),
            "token_accuracy": float(self.correct[chosen].sum() / labels),
        } | ({"exact_match": float(self.exact_replies[chosen].sum() / replies)} if replies else {})


def _reply_lengths(loss_mask: np.ndarray) -> np.ndarray:
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _add_scores(trainer: Trainer, examples: Examples, group: Prefixes, totals: Tensor) -> None:
    """`totals` has a column for each example: loss, correct tokens, exact replies and replies."""
    batch = trainer.batch(examples, group)
    of_examples = [_reply_lengths(examples[n][1]) for n in group.chosen]
    lengths = np.concatenate([np.zeros(0, dtype=np.int64), *of_examples])
    owners = group.chosen.repeat(list(map(len, of_examples)))
    indices = owners, lengths, np.arange(len(lengths)).repeat(lengths), batch.label_order
    example_of, length_of, reply_of, order = (to_device(torch.from_numpy(a), totals.device) for a in indices)
    of_labels = trainer.engine(batch, per_label=True).index_select(1, order).double()
    losses, correct = totals.new_zeros(2, len(lengths)).index_add_(1, reply_of, of_labels)
    totals.index_add_(
        1, example_of, torch.stack([losses, correct, correct == length_of, torch.ones_like(losses)])
    )


@torch.no_grad()
def score_examples(trainer: Trainer, examples: Examples, most_per_batch: int | None) -> Scores:
    """Every rank calls this, and gets the scores of all the examples."""
    trainer.objective.eval()
    while True:
        totals = torch.zeros(4, len(examples), dtype=torch.float64, device=trainer.comm.device)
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
    losses, correct, exact, replies = trainer.comm.all_reduce_sum(totals).cpu().numpy()
    labels = np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=np.int64)
    has_replies = examples.origins.table["has_replies"] if examples.origins else 0
    return Scores(losses, correct, labels, exact * has_replies, replies * has_replies)


def summarize(scores: Scores, examples: Examples, step: int, seconds: float) -> Evaluation:
    sources = {}
    if (origins := examples.origins) and len(present := np.unique(origins.table["source"])) > 1:
        sources = {origins.sources[n]: scores.metrics(origins.table["source"] == n) for n in present}
    tokens = int(examples.lengths.sum())
    return Evaluation(step=step, tokens=tokens, seconds=seconds, sources=sources, **scores.metrics())


def evaluate(trainer: Trainer, examples: Examples, step: int, most_per_batch: int | None) -> Evaluation:
    started = time.perf_counter()
    scores = score_examples(trainer, examples, most_per_batch)
    return summarize(scores, examples, step, time.perf_counter() - started)
