"""A script between `train` and the trainer. It stops the run, with a checkpoint, on SIGTERM or if the caller
dies, as a notebook's kernel does when it is restarted.

    supervisor.py CALLER_PID SCRATCH_FOLDER COMMAND...
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.05


def _stop(trainer: subprocess.Popen[bytes]) -> None:
    """DeepSpeed's launcher would give its ranks only 30 seconds to save, so they are signalled directly."""
    with suppress(psutil.Error):  # one of them has just ended
        ranks = []
        for process in psutil.Process(trainer.pid).children():
            with suppress(psutil.Error):
                if any(word.startswith("--local_rank=") for word in process.cmdline()):
                    ranks.append(process)
        for process in ranks or [psutil.Process(trainer.pid)]:
            process.terminate()


def supervise(caller: int, scratch: str, command: list[str]) -> int:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    trainer = subprocess.Popen(command)
    while trainer.poll() is None and not signals and os.getppid() == caller:
        time.sleep(_POLL_SECONDS)
    if trainer.poll() is None:
        _stop(trainer)
    status = trainer.wait()
    if os.getppid() != caller:
        shutil.rmtree(scratch, ignore_errors=True)
    return status


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
