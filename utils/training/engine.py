"""Starting and stopping the DeepSpeed engine. Whatever DeepSpeed does not document is touched only here."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from utils.errors import UserError
from utils.model.trainable import ParameterGroup
from utils.training.engine_config import Config


def import_deepspeed() -> Any:
    """After the process group is up, because importing DeepSpeed fixes its choice of device."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import deepspeed

    # On a CPU, DeepSpeed would otherwise spend a minute compiling a shared-memory transport.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(torch.distributed.get_backend())
    return deepspeed


def check_config(config: Config) -> None:
    try:
        import_deepspeed().DeepSpeedConfig(config)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise UserError(f"DeepSpeed rejects --deepspeed_config. {faults}") from error


def partitioner(config: Config) -> Callable[[nn.Parameter], None] | None:
    """Under ZeRO-3, a function that leaves this rank only its share of a parameter, in the same dtype."""
    if config["zero_optimization"]["stage"] != 3:
        return None
    zero = import_deepspeed().zero

    def partition(parameter: nn.Parameter) -> None:
        zero.Init(
            module=nn.ParameterList([parameter]), config_dict_or_path=config, mem_efficient_linear=False
        )

    return partition


def start_engine(
    module: nn.Module, groups: Sequence[ParameterGroup], config: Config
) -> tuple[Any, torch.optim.AdamW]:
    optimizer = torch.optim.AdamW(
        [{"params": g.parameters, "lr": g.learning_rate, "weight_decay": g.weight_decay} for g in groups],
        betas=(0.9, 0.95),
        fused=True,
    )
    engine = import_deepspeed().initialize(model=module, optimizer=optimizer, config=config)[0]
    if config["zero_optimization"]["stage"] == 0:
        # The step reduces once its micro-batches are done, so that a rank can redo them on its own.
        engine.enable_backward_allreduce = False
    return engine, optimizer


def step_engine(engine: Any) -> float:
    """Step under ZeRO. Returns the gradient's norm, which is infinite if that made ZeRO skip the step."""
    engine.step()
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else torch.inf


def stop_engine(engine: Any, optimizer: torch.optim.AdamW) -> None:
    """Free the optimizer's memory. The parameters stay, partitioned under ZeRO-3."""
    engine.destroy()
    engine.module.zero_grad()
    optimizer.state.clear()
