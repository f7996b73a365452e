"""The `step1-sft` command. The wheel holds this file as `step1_sft/__init__.py`, and the checkout's
programs in `step1_sft/app/`. They run as scripts, so that their own `utils` comes before any other.
"""

import argparse
import os
import sys
from pathlib import Path

APP = Path(__file__).parent / "app"
USAGE = """\
step1-sft [--num_gpus N] FLAGS   fine-tune, on N GPUs of this machine
step1-sft prompt_eval FLAGS      compare two models' answers
"""


def python_arguments(arguments: list[str]) -> list[str]:
    if arguments[:1] == ["prompt_eval"]:
        return [str(APP / "prompt_eval.py"), *arguments[1:]]
    parser = argparse.ArgumentParser("step1-sft", USAGE, add_help=False, allow_abbrev=False)
    parser.add_argument("--num_gpus", type=int, default=1)
    given, flags = parser.parse_known_args(arguments)
    if given.num_gpus < 1:
        parser.error("--num_gpus must be at least 1")
    program = [str(APP / "main.py"), *flags]
    if {"-h", "--help"} & set(flags):
        print(USAGE, flush=True)
    elif given.num_gpus > 1:
        # -P keeps the working folder off the launcher's module path, and port 0 picks a free port.
        launcher = ["-P", "-m", "torch.distributed.run", f"--nproc-per-node={given.num_gpus}"]
        return [
            *launcher,
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            *program,
        ]
    return program


def main() -> None:
    # Replaced, not started as a child, so that signals and the exit status pass straight through.
    os.execv(sys.executable, [sys.executable, *python_arguments(sys.argv[1:])])
