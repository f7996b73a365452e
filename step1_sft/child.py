"""Runs the trainer as a child process: shows its output, passes on an interrupt, and raises its error."""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from step1_sft.command import training_arguments
from step1_sft.errors import RunFailed, UserError

_ERROR_FILE_VARIABLE = "STEP1_SFT_ERROR_FILE"  # utils/console.py writes a UserError's message there
_RESULT_FILE_VARIABLE = "STEP1_SFT_RESULT_FILE"  # an evaluation writes the path of its folder there
_POLL_SECONDS = 0.1
_SECONDS_TO_DIE = 10
_LINES_IN_AN_ERROR = 30


class _Output:
    """Copies the child's log file to our own output. Unlike a pipe, a file still takes lines if we die."""

    def __init__(self, log: IO[bytes]) -> None:
        self._log = log
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> None:
        if text := self._decoder.decode(self._log.read()):
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)

    def copy_until_exit(self, child: subprocess.Popen[bytes]) -> None:
        while child.poll() is None:
            self.copy()
            time.sleep(_POLL_SECONDS)
        self.copy()


def _kill_session(child: subprocess.Popen[bytes]) -> None:
    import psutil

    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == child.pid:
                process.kill()
                members.append(process)
    # Their memory is free only once they have ended. Whoever adopts an orphan may never reap it.
    deadline = time.monotonic() + _SECONDS_TO_DIE
    for process in members:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    child.wait()


def _follow(child: subprocess.Popen[bytes], output: _Output) -> None:
    try:
        output.copy_until_exit(child)
    except BaseException:  # also SystemExit from the caller's own handler of SIGTERM
        child.terminate()
        print("Stopping, with a checkpoint if training has begun. Interrupt again to stop now.", flush=True)
        output.copy_until_exit(child)
        raise
    finally:
        _kill_session(child)


def _failure(status: int, log: Path) -> RunFailed:
    last_lines = log.read_text("utf-8", "replace").splitlines()[-_LINES_IN_AN_ERROR:]
    # An exit status of -9, as the supervisor and DeepSpeed's launcher pass it on.
    if status in (-signal.SIGKILL, 256 - signal.SIGKILL):
        return RunFailed("The run was killed (SIGKILL), most likely because host memory ran out.")
    return RunFailed("\n".join([f"The run ended with exit status {status}. Its last output:", *last_lines]))


def run_child(values: dict[str, Any], ranks: int) -> Path | None:
    """Returns if the run ends well, with its folder if it chose one. None of its processes is ever left."""
    import yaml

    with tempfile.TemporaryDirectory(prefix="step1-sft-") as name:
        config, log, error, result = (
            Path(name, file) for file in ("keywords.yaml", "log", "error", "result")
        )
        # A file, since a command line is public, limited in length, and takes "-x" for a flag.
        config.write_text(yaml.safe_dump(values), "utf-8")
        supervisor = [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))]
        trainer = [sys.executable, *training_arguments(["--config", str(config)], ranks)]
        variables = {_ERROR_FILE_VARIABLE: str(error), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        variables[_RESULT_FILE_VARIABLE] = str(result)
        with log.open("ab") as writing, log.open("rb") as reading:
            child = subprocess.Popen(
                [*supervisor, str(os.getpid()), name, *trainer],
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                env=os.environ | variables,
                # Ctrl-C and Jupyter signal our whole process group, and only we may tell the run to stop.
                start_new_session=True,
            )
            _follow(child, _Output(reading))
        if child.returncode and error.exists():
            raise UserError(error.read_text("utf-8"))
        if child.returncode:
            raise _failure(child.returncode, log)
        return Path(os.fsdecode(result.read_bytes())) if result.exists() else None
