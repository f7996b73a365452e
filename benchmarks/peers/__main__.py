"""Run one peer. benchmarks.compare calls this with the flags that it gives to main.py."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.peers.job import Job
from benchmarks.peers.trl_setting import TrlSetting
from utils.errors import UserError
from utils.machine.ranks import Ranks
from utils.settings.command_line import parse_settings


def run_peer(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("peer", choices=("padded", "trl", "plain"))
    parser.add_argument("--padded_batch", type=int, default=16)
    parser.add_argument("--trl", type=TrlSetting.parse, default="b1")
    parser.add_argument("--warmup_steps", type=int, default=1)
    own, flags = parser.parse_known_args(arguments)
    job = Job.load(parse_settings(flags))
    # Each peer imports only its own libraries, since start-up is part of its time.
    if own.peer == "padded":
        from benchmarks.peers import padded
        from utils.training.distributed import init_distributed

        with init_distributed(Ranks(), job.device):
            padded.train(job, own.padded_batch)
    elif own.peer == "trl":
        from benchmarks.peers import trl_trainer

        trl_trainer.train(job, own.trl, own.warmup_steps)
    else:
        from benchmarks.peers import plain

        plain.train(job)


if __name__ == "__main__":
    try:
        run_peer(sys.argv[1:])
    except UserError as error:
        sys.exit(str(error))
