"""Each contender's command, and running it in a process of its own."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.options import BenchmarkOptions

ROOT = Path(__file__).resolve().parent.parent

TUNED_ALLOCATOR = {
    "cpu": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
    "cuda": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
}


@dataclass(frozen=True)
class Contender:
    kind: str
    name: str
    arguments: list[str]  # Python's
    environment: dict[str, str] = field(default_factory=dict)
    tuned: bool = False


def _our_runs(kind: str, root: Path, options: BenchmarkOptions, device: str) -> Iterator[Contender]:
    launcher, environment = [], {}
    if options.ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        if device == "cpu":  # torchrun would give each rank one thread
            environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    flags = [*options.shared_flags(options.ranks), f"--zero_stage={options.zero_stage}"]
    for extra in options.product_flags:
        arguments = [*launcher, str(root / "main.py"), *flags, *shlex.split(extra)]
        yield Contender(kind, f"{kind} {extra}".strip(), arguments, environment)


def _peers(kind: str, options: BenchmarkOptions, device: str) -> Iterator[Contender]:
    variants: dict[str, dict[str, list[str]]] = {
        "padded": {"padded": [f"--padded_batch={options.padded_batch}"]},
        "trl": {
            f"trl {name}": [f"--trl={name}", f"--warmup_steps={options.warmup_steps}"] for name in options.trl
        },
        "plain": {"plain": []},
    }
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if device == "cuda":  # TRL refuses to start when it sees several GPUs
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    for name, flags in variants[kind].items():
        arguments = ["-m", "benchmarks.peers", kind, *flags, *options.shared_flags()]
        if options.tune_allocator != "yes":
            yield Contender(kind, name, arguments, environment)
        if options.tune_allocator != "no":
            tuned = environment | TUNED_ALLOCATOR[device]
            yield Contender(kind, f"{name}, tuned allocator", arguments, tuned, tuned=True)


def list_contenders(options: BenchmarkOptions, device: str) -> Iterator[Contender]:
    checkouts = {"product": ROOT, "baseline": options.baseline}
    for kind in options.contenders:
        if kind not in checkouts:
            yield from _peers(kind, options, device)
        elif root := checkouts[kind]:
            yield from _our_runs(kind, root, options, device)


def execute(contender: Contender, output: Path, log: Path, seconds: float) -> str | None:
    """Runs the contender for at most `seconds`, and returns what went wrong, if anything."""
    command = [sys.executable, *contender.arguments, f"--output_dir={output}"]
    with log.open("w") as file:
        print(shlex.join(command), file=file, flush=True)
        process = subprocess.Popen(
            command,
            env=os.environ | contender.environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"ended after {seconds:.0f} s"
    finally:
        _end_group(process)
    if status == -signal.SIGKILL:
        return "killed, probably for lack of memory"
    last_line = log.read_text(errors="replace").strip().splitlines()[-1]
    return f"exit status {status}: {last_line[:200]}" if status else None


def _end_group(process: subprocess.Popen) -> None:
    """Nothing may stay behind to slow the next run. SIGTERM comes first, so that torchrun ends its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(5)
