"""The DeepSpeed engine and its optimizer's state. What DeepSpeed does not document is touched only here."""

import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from lora import make_model_gradient_checkpointing_compatible
from utils.errors import UserError
from utils.model.blocks import find_blocks
from utils.model.transforms.trainable import ParameterGroup
from utils.training.engine_config import Config

MOMENTS = ("exp_avg", "exp_avg_sq")


def import_deepspeed() -> Any:
    """After the process group is up, because importing DeepSpeed fixes its choice of device."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings(
        "ignore", "`torch.distributed.* is deprecated", FutureWarning
    )  # DeepSpeed's calls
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
    deepspeed = import_deepspeed()
    # ZeRO-3 then gathers a block at once. That spares most of its hooks, and a block's layers count on it
    # when they read each other's parameters.
    deepspeed.utils.set_z3_leaf_modules(module, list({type(block) for block in find_blocks(module)[1]}))
    if config["zero_optimization"]["stage"] == 3:
        # It releases a block on seeing its input's gradient, and too early if that input needs none.
        make_model_gradient_checkpointing_compatible(module.get_submodule("model"))
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    if config["zero_optimization"]["stage"] == 0:
        # The step reduces once its micro-batches are done, so that a rank can redo them on its own.
        engine.enable_backward_allreduce = False
        engine.zero_grad = optimizer.zero_grad  # its own walks every module, at every step
    return engine, optimizer


def step_engine(engine: Any) -> float:
    """Step under ZeRO. Returns the gradient's norm, which is infinite if that made ZeRO skip the step."""
    engine.step()
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else torch.inf


def stop_engine(engine: Any, optimizer: torch.optim.AdamW) -> None:
    """Free the optimizer's memory. The parameters stay, partitioned under ZeRO-3."""
    engine.empty_partition_cache()  # ZeRO-3 keeps what the last evaluation gathered
    engine.destroy()
    engine.module.zero_grad()
    optimizer.state.clear()


def full_fp32_param(engine: Any, parameter: nn.Parameter) -> Tensor:
    """Under ZeRO every rank must call this, as it must `full_optimizer_state`."""
    if engine.zero_optimization_stage() == 0:
        return parameter
    from deepspeed.utils import safe_get_full_fp32_param

    return safe_get_full_fp32_param(parameter)


def link_optimizer_state(engine: Any) -> None:
    """Needed before moments are read or set. By themselves, stages 1 and 2 link only the first group's."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()


def full_optimizer_state(
    engine: Any, optimizer: torch.optim.Optimizer, parameter: nn.Parameter, name: str
) -> Tensor:
    if engine.zero_optimization_stage() == 0:
        return optimizer.state[parameter][name]
    from deepspeed.utils import safe_get_full_optimizer_state

    return safe_get_full_optimizer_state(parameter, name)


def count_updates(
    engine: Any, optimizer: torch.optim.Optimizer, parameters: Iterable[nn.Parameter]
) -> list[int]:
    """Adam's count of steps. ZeRO updates flat buffers, and so all parameters alike."""
    counts = {id(key): state["step"] for key, state in optimizer.state.items() if state}
    if engine.zero_optimization_stage():
        count = int(next(iter(counts.values()), 0))
        return [count for _ in parameters]
    return [int(counts.get(id(parameter), 0)) for parameter in parameters]


def init_optimizer_state(
    engine: Any, optimizer: torch.optim.Optimizer, updates: dict[nn.Parameter, int]
) -> None:
    """Adam makes its state only in its first step, which is too late for filling it in."""
    stage = engine.zero_optimization_stage()
    if stage == 3:
        updates = dict.fromkeys(engine.optimizer.fp32_partitioned_groups_flat, max(updates.values()))
    elif stage:
        updates = dict.fromkeys(engine.optimizer.single_partition_of_fp32_groups, max(updates.values()))
    for tensor, count in updates.items():
        optimizer.state[tensor] = {name: torch.zeros_like(tensor) for name in MOMENTS}
        optimizer.state[tensor]["step"] = torch.tensor(count, dtype=torch.float32, device=tensor.device)
    link_optimizer_state(engine)


def set_optimizer_state(
    engine: Any, optimizer: torch.optim.Optimizer, parameter: nn.Parameter, name: str, whole: Tensor
) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

    stage = engine.zero_optimization_stage()
    if stage == 0:
        optimizer.state[parameter][name].copy_(whole)
    elif stage < 3:
        safe_set_full_optimizer_state(parameter, whole, name)
    else:
        # DeepSpeed's setter of whole tensors fails where the ranks do not divide the size.
        ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
        shares = F.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)
        safe_set_local_optimizer_state(parameter, shares[rank], name)
