"""The variables that each launcher gives a task."""

SBATCH = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NODELIST": "gpu-[03-05,09],big1",
    "SLURM_NTASKS": "7",
    "SLURM_TASKS_PER_NODE": "2(x3),1",
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
}


def srun(rank, size, local_rank, per_node, node=0, nodes="gpu-[04-05,09],big1"):
    names = (
        "PROCID",
        "STEP_NUM_TASKS",
        "LOCALID",
        "STEP_TASKS_PER_NODE",
        "NODEID",
        "STEP_NODELIST",
        "STEP_ID",
    )
    values = (rank, size, local_rank, per_node, node, nodes, 0)
    return SBATCH | {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def mpirun(*values):
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in zip(names, values, strict=True)}


def torchrun(*values):
    return dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, values), strict=True))
