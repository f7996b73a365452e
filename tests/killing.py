"""Kills runs of main.py at seeded moments, and starts each again. Forking spares each run its imports.

Usage: python -m tests.killing FOLDER COUNT FLAGS...
"""

import json
import os
import random
import signal
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import deepspeed  # noqa: F401
import matplotlib.figure  # noqa: F401

import main
import utils.run  # noqa: F401
from utils.console import run_and_explain
from utils.training.trainer import Trainer

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}
PHASES = ("checkpoint", "training", "model", "moving in")


def watch(output, note):
    """Calls `note(phase)` before each micro-batch, and each time that Python touches the output folder."""

    def audit(event, arguments):
        if event in FILE_EVENTS and str(output) in (paths := str(arguments[:2])):
            if "checkpoints/" in paths:
                note("checkpoint")
            elif "-model" in paths:
                note(
                    "moving in" if paths.count("unfinished-model") == 1 and event == "os.rename" else "model"
                )

    backward = Trainer.backward
    patch.object(Trainer, "backward", lambda *given: note("training") or backward(*given)).start()
    sys.addaudithook(audit)


def run(flags, output, moment=None, delay=0.0):
    """Returns the exit code, and the phase of each moment that the run reached."""
    log = output.with_suffix(".moments")
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text().splitlines()
    code = 1
    try:
        moments, seen = log.open("w", buffering=1), []
        os.dup2(os.open(output.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)

        def note(phase):
            print(phase, file=moments)
            seen.append(phase)
            if len(seen) - 1 == moment:
                kill = os.kill, (os.getpid(), signal.SIGKILL)
                threading.Timer(delay, *kill).start() if delay else kill[0](*kill[1])

        watch(output, note)
        sys.argv = ["main.py", *flags, "--output_dir", str(output)]
        run_and_explain(main.main)
        code = 0
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def kill_and_resume(folder, count, flags):
    code, phases = run(flags, folder / "whole")
    assert code == 0, (folder / "whole.log").read_text()
    rng = random.Random(6)
    for number in range(count):
        phase, output = PHASES[number % len(PHASES)], folder / f"killed-{number}"
        moment = rng.choice([index for index, name in enumerate(phases) if name == phase])
        # A delay lands the kill inside a write or a kernel, where there is no event.
        delay = rng.choice([0, rng.uniform(0, 0.003)]) if phase != "moving in" else 0
        killed = run(flags, output, moment, delay)[0]
        complete = [int(path.name[5:]) for path in output.glob("checkpoints/step-??????")]
        metrics = (output / "metrics.jsonl").read_text()
        yield {
            "output": str(output),
            "phase": phase,
            "killed": killed,
            "steps_logged": metrics.count('"tokens"'),
            "newest_checkpoint": max(complete, default=None),
            "again": run(flags, output)[0],
        }


if __name__ == "__main__":
    print(json.dumps(list(kill_and_resume(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))))
