#!/usr/bin/env python3
"""A baseline's and a fine-tuned model's answers to the same prompts, side by side."""

from utils.console import run_and_explain, start_log
from utils.cpu.heap import configure_host_allocator, importing_libraries
from utils.machine.ranks import Ranks
from utils.printable import printable
from utils.prompts.flags import parse_options
from utils.prompts.questions import BUILT_IN, read_prompts


def main(ranks: Ranks) -> None:
    options = parse_options()
    log = start_log(ranks)
    notes: list[str] = []
    prompts = read_prompts(options.prompts, notes) if options.prompts else BUILT_IN[options.language]

    configure_host_allocator()
    # Imported only now, so that the checks above answer at once.
    with importing_libraries():
        from rich.console import Console

        from utils.prompts.comparison import compare, show

    for note in notes:
        log.info("Note: %s", printable(note))
    show(prompts, compare(prompts, options), Console())


if __name__ == "__main__":
    run_and_explain(main)
