"""Real ranks on loopback, under the variables of srun and mpirun."""

import sys
from contextlib import ExitStack

import pytest

from tests.machine.launchers import mpirun, srun
from tests.runs import ROOT, free_port, logged, started, train_here


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_two_tasks_train_one_model(launcher, flags, tmp_path):
    more = ["--dtype", "fp32", "--lora_dim", 4, "--max_steps", 2, "--per_device_train_batch_size"]
    job = str(free_port())  # any number that another run of this test does not have
    with ExitStack() as stack:
        tasks = []
        for rank in (0, 1):
            env = srun(rank, 2, rank, "2") if launcher == "srun" else mpirun(rank, 2, rank, 2)
            env |= {"SLURM_JOB_ID": job} if launcher == "srun" else {"PMIX_NAMESPACE": job}
            words = [sys.executable, ROOT / "main.py", *flags, *more, 2]
            tasks.append(stack.enter_context(started(*words, env=env)))
        outputs = [task.communicate(timeout=400)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0], outputs
    assert "Device: 2 x" in outputs[0] and "Device:" not in outputs[1]
    train_here(*flags, *more, 4, "--output_dir", tmp_path / "alone")
    assert logged(tmp_path / "out", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"), rel=1e-5)
