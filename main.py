#!/usr/bin/env python3
"""Supervised fine-tuning of a causal language model, with LoRA, on DeepSpeed."""

import sys
from functools import partial

from utils.console import run_and_explain, start_log
from utils.cpu.heap import configure_host_allocator, importing_libraries
from utils.machine.allocator import configure_gpu_allocator
from utils.machine.device_check import start_device_check
from utils.machine.ranks import Ranks
from utils.output.folder import check_folder, check_writable
from utils.settings.command_line import make_parser, parse_settings


def export(ranks: Ranks) -> None:
    from utils.settings.export_flags import parse_export

    checkpoint, settings = parse_export(sys.argv[2:])
    start_log(ranks)
    with importing_libraries():
        from utils.export_checkpoint import export_checkpoint

    if ranks.is_first:
        export_checkpoint(checkpoint, settings)


def main(ranks: Ranks) -> None:
    settings = parse_settings()
    log = start_log(ranks)
    if settings.preview_data is not None:
        with importing_libraries():
            from utils import eval_only, run

        log.info((eval_only if settings.eval_only else run).preview(settings, settings.preview_data))
        return
    if settings.check:
        from utils.machine.environment import describe_environment

        log.info("\n".join(describe_environment()))
    if ranks.local_rank == 0:
        check_folder(settings, ranks.is_first, vars(make_parser().parse_args()).get("config"))
    if ranks.is_first and settings.enable_tensorboard:
        check_writable(settings.tensorboard_path, "--tensorboard_path")

    configure_gpu_allocator()
    configure_host_allocator()
    with start_device_check(settings, ranks) as device_check:
        # Imported only now, so that the checks above answer at once, and the probe's start overlaps ours.
        with importing_libraries():
            from utils import eval_only, run

        if settings.eval_only:
            start = partial(eval_only.evaluate_model, eval_only.prepare(settings, device_check))
        else:
            start = partial(run.fine_tune, run.prepare(settings, device_check))
        device = device_check.result()
    start(device, ranks)


if __name__ == "__main__":
    run_and_explain(export if sys.argv[1:2] == ["export"] else main)
