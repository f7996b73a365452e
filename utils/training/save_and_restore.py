"""What a checkpoint takes from a running trainer, and how it is put back.

The data order, the schedule and dropout all follow from the step number, so none of them is stored.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from utils.checkpoint_format import BEST, WEIGHT
from utils.cpu.heap import drop_file_pages
from utils.training.best import BestWeights
from utils.training.checkpoints import Checkpoints
from utils.training.engine import (
    MOMENTS,
    count_updates,
    full_fp32_param,
    full_optimizer_state,
    init_optimizer_state,
    link_optimizer_state,
    set_optimizer_state,
    set_weight,
)
from utils.training.train_state import TrainState
from utils.training.trainer import Trainer


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def save_train_state(
    checkpoints: Checkpoints,
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    state: TrainState,
    best: BestWeights | None,
) -> None:
    if state.step == checkpoints.saved_step:
        return
    parameters = trainable(trainer.objective.model)
    updates = dict(
        zip(parameters, count_updates(trainer.engine, optimizer, parameters.values()), strict=True)
    )
    if state.step == state.steps:
        updates = dict.fromkeys(parameters, 0)  # no step is left to use the moments

    def tensors() -> Iterator[tuple[str, Tensor]]:
        link_optimizer_state(trainer.engine)
        for name, parameter in parameters.items():
            yield WEIGHT + name, full_fp32_param(trainer.engine, parameter)
            for moment in MOMENTS if updates[name] else ():
                yield f"{moment}/{name}", full_optimizer_state(trainer.engine, optimizer, parameter, moment)
        if best and state.best and state.best.step != state.step:
            yield from ((BEST + name, whole) for name, whole in best.tensors())

    stored: dict[str, Any] = {
        "memory_plan": trainer.plan.to_json(),
        "loss_scale": trainer.loss_scale.state(),
        "updates": updates,
        "choices": asdict(state.choices),
        "dtype": state.dtype,
        "overflows_fp16": state.overflows_fp16,
        "history": state.history(),
    }
    checkpoints.save(state.step, stored, tensors(), stopping=bool(trainer.stopping.agreed_signal))
    state.restart_checkpoint_timer()


def restore_weights(
    checkpoints: Checkpoints, engine: Any, model: nn.Module, rounded: list[tuple[nn.Parameter, Tensor]]
) -> None:
    """From the checkpoint, or else the stored values of those that were `rounded` to 16 bits."""
    if checkpoints.resumed:
        rounded.clear()
        with checkpoints.reading() as read:
            for name, parameter in trainable(model).items():
                set_weight(engine, parameter, read(WEIGHT + name, parameter))
    while rounded:
        parameter, stored = rounded.pop()
        set_weight(engine, parameter, stored.to(checkpoints.comm.device).float().contiguous())
        drop_file_pages(stored)


def restore_best(checkpoints: Checkpoints, state: TrainState, best: BestWeights) -> None:
    if checkpoints.resumed and state.best:
        prefix = WEIGHT if state.best.step == state.step else BEST
        with checkpoints.reading() as read:
            best.fill(lambda name, parameter: read(prefix + name, parameter))


@torch.no_grad()
def restore_optimizer(checkpoints: Checkpoints, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
    if not checkpoints.resumed:
        return
    state, parameters = checkpoints.resumed.state, trainable(trainer.objective.model)
    trainer.loss_scale.restore(state["loss_scale"])
    updates = {name: count for name, count in state["updates"].items() if count}
    if not updates:
        return
    init_optimizer_state(
        trainer.engine, optimizer, {parameters[name]: count for name, count in updates.items()}
    )
    with checkpoints.reading() as read:
        for name in updates:
            for moment in MOMENTS:
                value = read(f"{moment}/{name}", parameters[name])
                set_optimizer_state(trainer.engine, optimizer, parameters[name], moment, value)
