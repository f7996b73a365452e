"""The process group, and the few collectives that run outside the engine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from utils.machine.ranks import Ranks

# The others wait while one rank writes a large model, which can outlast NCCL's own ten minutes.
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Communicator:
    ranks: Ranks
    device: torch.device

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        if self.ranks.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_max_each(self, values: Sequence[int]) -> list[int]:
        if self.ranks.world_size == 1:
            return list(values)
        tensor = torch.tensor([int(value) for value in values], dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_max(self, value: int) -> int:
        return self.all_reduce_max_each([value])[0]

    def all_reduce_min(self, value: int) -> int:
        return -self.all_reduce_max(-value)

    def all_reduce_any(self, value: bool) -> bool:
        return bool(self.all_reduce_max(int(value)))

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.ranks.world_size > 1:
            dist.broadcast(tensor, source)
        return tensor

    def broadcast_object(self, value: Any, source: int) -> Any:
        box = [value]
        if self.ranks.world_size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value)
        return values


def _export(ranks: Ranks, device: torch.device) -> None:
    """Sets the variables that torch and DeepSpeed read, whichever launcher started this process."""
    os.environ["DS_ACCELERATOR"] = device.type
    # DeepSpeed takes LOCAL_RANK for the GPU's index, which is 0 for every task that sees only its own.
    os.environ["LOCAL_RANK"] = str((device.index or 0) if device.type == "cuda" else ranks.local_rank)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # DeepSpeed asserts that the two are equal
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]
    if ranks.master:
        address, port = ranks.master
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), RANK=str(ranks.rank))
        os.environ.update(WORLD_SIZE=str(ranks.world_size), LOCAL_WORLD_SIZE=str(ranks.local_world_size))


@contextmanager
def init_distributed(ranks: Ranks, device: torch.device) -> Iterator[Communicator]:
    """Started here, because DeepSpeed would look for MPI when no launcher is in use."""
    _export(ranks, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if ranks.world_size == 1:
        # No port, so two runs on one machine cannot collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        # DeepSpeed makes groups of its own, and gives them no timeout.
        vars(dist.distributed_c10d).update(default_pg_timeout=_TIMEOUT, default_pg_nccl_timeout=_TIMEOUT)
        dist.init_process_group(
            backend, timeout=_TIMEOUT, device_id=device if device.type == "cuda" else None
        )
    yield Communicator(ranks, device)
    # Not after a failure: that would wait for ranks that are waiting for this one.
    dist.destroy_process_group()
