"""Put the model's size, the data and the machine's readings together into a memory plan."""

from dataclasses import dataclass

import numpy as np
import torch

from utils.cpu.prepack import prepacking_serves
from utils.data.batching.steps import training_steps
from utils.data.prepare import PreparedData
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


@dataclass(frozen=True)
class Planning:
    size: ModelSize
    work: Workload
    plan: MemoryPlan
    limit_bytes: int

    @property
    def predicted_bytes(self) -> int:
        return predict(self.size, self.work, self.plan)[0]

    def describe(self) -> str:
        plan = self.plan
        return (
            f"Memory: about {self.predicted_bytes / GIB:.1f} of {self.limit_bytes / GIB:.1f} GiB; "
            f"up to {plan.tokens:,} tokens a micro-batch; "
            f"{plan.checkpointed_blocks} of {self.size.blocks} blocks recomputed; "
            f"ZeRO stage {plan.zero_stage}{' with offload' if plan.offload else ''}"
        )


def _may_prepack(settings: Settings, dtype: torch.dtype, comm: Communicator) -> bool:
    # Several ranks would each write to the stored weights, when DeepSpeed broadcasts them.
    alone_on_cpu = comm.device.type == "cpu" and comm.ranks.world_size == 1
    return alone_on_cpu and settings.zero_stage < 3 and not settings.compile and prepacking_serves(dtype)


def plan_memory(
    settings: Settings,
    size: ModelSize,
    data: PreparedData,
    steps: int,
    dtype: torch.dtype,
    comm: Communicator,
    earlier: MemoryPlan | None = None,
) -> Planning:
    """Every rank plans for the rank that has least, and so arrives at the same plan.

    The `earlier` plan, that of a run which is being resumed, stands while it fits.
    """
    lengths, ranks = data.train.lengths, comm.ranks
    longest = int(lengths.max())
    sample = training_steps(
        len(lengths), settings.examples_per_step(ranks.world_size), min(steps, _STEPS_SAMPLED), settings.seed
    )
    largest_step = max(int(lengths[step.examples].sum()) for step in sample)
    resident = memory.resident_bytes()
    work = Workload(
        device=comm.device.type,
        value_bytes=dtype.itemsize,
        ranks=ranks.world_size,
        longest=longest,
        typical=int(np.average(lengths, weights=lengths)),
        step_tokens=largest_step // ranks.world_size + longest * (ranks.world_size > 1),
        process_bytes=comm.all_reduce_max(resident),
    )
    host_limit = memory.free_host_bytes() // ranks.local_world_size + resident
    limit = memory.free_gpu_bytes(comm.device) if work.device == "cuda" else host_limit
    if settings.memory_limit_gb:
        limit = min(limit, int(settings.memory_limit_gb * GIB))
        if work.device == "cuda":
            memory.cap_gpu_memory(comm.device, limit)
    limit, host_limit = comm.all_reduce_min(limit), comm.all_reduce_min(host_limit)
    may_prepack = _may_prepack(settings, dtype, comm)
    if earlier:
        on_device, on_host = predict(size, work, earlier)
        if on_device <= limit and on_host <= host_limit and (may_prepack or not earlier.prepacked):
            return Planning(size, work, earlier, limit)
    plan = make_plan(size, work, settings, limit, host_limit)
    if may_prepack:
        plan = prepack_if_roomy(size, work, settings, plan, limit)
    return Planning(size, work, plan, limit)
