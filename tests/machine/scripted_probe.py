"""A child that speaks the probe's protocol without torch, and has the fault that its argument names."""

import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from tests.machine.reports import FOUNDING_ERROR, HEALTHY, MIXED, NOT_SUPPORTED
from utils.machine.report import REPORT_MARK

ROOT = Path(__file__).parents[2]


def python(code):
    """The command that runs `code` with the project importable."""
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}"]


def scripted(fault):
    return python(f"from tests.machine.scripted_probe import main; main({fault!r})")


def say(**facts):
    print(REPORT_MARK + json.dumps(facts), flush=True)


def main(fault):
    if fault == "exit at once":
        sys.exit("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4")
    print("a library's warning")
    say(**asdict(HEALTHY) | {"stage": "start"})
    request = json.loads(sys.stdin.readline())
    dtype = "bf16" if request["dtype"] == "auto" else request["dtype"]
    say(stage="matmuls", dtype=dtype, matmul=str(request["matmuls"]))
    uses_lt = os.environ.get("DISABLE_ADDMM_CUDA_LT") != "1"
    uses_toolkit = "toolkit" in os.environ.get("LD_LIBRARY_PATH", "")
    if fault == "hang":
        signal.pause()
    if fault == "crash" or (fault == "crash in Lt" and uses_lt):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "vGPU" and any("True" in value for name, value in os.environ.items() if "ALLOC_CONF" in name):
        say(error=NOT_SUPPORTED)
    elif fault == "toolkit" and uses_toolkit:
        say(error=FOUNDING_ERROR, libraries=MIXED)
    elif fault in ("always", dtype) or (fault == "Lt" and uses_lt):
        say(error=FOUNDING_ERROR)
    else:
        say(stage="passed")
