"""Ways to run the product: in this process, through its command line, or many runs in one launch."""

import atexit
import gc
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

from utils import eval_only, run
from utils.console import end_process
from utils.errors import Stopped
from utils.export_checkpoint import export_checkpoint
from utils.machine.device_check import Device
from utils.machine.memory_search import PlanSearch
from utils.machine.ranks import Ranks
from utils.output import curves, folder
from utils.settings.command_line import parse_settings
from utils.settings.export_flags import parse_export
from utils.training.distributed import init_distributed
from utils.training.engine import import_deepspeed
from utils.training.reporting import Reporter
from utils.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WHOLE_IF_IT_FITS = "whole_if_it_fits"  # among the flags, it leaves ZeRO-3 as it is for users
_open_for_good = ExitStack()


@cache
def comm():
    """DeepSpeed remembers the first process group that it sees, so all runs in a process share one."""
    device = torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu")
    return _open_for_good.enter_context(init_distributed(Ranks.from_environment(), device))


def freeze_heap():
    """A run collects garbage several times, and walking the libraries would take longer than the run."""
    gc.collect()
    gc.freeze()


atexit.register(gc.unfreeze)  # or Triton's bindings print that they have leaked


class _NoProbe:
    def submit(self, matmuls):
        pass


@contextmanager
def _partitioning_everything():
    """A tiny model would fit whole, and so ZeRO-3 would leave it that way."""
    with patch.object(PlanSearch, "_may_leave_whole", False):
        yield


def train_here(*flags, **options):
    with nullcontext() if WHOLE_IF_IT_FITS in flags else _partitioning_everything():
        # Below main.py's checks a CPU runs fp16 too, which DeepSpeed would refuse at stage 3.
        comm()
        with patch.object(type(import_deepspeed().get_accelerator()), "is_fp16_supported", lambda _: True):
            freeze_heap()
            return _train_here(*(flag for flag in flags if flag != WHOLE_IF_IT_FITS), **options)


def _train_here(*flags, draw=False, strict=False, auto_dtype="fp32"):
    """Everything that main.py does after its checks of the machine. Returns the summary.

    Unless `strict`, a finished result is replaced without --overwrite_output_dir.
    """
    settings = parse_settings(["--dtype", "fp32", *map(str, flags)])
    if settings.eval_only:
        return _evaluate_here(settings)
    with (
        patch.object(run, "init_distributed", lambda *_: nullcontext(comm())),
        nullcontext() if strict else patch.object(folder, "_refuse_finished"),
        nullcontext() if draw else patch.object(curves, "make_figure"),  # it takes longer than a run
    ):
        device = Device(DEVICE, 0, "test", auto_dtype if settings.dtype == "auto" else settings.dtype)
        run.fine_tune(run.prepare(settings, _NoProbe()), device, comm().ranks)
    summary = settings.output_dir / "summary.json"
    return json.loads(summary.read_text()) if comm().ranks.is_first and summary.exists() else None


def _evaluate_here(settings):
    folder.check_folder(settings)
    with patch.object(eval_only, "init_distributed", lambda *_: nullcontext(comm())):
        device = Device(DEVICE, 0, "test", settings.dtype)
        eval_only.evaluate_model(eval_only.prepare(settings, _NoProbe()), device, comm().ranks)
    summaries = settings.output_dir.glob("evaluation*/summary.json") if comm().ranks.is_first else ()
    newest = max(summaries, key=lambda path: (len(path.parent.name), path), default=None)
    return newest and json.loads(newest.read_text())


def export_here(*arguments):
    checkpoint, settings = parse_export(list(map(str, arguments)))
    with patch.object(curves, "make_figure"):
        export_checkpoint(checkpoint, settings)
    return json.loads((settings.output_dir / "summary.json").read_text())


@contextmanager
def signal_in(step, number=signal.SIGTERM):
    """This process gets a real signal as the first micro-batch of that step begins."""
    start, stepped, backward, at = Reporter.start, Reporter.stepped, Trainer.backward, [1, 0]

    def starting(self):
        at[:] = self.state.step + 1, 0
        start(self)

    def counting(self, record):
        at[:] = record.step + 1, 0
        stepped(self, record)

    def signalling(self, batch, weight, is_last):
        at[1] += weight != 0
        if at == [step, 1]:
            os.kill(os.getpid(), number)
        return backward(self, batch, weight, is_last)

    with (
        patch.multiple(Reporter, start=starting, stepped=counting),
        patch.object(Trainer, "backward", signalling),
    ):
        yield


def stop_in(step, *flags, **options):
    with signal_in(step), pytest.raises(Stopped) as stopped:
        train_here(*flags, **options)
    return stopped.value


def logged(output, key):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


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


def node_launcher(number, port):
    """One of two, with one rank each."""
    where = ["--nnodes=2", f"--node_rank={number}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *where]


def _process_options(gpu, env):
    # Runs in this process export these, and a child would take them for its launcher's.
    exported = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "DS_ACCELERATOR")
    inherited = {k: v for k, v in os.environ.items() if k not in exported}
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return {"cwd": ROOT, "env": inherited | hidden | (env or {}), "text": True}


def command(*arguments, gpu=False, env=None, cwd=ROOT):
    words = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        words, capture_output=True, timeout=500, **_process_options(gpu, env) | {"cwd": cwd}
    )


@contextmanager
def started(*words, env=None):
    """A process on the CPU, with all its output in `stdout`. It and its children end with the block."""
    process = subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **_process_options(False, env),
    )
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def train_on_two_ranks(runs, scratch):
    """Each of `runs` is a list of flags."""
    (scratch / "runs.json").write_text(json.dumps([list(map(str, flags)) for flags in runs]))
    done = command(*launcher("torchrun", 2), "-m", "tests.runs", scratch / "runs.json")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


if __name__ == "__main__":
    for flags in json.loads(Path(sys.argv[1]).read_text()):
        print(flags, flush=True)
        train_here(*flags)
    end_process(0, Ranks.from_environment())


needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def interpret(program):
    """Runs GPU kernels on the CPU, in Triton's interpreter."""
    done = command("-c", program, env={"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr
