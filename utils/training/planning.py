"""Put the model's size, the data and the machine's readings together into a memory plan."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from utils.cpu.prepack import prepacking_serves
from utils.data.batching.micro_batches import plan_micro_batches
from utils.data.batching.prefixes import step_prefixes
from utils.data.batching.steps import count_steps, training_steps
from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.errors import UserError
from utils.machine import memory
from utils.machine.memory_plan import (
    GIB,
    MemoryPlan,
    ModelSize,
    Workload,
    make_plan,
    predict,
    prepack_if_roomy,
)
from utils.settings import Settings
from utils.training.distributed import Communicator

_STEPS_SAMPLED = 2000
_EXAMPLES_SORTED = 4096


@dataclass(frozen=True)
class Planning:
    size: ModelSize
    work: Workload
    plan: MemoryPlan
    limit_bytes: int
    without_sharing: "Planning | None" = None  # for a model that fails the start-up comparison of sharing

    @property
    def predicted_bytes(self) -> int:
        return predict(self.size, self.work, self.plan)[0]

    def describe(self) -> str:
        plan = self.plan
        return (
            f"Memory: about {self.predicted_bytes / GIB:.1f} of {self.limit_bytes / GIB:.1f} GiB; "
            f"up to {plan.tokens:,} tokens a micro-batch; "
            f"gradient checkpointing on {plan.checkpointed_blocks} of {self.size.blocks} blocks; "
            f"ZeRO stage {plan.zero_stage}{' with offload' if plan.offload else ''}"
        )


def _may_prepack(settings: Settings, dtype: torch.dtype, comm: Communicator) -> bool:
    # Several ranks would each write to the stored weights, when DeepSpeed broadcasts them.
    alone_on_cpu = comm.device.type == "cpu" and comm.ranks.world_size == 1
    return alone_on_cpu and settings.zero_stage < 3 and not settings.compile and prepacking_serves(dtype)


def _workloads(
    settings: Settings, examples: Examples, dtype: torch.dtype, comm: Communicator
) -> tuple[Workload, Workload]:
    """As it is with shared prefixes computed once, and without that."""
    lengths, ranks, device = examples.lengths, comm.ranks.world_size, comm.device.type
    longest, per_step = int(lengths.max()), settings.examples_per_step(ranks)
    steps = count_steps(len(lengths), per_step, settings.num_train_epochs, settings.max_steps)
    sample = [
        s.examples for s in training_steps(len(lengths), per_step, min(steps, _STEPS_SAMPLED), settings.seed)
    ]
    plain = Workload(
        device=device,
        value_bytes=dtype.itemsize,
        ranks=ranks,
        longest=longest,
        typical=int(np.average(lengths, weights=lengths)),
        step_tokens=max(int(lengths[step].sum()) for step in sample) // ranks + longest * (ranks > 1),
        process_bytes=comm.all_reduce_max(memory.resident_bytes()),
        budget_is_given=bool(settings.max_tokens_per_micro_batch),
    )
    trees = [
        step_prefixes(examples, step, True, device) for step in sample[: max(1, _EXAMPLES_SORTED // per_step)]
    ]
    sharing = replace(plain, shared=float(np.mean([tree.saving for tree in trees])))
    if sharing.room_to_share(1):
        whole = (plan_micro_batches(tree, ranks, int(tree.lengths.sum()), packed=True) for tree in trees)
        most = max(sum(group.computed_tokens for group in of_rank) for step in whole for of_rank in step)
        sharing = replace(sharing, step_tokens=min(plain.step_tokens, max(longest, most + most // 8)))
    return sharing, plain


def plan_memory(
    settings: Settings,
    size: ModelSize,
    data: PreparedData,
    dtype: torch.dtype,
    comm: Communicator,
    earlier: MemoryPlan | None = None,
) -> Planning:
    """Every rank plans for the rank that has least, and so arrives at the same plan.

    The `earlier` plan, that of a run which is being resumed, stands while it fits.
    """
    sharing, plain = _workloads(settings, data.train, dtype, comm)
    host_limit = memory.free_host_bytes() // comm.ranks.local_world_size + memory.resident_bytes()
    limit = memory.free_gpu_bytes(comm.device) if plain.device == "cuda" else host_limit
    if settings.memory_limit_gb:
        limit = min(limit, int(settings.memory_limit_gb * GIB))
        if plain.device == "cuda":
            memory.cap_gpu_memory(comm.device, limit)
    limit, host_limit = comm.all_reduce_min(limit), comm.all_reduce_min(host_limit)
    may_prepack = _may_prepack(settings, dtype, comm)

    def plan_for(work: Workload) -> Planning:
        if earlier:
            on_device, on_host = predict(size, work, earlier)
            if on_device <= limit and on_host <= host_limit and (may_prepack or not earlier.prepacked):
                return Planning(size, work, earlier, limit)
        plan = make_plan(size, work, settings, limit, host_limit)
        return Planning(
            size, work, prepack_if_roomy(size, work, settings, plan, limit) if may_prepack else plan, limit
        )

    planning = plan_for(sharing)
    with suppress(UserError):  # the first plan's budget holds in any case
        other = plan_for(plain)
        # By the time that it is needed, only the micro-batches can still change.
        if replace(other.plan, tokens=0, checkpointed_blocks=0) == replace(
            planning.plan, tokens=0, checkpointed_blocks=0
        ):
            return replace(planning, without_sharing=other)
    return planning
