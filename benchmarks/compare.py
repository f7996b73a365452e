"""The benchmark: main.py beside three peers, in alternating repeats. `--help` lists the options."""

import math
import multiprocessing
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender, execute, list_contenders
from benchmarks.options import BenchmarkOptions, parse_options
from benchmarks.report import Run, read_figures, render, write_results
from utils.errors import UserError


def _survey(options: BenchmarkOptions) -> tuple[BenchmarkOptions, dict[str, Any]]:
    from benchmarks.survey import survey

    return survey(options)


def survey_apart(options: BenchmarkOptions) -> tuple[BenchmarkOptions, dict[str, Any]]:
    """This process stays clear of torch: it would hold GPU memory, and children inherit its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_survey, options).result()


def measure(
    contender: Contender, repeat: int, seconds: float, options: BenchmarkOptions, facts: dict[str, Any]
) -> Run:
    stem = re.sub(r"[^\w+]+", "_", f"{contender.name} {repeat}")
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        output = Path(scratch, "output")
        start = time.perf_counter()
        failure = execute(contender, output, options.results / f"{stem}.log", seconds)
        wall_seconds = time.perf_counter() - start
        if (output / "metrics.jsonl").exists():  # of use even if the run was ended
            shutil.copy(output / "metrics.jsonl", options.results / f"{stem}.jsonl")
        if failure:
            return Run(contender, {}, failure)
        return Run(contender, read_figures(output, wall_seconds, options, facts))


def worth_repeating(first_round: list[Run]) -> list[Contender]:
    """Those that finished, and of TRL's settings only the fastest with each allocator."""
    finished = [run for run in first_round if not run.failure]
    by_speed = sorted(finished, key=lambda run: run.figures["tokens_per_second"])
    best_trl = {run.contender.tuned: run for run in by_speed if run.contender.kind == "trl"}
    return [run.contender for run in finished if run.contender.kind != "trl" or run in best_trl.values()]


def compare(options: BenchmarkOptions) -> list[Run]:
    end = time.monotonic() + (options.deadline or math.inf)
    for folder in (options.results, options.work):
        folder.mkdir(parents=True, exist_ok=True)
    options, facts = survey_apart(options)
    contenders = list(list_contenders(options, facts["device"]))
    runs: list[Run] = []
    for repeat in range(1, options.repeats + 1):
        for contender in contenders:
            seconds = min(options.timeout, end - time.monotonic())
            if seconds > 0:
                run = measure(contender, repeat, seconds, options, facts)
            else:
                run = Run(contender, {}, f"repeat {repeat} was not started before the deadline")
            runs.append(run)
            write_results(runs, options, facts)
            outcome = run.failure or f"{run.figures['tokens_per_second']:,.0f} tokens/s"
            print(f"{contender.name}, repeat {repeat}: {outcome}", flush=True)
        if repeat == 1:
            contenders = worth_repeating(runs)
    print(f"\n{render(runs, options, facts)}\nResults and logs: {options.results}")
    return runs


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the contender ends too
    try:
        runs = compare(parse_options())
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    # A peer's failure is a result. The product's is an error, as is having no figure at all.
    expected = [run for run in runs if run.contender.kind == "product"] or runs
    return int(all(run.failure for run in expected))


if __name__ == "__main__":
    sys.exit(main())
