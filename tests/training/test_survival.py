"""Real signals, real launchers and a disk that is really full. STEP1_ALL_FAULTS=1 runs them all."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.resuming import RECIPE, all_faults, assert_identical, checkpoints_in, summary_of
from tests.runs import (
    ROOT,
    command,
    free_port,
    launcher,
    logged,
    node_launcher,
    signal_in,
    started,
    train_here,
)
from utils.errors import Stopped

ENDLESS = [*RECIPE, "--max_steps", 10**6, "--print_loss"]


@pytest.mark.parametrize(("count", "stage"), [(4, 0), pytest.param(20, 2, marks=all_faults)])
def test_sigkill_at_seeded_moments_loses_nothing_finished(count, stage, flags, tmp_path):
    done = command(
        "-m", "tests.killing", tmp_path, count, *flags, *RECIPE, "--save_steps", 2, "--zero_stage", stage
    )
    assert done.returncode == 0, done.stderr
    trials = json.loads(done.stdout.splitlines()[-1])
    assert len(trials) == count
    for trial in trials:
        output = Path(trial["output"])
        story = f"{trial}\n{output.with_suffix('.log').read_text()}"
        assert (trial["killed"], trial["again"]) == (-signal.SIGKILL, 0), story
        # Only a checkpoint that was still being written may be missing.
        assert (trial["newest_checkpoint"] or 0) >= trial["steps_logged"] - 2, story
        assert summary_of(output)["resumed_after_step"] == trial["newest_checkpoint"], story
        assert_identical(output, tmp_path / "whole")
        names = [sorted(path.name for path in folder.iterdir()) for folder in (output, tmp_path / "whole")]
        assert names[0] == names[1], story
        assert checkpoints_in(output) == ["finished", "step-000006", "step-000008"], story


def ranks_in_training(process):
    """Waits for the third step."""
    said = ""
    for line in process.stdout:
        said += line
        if line.startswith("step 3/"):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            return [member for member in family if "RANK" in member.environ()] or family
    pytest.fail(said)


def starter(name):
    if name == "recipe":
        return ["bash", ROOT / "training_scripts/opt/single_node/run_1.3b.sh"]
    return [sys.executable, *launcher(name, 2), "main.py"]


@pytest.mark.parametrize(
    ("name", "send", "number"),
    [
        ("deepspeed", os.kill, signal.SIGTERM),
        pytest.param("deepspeed", os.killpg, signal.SIGINT, marks=all_faults),
        pytest.param("torchrun", os.kill, signal.SIGTERM, marks=all_faults),
        pytest.param("torchrun", os.killpg, signal.SIGINT, marks=all_faults),
        pytest.param("recipe", os.kill, signal.SIGTERM, marks=all_faults),
        pytest.param("recipe", os.killpg, signal.SIGINT, marks=all_faults),
        pytest.param("python", os.killpg, signal.SIGINT, marks=all_faults),
    ],
)
def test_a_signal_to_the_launcher_saves_the_last_step(name, send, number, flags, tmp_path):
    out, words = tmp_path / "out", starter(name)
    words += [out] * (name == "recipe") + [*flags, *ENDLESS, "--zero_stage", 3, "--max_seq_len", 64]
    with started(*words, env={"RANKS": "2", "PYTHON": sys.executable}) as process:
        ranks_in_training(process)
        send(process.pid, number)
        said = process.communicate(timeout=120)[0]  # the pipe closes once every rank has ended
    last = len(logged(out, "loss"))
    assert process.returncode != 0 and f"Stopped after step {last} " in said, said
    assert checkpoints_in(out) == [f"step-{last:06}"] and (out / "training_curves.png").exists()


@pytest.mark.parametrize(
    ("name", "victim"), [("torchrun", 1), pytest.param("deepspeed", 0, marks=all_faults)]
)
def test_one_rank_of_two_dying_ends_the_run_which_then_resumes(name, victim, flags, tmp_path, caplog):
    flags += [*ENDLESS, "--save_steps", 2, "--dtype", "fp32"]
    with started(*starter(name), *flags, "--zero_stage", 2, "--per_device_train_batch_size", 2) as process:
        next(rank for rank in ranks_in_training(process) if rank.environ()["RANK"] == str(victim)).kill()
        process.communicate(timeout=120)
    saved = max(int(path.name[5:]) for path in tmp_path.glob("out/checkpoints/step-??????"))
    assert process.returncode != 0 and saved >= len(logged(tmp_path / "out", "loss")) - 2
    with signal_in(saved + 2), pytest.raises(Stopped), caplog.at_level("INFO"):
        train_here(*flags)
    assert f"Resuming after step {saved}," in caplog.text


@all_faults
def test_a_node_whose_peer_dies_ends_by_itself(flags, tmp_path):
    port, run = free_port(), ["main.py", *flags, *ENDLESS, "--zero_stage", 3, "--output_dir"]
    with started(*node_launcher(0, port), *run, tmp_path / "first") as first:
        with started(*node_launcher(1, port), *run, tmp_path / "second"):
            ranks_in_training(first)
        said = first.communicate(timeout=120)[0]
    assert first.returncode != 0 and "Rank 0 lost its connection" in said, said


@all_faults
def test_a_full_disk(flags, tmp_path):
    """The disk fills up in mid-run. Training goes on, saving fails, and with room again the run resumes."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["unshare", "-Urm", "mount", "-t", "tmpfs", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    flags += [*RECIPE, "--num_train_epochs", 10, "--save_steps", 2, "--enable_tensorboard"]
    script = """
        disk=$1; shift; mount -t tmpfs -o size=64m none "$disk"
        set -- "$@" --output_dir "$disk/out" --tensorboard_path "$disk/out"
        "$@" & run=$!
        until [[ -d $disk/out/checkpoints/step-000004 ]]; do kill -0 $run || exit; sleep 0.01; done
        while kill -0 $run; do cat /dev/zero >>"$disk/filler"; sleep 0.001; done 2>/dev/null
        wait $run; echo "exit $?"
        rm "$disk/filler"; "$@" && cp -r "$disk/out" "$disk/../out"
    """
    with started(
        "unshare", "-Urm", "bash", "-c", script, "-", disk, sys.executable, "main.py", *flags
    ) as run:
        said = run.communicate(timeout=300)[0]
    assert run.returncode == 0, said
    for words in ("could not be saved", "No space left", "Saving failed", "exit 1", "Resuming after step"):
        assert words in said, said
    more = ["--output_dir", tmp_path / "whole", "--tensorboard_path", tmp_path / "whole"]
    assert command("main.py", *flags, *more).returncode == 0
    assert_identical(tmp_path / "out", tmp_path / "whole")
