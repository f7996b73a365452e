"""Ways to run the product: in this process, through its command line, or many runs in one launch."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from utils import run
from utils.machine.device_check import Device
from utils.machine.ranks import Ranks
from utils.settings import parse_settings
from utils.training.distributed import join_team

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_open_for_good = ExitStack()


@cache
def team():
    """DeepSpeed remembers the first process group that it sees, so all runs in a process share one."""
    device = torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu")
    return _open_for_good.enter_context(join_team(Ranks.from_environment(), device))


class _NoProbe:
    def submit(self, products):
        pass


def train_here(*flags):
    """Everything that main.py does after its checks of the machine. Returns the summary."""
    settings = parse_settings(["--dtype", "fp32", *map(str, flags)])
    with patch.object(run, "join_team", lambda *_: nullcontext(team())):
        run.fine_tune(
            run.prepare(settings, _NoProbe()), Device(DEVICE, 0, "test", settings.dtype), team().ranks
        )
    summary = settings.output_dir / "summary.json"
    return json.loads(summary.read_text()) if team().ranks.is_first and summary.exists() else None


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launcher(name, ranks=1):
    port = f"--master_port={free_port()}"
    return {
        "python": [],
        "torchrun": [
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={ranks}",
            "--master_addr=127.0.0.1",
            port,
        ],
        "deepspeed": [
            "-m",
            "deepspeed.launcher.runner",
            f"--num_gpus={ranks}",
            "--master_addr=127.0.0.1",
            port,
        ],
    }[name]


def command(*arguments, gpu=False, env=None):
    inherited = {k: v for k, v in os.environ.items() if k not in ("LOCAL_RANK", "DS_ACCELERATOR")}
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=inherited | hidden | (env or {}),
        capture_output=True,
        text=True,
        timeout=500,
    )


def train_on_two_ranks(runs, scratch):
    """Each of `runs` is a list of flags."""
    (scratch / "runs.json").write_text(json.dumps([list(map(str, flags)) for flags in runs]))
    done = command(*launcher("torchrun", 2), "-m", "tests.runs", scratch / "runs.json")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


if __name__ == "__main__":
    for flags in json.loads(Path(sys.argv[1]).read_text()):
        print(flags, flush=True)
        train_here(*flags)
