"""--keep_best and --early_stopping_patience. All that is decided here follows from the history."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora import full_shape, gathered
from utils.data.prepare import PreparedData
from utils.errors import UserError
from utils.machine.memory import GIB, free_host_bytes
from utils.settings import Settings
from utils.training.distributed import Communicator
from utils.training.engine import full_fp32_param
from utils.training.train_state import TrainState

log = logging.getLogger(__name__)

# An example costs about a third as much to evaluate as to train on, so this keeps evaluation near a tenth.
_TRAINED_PER_EVALUATED = 3
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 10, 50
_WELL_ABOVE_SHARE, _WELL_ABOVE_LOSS = 0.05, 0.01


def steps_between_evaluations(steps: int, eval_examples: int, examples_per_step: int) -> int:
    """For --keep_best without --eval_steps."""
    cheap = math.ceil(_TRAINED_PER_EVALUATED * eval_examples / examples_per_step)
    return max(1, min(steps // _FEWEST_EVALUATIONS, max(cheap, steps // _MOST_EVALUATIONS)))


def is_out_of_patience(state: TrainState, patience: int | None) -> bool:
    best = state.best
    return bool(patience and best and sum(each.step > best.step for each in state.evaluations) >= patience)


def check_keeping_best(settings: Settings, data: PreparedData, trainable: int, comm: Communicator) -> None:
    if not settings.keeps_best:
        return
    flag = "--early_stopping_patience" if settings.early_stopping_patience else "--keep_best"
    if not len(data.eval):
        raise UserError(
            f"{flag} compares evaluations, but there are no examples to evaluate on.",
            f"Give some as --eval_data_path, or leave out {flag}.",
        )
    needed = 4 * trainable * comm.ranks.local_world_size // comm.ranks.world_size
    if comm.all_reduce_any(needed > free_host_bytes()):
        raise UserError(
            f"{flag} needs {needed / GIB:.1f} GiB of host memory for the best weights, and less is free.",
            "Train fewer weights with --lora_dim, or leave it out.",
        )


def report_best(state: TrainState, keeps_best: bool) -> int:
    """Says how the last evaluation compares with the best. Returns the step whose weights are to be saved."""
    if not (best := state.best):
        return state.step
    last = state.evaluations[-1]
    if keeps_best and best.step == 0:
        log.warning("WARNING: no step lowered the evaluation loss, so the model is saved as it began.")
    elif keeps_best:
        log.info("Keeping step %d, which has the lowest evaluation loss: %.4f", best.step, best.loss)
    elif last.loss - best.loss > max(_WELL_ABOVE_SHARE * best.loss, _WELL_ABOVE_LOSS):
        log.warning(
            "WARNING: the evaluation loss ended at %.4f, well above the %.4f of step %d. "
            "The last step is saved; --keep_best would save the best one.",
            *(last.loss, best.loss, best.step),
        )
    return best.step if keeps_best else state.step


class BestWeights:
    """The trainable weights in host memory, divided among the ranks. Every rank calls every method."""

    def __init__(self, parameters: dict[str, nn.Parameter], comm: Communicator) -> None:
        self._parameters, self._comm = parameters, comm
        self._owners: dict[str, int] = {}
        self._held: dict[str, Tensor] = {}
        loads = [0] * comm.ranks.world_size
        for name, parameter in parameters.items():
            owner = self._owners[name] = loads.index(min(loads))
            loads[owner] += full_shape(parameter).numel()

    def fill(self, read: Callable[[str, nn.Parameter], Tensor]) -> None:
        for name, parameter in self._parameters.items():
            whole = read(name, parameter)
            if self._owners[name] == self._comm.ranks.rank:
                self._held[name] = whole.detach().to("cpu", copy=True)

    def copy_from(self, engine: Any) -> None:
        self.fill(lambda _, parameter: full_fp32_param(engine, parameter))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            whole = self._held[name] if name in self._held else torch.empty(full_shape(parameter))
            yield name, self._comm.broadcast(whole.to(self._comm.device), self._owners[name])

    @torch.no_grad()
    def put_back(self) -> None:
        """Once the engine has stopped, since it has copies of its own."""
        for name, whole in self.tensors():
            with gathered([self._parameters[name]], modify=True):
                self._parameters[name].copy_(whole)
