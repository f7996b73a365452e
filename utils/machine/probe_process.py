"""Runs the probe in a child process, and gets a report out of it whether it ends, crashes or hangs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from pathlib import Path

from utils.machine.report import REPORT_MARK, MatmulShape, Report

PROBE_COMMAND = (
    sys.executable,
    "-P",  # Keeps the user's working folder off the module path.
    "-c",
    f"import sys; sys.path.insert(0, {str(Path(__file__).resolve().parents[2])!r}); "
    "from utils.machine.probe import main; main()",
)
PATIENCE_SECONDS = 60.0
_SECONDS_TO_DIE = 5.0


def read_report(output: str) -> Report:
    facts = {}
    for line in output.splitlines():
        if line.startswith(REPORT_MARK):
            with suppress(json.JSONDecodeError):  # A crash can cut a line short.
                facts.update(json.loads(line.removeprefix(REPORT_MARK)))
    for name, value in facts.items():
        facts[name] = tuple(value) if isinstance(value, list) else value
    return Report(**facts)


def _describe_death(status: int, output: str) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    said = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith(REPORT_MARK)]
    return f"the probe {how}" + (f": {said[-1]}" if said else "")


class ProbeProcess:
    """One attempt: the child starts at once, then waits for `submit`."""

    def __init__(self, command: Sequence[str], local_rank: int, changes: Mapping[str, str]) -> None:
        with ExitStack() as stack:
            # A file, since a pipe that nobody reads yet could fill up and stall the child.
            self._output = stack.enter_context(tempfile.TemporaryFile())
            self._child = subprocess.Popen(
                [*command, str(local_rank)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **changes},
                bufsize=0,
            )
            self._files = stack.pop_all()
        assert self._child.stdin is not None
        self._requests = self._files.enter_context(self._child.stdin)

    @property
    def pid(self) -> int:
        return self._child.pid

    def submit(self, matmuls: Sequence[MatmulShape], dtype: str) -> None:
        request = {"dtype": dtype, "matmuls": [astuple(matmul) for matmul in matmuls]}
        with suppress(BrokenPipeError):  # The child has failed already, and its report says how.
            self._requests.write(json.dumps(request).encode() + b"\n")

    def report(self, patience_seconds: float) -> Report:
        """Wait as long as the child makes progress. It is gone, and its memory free, on return."""
        try:
            while True:
                before = read_report(self._read())
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(patience_seconds)
                status = self._child.poll()
                output = self._read()
                report = read_report(output)
                if report.passed or report.error:
                    return report
                if status is not None:
                    return replace(report, error=_describe_death(status, output))
                if report == before:
                    return replace(report, error=f"the probe hung: no answer in {patience_seconds:g} seconds")
        finally:
            self.close()

    def close(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # A process stuck in the driver cannot even be killed.
            self._child.wait(_SECONDS_TO_DIE)
        self._files.close()

    def _read(self) -> str:
        # pread leaves alone the file position, which the child shares.
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
