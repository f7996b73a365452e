#!/usr/bin/env python3
"""Supervised fine-tuning of a causal language model, with LoRA, on DeepSpeed."""

import gc

from utils.console import run_and_explain, start_log
from utils.machine.allocator import configure_torch_allocators
from utils.machine.device_check import start_device_check
from utils.machine.ranks import Ranks
from utils.output.folder import check_folder, check_writable
from utils.settings.command_line import make_parser, parse_settings


def main(ranks: Ranks) -> None:
    settings = parse_settings()
    log = start_log(ranks)
    if settings.preview_data is not None:
        from utils.run import preview

        log.info(preview(settings, settings.preview_data))
        return
    if settings.check:
        from utils.machine.environment import describe_environment

        log.info("\n".join(describe_environment()))
    if ranks.local_rank == 0:
        check_folder(settings, ranks.is_first, vars(make_parser().parse_args()).get("config"))
    if ranks.is_first and settings.enable_tensorboard:
        check_writable(settings.tensorboard_path, "--tensorboard_path")

    configure_torch_allocators()
    with start_device_check(settings, ranks) as device_check:
        # Imported only now, so that the checks above answer at once, and the probe's start overlaps ours.
        gc.disable()
        from utils.run import fine_tune, prepare

        gc.freeze()  # the collector need not walk these libraries again, which saves a second
        gc.enable()
        job = prepare(settings, device_check)
        device = device_check.result()
    fine_tune(job, device, ranks)


if __name__ == "__main__":
    run_and_explain(main)
