"""The `step1-sft` command. It runs the programs as scripts, so that their own `utils` comes first."""

import argparse
import base64
import json
import os
import socket
import sys
from pathlib import Path

_HERE = Path(__file__).parent
APP = _HERE / "app" if (_HERE / "app").is_dir() else _HERE.parent
USAGE = """\
step1-sft [--num_gpus N] FLAGS   fine-tune, on N GPUs of this machine
step1-sft prompt_eval FLAGS      compare two models' answers
"""


def _launcher(ranks: int, parser: argparse.ArgumentParser) -> list[str]:
    """What the deepspeed command starts on a node. That command would ignore CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        devices = [str(index) for index in range(ranks)]
    else:
        # The launcher sets the variable from this list, so "no GPU" needs a name for each rank.
        devices = ["-1"] * ranks if visible in ("", "-1") else visible.split(",")
    if len(devices) < ranks:
        parser.error(f"{ranks} ranks were asked for, but CUDA_VISIBLE_DEVICES names fewer GPUs")
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices[:ranks]}).encode()).decode()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = [f"--world_info={world}", f"--master_port={unused.getsockname()[1]}", "--log_level=warning"]
    # -P keeps the working folder off the launcher's module path.
    return ["-P", "-m", "deepspeed.launcher.launch", *options]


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
        return [*_launcher(given.num_gpus, parser), *program]
    return program


def main() -> None:
    # Replaced, not started as a child, so that signals and the exit status pass straight through.
    os.execv(sys.executable, [sys.executable, *python_arguments(sys.argv[1:])])
