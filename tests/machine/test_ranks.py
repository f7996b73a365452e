"""Ranks under srun and mpirun, from the variables that those set."""

import os
from dataclasses import astuple

import pytest
import torch

from tests.machine.launchers import SBATCH, mpirun, srun, torchrun
from utils.errors import UserError
from utils.machine.ranks import Ranks, gpu_index
from utils.training import distributed


def ranks_in(variables):
    os.environ.clear()  # conftest.py restores it
    os.environ.update(variables)
    return Ranks.from_environment()


@pytest.mark.parametrize(
    ("variables", "place", "address"),
    [
        (SBATCH, (0, 1, 0, 1), None),
        (srun(0, 1, 0, "1"), (0, 1, 0, 1), None),
        (srun(0, 7, 0, "2(x3),1") | {"SLURM_STEP_ID": "4294967290"}, (0, 1, 0, 1), None),
        (srun(1, 2, 1, "2"), (1, 2, 1, 2), "127.0.0.1"),
        (srun(5, 7, 1, "2(x3),1", node=2), (5, 7, 1, 2), "gpu-04"),
        (srun(6, 7, 0, "2(x3),1", node=3, nodes="r[1-2]n[07,09]"), (6, 7, 0, 1), "r1n07"),
        (srun(1, 2, 0, "1(x2)", 1, "a,b[1-2]") | {"WORLD_SIZE": "2"}, (1, 2, 0, 1), "a"),
        (srun(1, 2, 0, "1(x2)", 1) | {"MASTER_ADDR": "mine"}, (1, 2, 0, 1), "mine"),
        (mpirun(0, 1, 0, 1), (0, 1, 0, 1), None),
        (mpirun(1, 2, 1, 2), (1, 2, 1, 2), "127.0.0.1"),
        (srun(0, 3, 0, "1(x3)") | mpirun(3, 8, 1, 2), (3, 8, 1, 2), "gpu-03"),
        (srun(1, 2, 0, "1(x2)", 1) | torchrun(11, 16, 3, 8), (11, 16, 3, 8), None),
        (mpirun(0, 1, 0, 1) | torchrun(1, 2, 1, 2), (1, 2, 1, 2), None),
        (srun(3, 4, 3, "4") | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1, 0, 1), None),
    ],
)
def test_the_innermost_launcher_gives_the_place_and_the_address(variables, place, address):
    ranks = ranks_in(variables)
    assert astuple(ranks)[:4] == place and (ranks.master and ranks.master[0]) == address


def test_tasks_agree_on_a_port_that_other_jobs_do_not_get():
    def port(variables):
        return ranks_in(variables).master[1]

    first, second = srun(0, 2, 0, "2"), srun(1, 2, 1, "2")
    others = [first | {"SLURM_STEP_ID": "1"}, first | {"SLURM_JOB_ID": "4243"}]
    others += [mpirun(0, 2, 0, 2) | {"PMIX_NAMESPACE": f"prterun-a-{pid}@1"} for pid in (7, 8)]
    assert port(first) == port(second) and len({port(first), *map(port, others)}) == 5
    assert port(first | {"MASTER_PORT": "1234"}) == 1234


@pytest.mark.parametrize(("in_the_shell", "size"), [(True, 1), (False, 4)])
def test_an_interactive_shell_is_one_rank_but_an_srun_typed_into_it_is_not(in_the_shell, size, monkeypatch):
    monkeypatch.setattr("psutil.Process.terminal", lambda self: "/dev/pts/0" if in_the_shell else None)
    assert ranks_in(srun(0, 4, 0, "4") | {"SLURM_PTY_PORT": "1"}).world_size == size


@pytest.mark.parametrize(
    ("variables", "cure"), [(mpirun(0, 4, 0, 2), "MASTER_ADDR"), (SBATCH | {"WORLD_SIZE": "8"}, "srun")]
)
def test_ranks_that_could_never_meet_are_refused(variables, cure):
    with pytest.raises(UserError, match=cure):
        ranks_in(variables)


@pytest.mark.parametrize(
    ("variables", "visible", "own"),
    [
        (srun(3, 4, 3, "4"), 1, True),
        (srun(3, 4, 3, "4"), 2, False),
        (srun(3, 4, 3, "4") | {"SLURM_GPUS_PER_TASK": "a100:2"}, 2, True),
        (srun(3, 4, 3, "4") | torchrun(3, 4, 3, 4), 1, True),
        (srun(0, 1, 0, "1") | torchrun(3, 4, 3, 4), 1, False),
    ],
)
def test_whether_a_task_has_gpus_of_its_own(variables, visible, own):
    assert ranks_in(variables).has_own_gpus(visible) == own


def test_deepspeed_is_given_the_gpu_that_the_task_sees():
    from deepspeed import DeepSpeedEngine

    ranks = ranks_in(mpirun(3, 4, 3, 4))
    distributed._export(ranks, torch.device("cuda", gpu_index(ranks.local_rank, visible=1)))
    engine = type("Engine", (), {})()
    DeepSpeedEngine._configure_with_arguments(engine, None, None)
    assert engine.local_rank == 0  # the index that it gives to set_device
