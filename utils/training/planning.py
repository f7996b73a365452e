"""Put the model's size, the data and the machine's readings together into a memory plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from utils.cpu.prepack import prepacking_serves
from utils.data.prepare import PreparedData
from utils.machine import memory
from utils.machine.memory_plan import MemoryPlan, ModelSize, Path, Workload, largest_batch
from utils.machine.memory_prediction import Peak, predict, working_bytes
from utils.machine.memory_search import PlanSearch
from utils.machine.report import GIB
from utils.model.activations import ActivationMeter
from utils.model.comparison import Room
from utils.model.transforms.pipeline import TransformedModel
from utils.settings import Settings
from utils.training.distributed import Communicator
from utils.training.workload import workloads


@dataclass(frozen=True)
class Planning:
    search: PlanSearch
    plan: MemoryPlan
    work_on: Callable[[Path], Workload]
    is_resumed: bool  # and so is kept while it fits

    @property
    def size(self) -> ModelSize:
        return self.search.size

    @property
    def work(self) -> Workload:
        return self.search.work

    @property
    def limit_bytes(self) -> int:
        return self.search.limit.device

    @cached_property
    def predicted_bytes(self) -> int:
        return predict(self.size, self.work, self.plan).device

    @property
    def room(self) -> Room:
        return Room(
            largest_batch(self.work, self.plan), working_bytes(self.size, self.work, self.plan).device
        )

    def as_loaded(self, path: Path, size: ModelSize) -> "Planning":
        """For the model as the start-up checks find it. By then, only the micro-batches can still change."""
        if (path, size) == (self.work.path, self.size):
            return self
        work = replace(self.work_on(path), process_bytes=self.work.process_bytes)
        search = replace(self.search, size=size, work=work)
        plan = self.plan if self.is_resumed and search.fits(self.plan) else search.within(self.plan)
        if plan is None or not search.fits(plan):
            raise search.refusal(self.plan)
        return replace(self, search=search, plan=plan)

    def describe(self) -> str:
        plan, blocks = self.plan, self.size.blocks
        parts = {
            f"about {self.predicted_bytes / GIB:.1f} of {self.limit_bytes / GIB:.1f} GiB": True,
            f"up to {plan.tokens:,} tokens a micro-batch": True,
            "norms and activations recomputed": plan.recomputes,
            f"gradient checkpointing on {plan.checkpointed_blocks} of {blocks} blocks": True,
            "MLPs in tiles": plan.tiled,
            f"{plan.host_inputs} blocks' inputs on the host": plan.host_inputs,
            "the embeddings on the host": plan.host_embeddings,
            f"ZeRO stage {plan.zero_stage}{' with offload' if plan.offload else ''}": True,
            "one rank has nothing to divide at stage 3": plan.zero_stage < self.search.settings.zero_stage,
            f"{plan.gathered_bytes / GIB:.1f} GiB of frozen weights stay gathered": plan.gathered_bytes,
        }
        return f"Memory: {'; '.join(part for part, applies in parts.items() if applies)}"


def _limits(settings: Settings, comm: Communicator) -> Peak:
    host = memory.free_host_bytes() // comm.ranks.local_world_size + memory.resident_bytes()
    on_gpu = comm.device.type == "cuda"
    device = memory.free_gpu_bytes(comm.device) if on_gpu else host
    if settings.memory_limit_gb:
        device = min(device, int(settings.memory_limit_gb * GIB))
        if on_gpu:
            memory.cap_gpu_memory(comm.device, device)
    return Peak(comm.all_reduce_min(device), comm.all_reduce_min(host))


def _may_prepack(settings: Settings, plan: MemoryPlan, dtype: torch.dtype, device: str) -> bool:
    return device == "cpu" and plan.zero_stage < 3 and not settings.compile and prepacking_serves(dtype)


def plan_memory(
    settings: Settings,
    size: ModelSize,
    meta: TransformedModel,
    data: PreparedData,
    dtype: torch.dtype,
    comm: Communicator,
    earlier: MemoryPlan | None = None,
) -> Planning:
    """Every rank plans for the rank that has least, and so arrives at the same plan.

    The `earlier` plan, that of a run which is being resumed, stands while it fits.
    """
    device = comm.device.type
    meter = ActivationMeter(meta, dtype, device)
    work, work_on = workloads(settings, (data.train, data.eval), meter, dtype, device, comm.ranks.world_size)
    work = replace(work, process_bytes=comm.all_reduce_max(memory.resident_bytes()))
    search = PlanSearch(size, work, settings, _limits(settings, comm))
    if earlier and (_may_prepack(settings, earlier, dtype, device) or not earlier.prepacked):
        peak = predict(size, work, earlier)
        if peak.device <= search.limit.device and peak.host <= search.limit.host:
            return Planning(search, earlier, work_on, is_resumed=True)
    plan = search.best()
    if _may_prepack(settings, plan, dtype, device):
        plan = search.prepacked_if_roomy(plan)
    return Planning(search, plan, work_on, is_resumed=False)
