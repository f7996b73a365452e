"""The DeepSpeed engine and its optimizer's state. What DeepSpeed does not document is touched only here."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from lora import gathered, is_partitioned, make_model_gradient_checkpointing_compatible
from utils.errors import Fp16Overflow, UserError
from utils.machine.memory_plan import MemoryPlan
from utils.model.blocks import find_blocks
from utils.model.transforms.base import Placement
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


def _partition(config: Config, parameter: nn.Parameter) -> None:
    """Leaves this rank only its share of the parameter, in the same dtype."""
    import_deepspeed().zero.Init(
        module=nn.ParameterList([parameter]), config_dict_or_path=config, mem_efficient_linear=False
    )


def placement_for(plan: MemoryPlan, config: Config, dtype: torch.dtype, device: torch.device) -> Placement:
    room = plan.gathered_bytes

    def partition(parameter: nn.Parameter) -> None:
        nonlocal room
        if parameter.requires_grad or parameter.nbytes > room:
            _partition(config, parameter)
        else:
            room -= parameter.nbytes

    return Placement(
        dtype,
        device,
        partition if plan.zero_stage == 3 else None,
        plan.prepacked,
        plan.host_embeddings,
        trainable_dtype=dtype if plan.zero_stage else torch.float32,
    )


@contextmanager
def _hiding_whole_frozen(module: nn.Module) -> Iterator[None]:
    """They become plain attributes, which DeepSpeed does not move, cast, broadcast or partition."""
    hidden = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if not (parameter.requires_grad or is_partitioned(parameter))
    ]
    for owner, name, parameter in hidden:
        owner._parameters[name], vars(owner)[name] = None, parameter
    try:
        yield
    finally:
        for owner, name, _ in hidden:
            owner._parameters[name] = vars(owner).pop(name)


def make_optimizer(groups: Sequence[ParameterGroup]) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        [{"params": g.parameters, "lr": g.learning_rate, "weight_decay": g.weight_decay} for g in groups],
        betas=(0.9, 0.95),
        fused=True,
    )


@contextmanager
def running_engine(module: nn.Module, optimizer: torch.optim.AdamW | None, config: Config) -> Iterator[Any]:
    """At its end the optimizer's memory is freed. The parameters stay, partitioned under ZeRO-3."""
    deepspeed, stage = import_deepspeed(), config["zero_optimization"]["stage"]
    # ZeRO-3 then gathers a block at once. That spares most of its hooks, and a block's layers count on it
    # when they read each other's parameters.
    deepspeed.utils.set_z3_leaf_modules(module, list({type(block) for block in find_blocks(module)[1]}))
    is_on_one_device = len({parameter.device for parameter in module.parameters()}) == 1
    with ExitStack() as hiding:
        if stage == 3:
            # It releases a block on seeing its input's gradient, and too early if that input needs none.
            make_model_gradient_checkpointing_compatible(module.get_submodule("model"))
        hiding.enter_context(_hiding_whole_frozen(module))
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        # They stay hidden from ZeRO-3's hooks, and where a table on the host would give the model's device.
        if stage < 3 and is_on_one_device:
            hiding.close()
        if optimizer and stage == 0:
            # The step reduces once its micro-batches are done, so that a rank can redo them on its own.
            engine.enable_backward_allreduce = False
            engine.zero_grad = optimizer.zero_grad  # its own walks every module, at every step
        elif optimizer and stage < 3:
            engine.optimizer.check_grad_overflow = True  # else it would apply a bf16 gradient that is NaN
        try:
            yield engine
        except Fp16Overflow:  # the run may start again. After other errors, the ranks may be out of step
            _stop(engine, optimizer)
            raise
        _stop(engine, optimizer)


def _stop(engine: Any, optimizer: torch.optim.AdamW | None) -> None:
    engine.empty_partition_cache()  # ZeRO-3 keeps what the last evaluation gathered
    engine.destroy()
    engine.module.zero_grad()
    if optimizer:
        optimizer.state.clear()


def step_engine(engine: Any, loss_scale: float) -> float:
    """Step under ZeRO. Returns the gradient's norm, which is infinite if that made ZeRO skip the step."""
    engine.optimizer.loss_scale = loss_scale  # for the step alone, or it would scale the loss once more
    engine.step()
    engine.optimizer.loss_scale = 1.0
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else torch.inf


def _own_share(whole: Tensor) -> Tensor:
    """DeepSpeed's setters of whole tensors fail at stage 3 where the ranks do not divide the size."""
    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    return F.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)[rank]


@torch.no_grad()
def set_weight(engine: Any, parameter: Any, whole: Tensor) -> None:
    """Both the parameter and its fp32 master. Every rank calls this."""
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

    with gathered([parameter], modify=True):
        parameter.copy_(whole)
    if is_partitioned(parameter):
        safe_set_local_fp32_param(parameter, _own_share(whole))
    elif engine.zero_optimization_stage():
        safe_set_full_fp32_param(parameter, whole)


@torch.no_grad()
def take_master_weights(engine: Any, parameters: Iterable[Any], offload: bool) -> None:
    """Once training is over, 16-bit parameters become their fp32 masters, still divided among the ranks."""
    from deepspeed.utils import safe_get_local_fp32_param

    zero = {"stage": 3} | ({"offload_param": {"device": "cpu"}} if offload else {})
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine.empty_partition_cache()
    for parameter in (p for p in parameters if p.dtype != torch.float32):
        if is_partitioned(parameter):
            parameter.ds_tensor.data = safe_get_local_fp32_param(parameter).to(parameter.ds_tensor.device)
            parameter.data = parameter.data.float()
        else:
            parameter.data = full_fp32_param(engine, parameter)
            _partition(config, parameter)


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
        safe_set_local_optimizer_state(parameter, _own_share(whole), name)
