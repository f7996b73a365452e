"""The `step1-sft` command. It runs the programs as scripts, so that their own `utils` comes first."""

import argparse
import base64
import json
import os
import socket
import sys
from numbers import Integral
from pathlib import Path

from step1_sft.errors import UserError

_HERE = Path(__file__).resolve().parent
# The wheel holds the checkout's programs in app/.
APP = _HERE / "app" if (_HERE / "app").is_dir() else _HERE.parent
USAGE = """\
step1-sft [--num_gpus N] FLAGS   fine-tune, on N GPUs of this machine
step1-sft prompt_eval FLAGS      compare two models' answers
step1-sft export CHECKPOINT --output_dir DIR
                                 save a checkpoint as a finished model
"""


def check_num_gpus(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise UserError(f"num_gpus must be a whole number of at least 1, not {count!r}.")
    return int(count)


def _launcher(ranks: int) -> list[str]:
    """What the deepspeed command starts on a node. That command would ignore CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        devices = [str(index) for index in range(ranks)]
    else:
        # The launcher sets the variable from this list, so "no GPU" needs a name for each rank.
        devices = ["-1"] * ranks if visible in ("", "-1") else visible.split(",")
    if len(devices) < ranks:
        raise UserError(f"{ranks} ranks were asked for, but CUDA_VISIBLE_DEVICES names fewer GPUs.")
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices[:ranks]}).encode()).decode()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = [f"--world_info={world}", f"--master_port={unused.getsockname()[1]}", "--log_level=warning"]
    # -P keeps the working folder off the launcher's module path.
    return ["-P", "-m", "deepspeed.launcher.launch", *options]


def training_arguments(flags: list[str], ranks: int) -> list[str]:
    """The interpreter's arguments for a run on this machine."""
    return [*(_launcher(ranks) if ranks > 1 else ()), str(APP / "main.py"), *flags]


def python_arguments(arguments: list[str]) -> list[str]:
    if arguments[:1] == ["prompt_eval"]:
        return [str(APP / "prompt_eval.py"), *arguments[1:]]
    if arguments[:1] == ["export"]:
        return training_arguments(arguments, ranks=1)
    parser = argparse.ArgumentParser("step1-sft", USAGE, add_help=False, allow_abbrev=False)
    parser.add_argument("--num_gpus", type=int, default=1)
    given, flags = parser.parse_known_args(arguments)
    if wants_help := bool({"-h", "--help"} & set(flags)):
        print(USAGE, flush=True)
    try:
        return training_arguments(flags, 1 if wants_help else check_num_gpus(given.num_gpus))
    except UserError as error:
        parser.error(str(error))


def main() -> None:
    # Replaced, not started as a child, so that signals and the exit status pass straight through.
    os.execv(sys.executable, [sys.executable, *python_arguments(sys.argv[1:])])
