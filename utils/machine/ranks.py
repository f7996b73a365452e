"""This process's place among the ranks, as its launcher describes it: torchrun, deepspeed, mpirun or srun."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from utils.errors import UserError

# Below the ports that Linux hands out by itself, and below torchrun's 29400 and 29500.
_PORTS = range(15000, 29000)
# From here up, Slurm's step ids mean a batch script, the shell of salloc or a login.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_OPEN_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # srun and mpirun may show each task only its own GPUs, this many. Other launchers show it all of them.
    gpus_per_task: int | None = None
    # The address and port of rank 0, where the launcher does not export them.
    master: tuple[str, int] | None = None

    @classmethod
    def from_environment(cls) -> "Ranks":
        """The innermost launcher decides: torchrun can run under mpirun, and either under srun."""
        env = os.environ
        task = _from_open_mpi(env) or _from_slurm(env)
        if task and "RANK" not in env:
            return replace(task, master=_master(env, task)) if task.world_size > 1 else task
        ranks = _from_torch_variables(env)
        # A script may have copied the task's numbers into torch's variables.
        if task and (task.rank, task.world_size) == (ranks.rank, ranks.world_size):
            return replace(ranks, gpus_per_task=task.gpus_per_task)
        return ranks

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def has_own_gpus(self, visible: int) -> bool:
        """Whether the other ranks of this node have other GPUs than the ones that this one sees."""
        return visible == self.gpus_per_task


def gpu_index(local_rank: int, visible: int) -> int:
    """A task that sees only its own GPUs counts them from 0, whatever its local rank."""
    return local_rank % visible


def _from_torch_variables(env: Mapping[str, str]) -> Ranks:
    world_size, local_rank = int(env.get("WORLD_SIZE", "1")), int(env.get("LOCAL_RANK", "0"))
    if world_size > 1 and "RANK" not in env:
        raise UserError(
            f"WORLD_SIZE is {world_size}, but no launcher has given this process a rank.",
            "Start it with srun, mpirun, torchrun or deepspeed, or unset WORLD_SIZE to train alone.",
        )
    # torchrun says LOCAL_WORLD_SIZE and deepspeed LOCAL_SIZE. Without either, assume the fewest possible.
    local_world_size = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or local_rank + 1)
    return Ranks(int(env.get("RANK", "0")), world_size, local_rank, local_world_size)


def _from_open_mpi(env: Mapping[str, str]) -> Ranks | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size, local_rank = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK"))
    local_size = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", local_rank + 1))
    return Ranks(rank, size, local_rank, local_size, gpus_per_task=1)


def _from_slurm(env: Mapping[str, str]) -> Ranks | None:
    """Only a step, which srun starts, has several tasks. A batch script's SLURM_NTASKS is what it may use."""
    in_a_step = {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"} & env.keys() and "SLURM_PROCID" in env
    if not in_a_step or not 0 <= int(env.get("SLURM_STEP_ID", "0")) < _FIRST_SPECIAL_STEP:
        return None
    if "SLURM_PTY_PORT" in env and _descends_from_a_terminal():
        return None  # the shell of `srun --pty`, whose other tasks run nothing
    rank, local_rank = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", "0"))
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
    listed = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    # 2(x3),1 is two tasks on each of three nodes, and one on a fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    on_nodes = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    local_size = dict(enumerate(on_nodes)).get(int(env.get("SLURM_NODEID", "0")), local_rank + 1)
    gpus = re.search(r"\d+$", env.get("SLURM_GPUS_PER_TASK", ""))  # 2, or a100:2
    return Ranks(rank, size, local_rank, min(local_size, size), int(gpus[0]) if gpus else 1)


def _descends_from_a_terminal() -> bool:
    """The variables of `srun --pty` also reach the tasks of an srun typed into it. Its terminal does not."""
    import psutil

    for process in (psutil.Process(), *psutil.Process().parents()):
        with suppress(psutil.Error):
            if process.terminal():
                return True
    return False


def _first_host(node_list: str) -> str:
    """Of a list in Slurm's notation: gpu-[03-05,09],other begins with gpu-03."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _master(env: Mapping[str, str], task: Ranks) -> tuple[str, int]:
    """Every task must reach the same answer alone, and two jobs on one node should get different ports."""
    if "OMPI_COMM_WORLD_RANK" in env:
        # Under mpirun, Slurm's step is that of Open MPI's daemons, and leaves out mpirun's own node.
        nodes, job = env.get("SLURM_JOB_NODELIST", ""), [env.get(name) for name in _OPEN_MPI_JOB]
    else:
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
        job = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    on_one_node = task.local_world_size == task.world_size
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if on_one_node else _first_host(nodes))
    if not address:
        raise UserError(
            f"These {task.world_size} ranks are on several nodes, and do not know which node has rank 0.",
            "Set MASTER_ADDR to its name for every rank, as in `mpirun -x MASTER_ADDR=node-a`.",
        )
    return address, int(env.get("MASTER_PORT") or _PORTS[zlib.crc32(repr(job).encode()) % len(_PORTS)])
