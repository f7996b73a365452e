"""Tells a run that has diverged from one that is noisy, has a spike or overfits.

The logged losses only raise a suspicion, since each is of other examples. The first step's examples then
settle it: that step's loss is the untrained model's, and a healthy run does not get much worse on examples
that it has trained on. The verdict depends only on the weights and the history, so it survives a resume.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from utils.training.train_state import TrainState

MARGIN = math.log(5)  # five times the perplexity
MOST_SKIPS_IN_A_ROW = 8
_SHORTEST_WINDOW, _LONGEST_WINDOW = 10, 100  # in steps, and otherwise a fifth of the run
_NOISE_OF_ONE_TOKEN = 4.0  # how far one token's loss may rise in a healthy run


def skipped_too_often(state: TrainState) -> str | None:
    in_a_row = sum(record.skipped for record in state.records[-MOST_SKIPS_IN_A_ROW:]) == MOST_SKIPS_IN_A_ROW
    if in_a_row or (state.step == state.steps and 2 * state.skipped_steps > state.steps):
        return f"{state.skipped_steps} of {state.step} steps had gradients that were not finite"
    return None


def _stays_above(losses: Sequence[float], level: float) -> bool:
    """Not a spike: nearly all of these losses are above the level, and they are not on their way back."""
    excess = np.array(losses) - level
    earlier, later = map(np.median, np.array_split(excess, 2))
    return bool(np.mean(excess > MARGIN) >= 0.9 and excess[-1] > MARGIN and later > 2 / 3 * earlier)


def _has_collapsed(losses: Sequence[float], window: int) -> bool:
    """Whether every recent loss is far above every loss of some earlier stretch."""
    if len(losses) < 2 * window:
        return False
    best = float(np.lib.stride_tricks.sliding_window_view(losses[:-window], window).max(axis=1).min())
    return min(losses[-window:]) > best + MARGIN and _stays_above(losses[-window:], best)


def _tolerated_rise(state: TrainState, losses: Sequence[float], labels: Callable[[], int]) -> float | None:
    """By how much the loss on the first step's examples may have risen. None if nothing is suspect."""
    window = min(max(_SHORTEST_WINDOW, state.steps // 5), _LONGEST_WINDOW)
    if _has_collapsed(losses, window):
        return 0.0  # it has lost all that it had learned
    if len(losses) > window and _stays_above(losses[-window:], losses[0]):
        return MARGIN
    if state.step < state.steps:
        return None
    # No later step shows what the last ones did.
    if len(state.evaluations) > 1 and state.evaluations[0].step == 0:
        return MARGIN if state.evaluations[-1].loss - state.evaluations[0].loss > MARGIN / 2 else None
    return MARGIN + _NOISE_OF_ONE_TOKEN / math.sqrt(labels())


def find_divergence(
    state: TrainState, loss_now: Callable[[int], float], labels: Callable[[int], int]
) -> str | None:
    """Given a step's number, the functions evaluate the model on its examples, and count their labels."""
    if state.step < state.steps and state.step % max(5, min(state.steps // 20, 25)):
        return None
    records = [record for record in state.records if math.isfinite(record.loss)]
    if not records:
        return None
    first = records[0]  # any steps before it were skipped
    rise = _tolerated_rise(state, [record.loss for record in records], lambda: labels(first.step))
    if rise is None or (now := loss_now(first.step)) <= first.loss + rise:
        return None
    return (
        f"the training loss has diverged. On the examples of step {first.step} it was {first.loss:.2f}, "
        f"and after step {state.step} of {state.steps} it is {now:.2f}"
    )
