"""From the runs' files to figures, and from those to results.json and results.md."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.options import BenchmarkOptions

UNEVEN_STEP = 2  # a timed step this many times slower than the median probably compiled something


@dataclass(frozen=True)
class Run:
    contender: Contender
    figures: dict[str, Any]  # empty if it failed
    failure: str | None = None


def read_figures(
    output: Path, wall_seconds: float, options: BenchmarkOptions, facts: dict[str, Any]
) -> dict[str, Any]:
    summary = json.loads((output / "summary.json").read_text())
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if "tokens" in row]  # the others are evaluations
    timed = steps[options.warmup_steps :]
    tokens = sum(step["tokens"] for step in timed)
    first, last = summary["evaluations"][0], summary["evaluations"][-1]
    return {
        "tokens_per_second": tokens / sum(step["seconds"] for step in timed),
        "timed_tokens": tokens,
        "step_rates": [step["tokens"] / step["seconds"] for step in timed],
        "warmup_seconds": sum(step["seconds"] for step in steps[: options.warmup_steps]),
        # The peers save nothing.
        "run_seconds": wall_seconds - summary["save_seconds"] - summary.get("checkpoint_seconds", 0),
        "eval_tokens_per_second": facts["eval_tokens"] / last["seconds"],
        "initial_loss": first["loss"],
        "final_loss": last["loss"],
        "summary": summary,
    }


def median_of(runs: list[Run], figure: str) -> float:
    return median(run.figures[figure] for run in runs)


def _caveats(run: Run, reference: Run) -> list[str]:
    """Whatever makes a run's rate less than a fair comparison with the reference."""
    if run.failure:
        return [run.failure]
    found = []
    figures, summary = run.figures, run.figures["summary"]
    work = {
        "timed tokens": (figures["timed_tokens"], reference.figures["timed_tokens"]),
        "trainable parameters": (
            summary["trainable_parameters"],
            reference.figures["summary"]["trainable_parameters"],
        ),
    }
    for name, (own, other) in work.items():
        if own != other:
            found.append(f"not equal work: {own:,} {name}, where {reference.contender.name} has {other:,}")
    if summary["skipped_steps"]:
        found.append(f"{summary['skipped_steps']} steps were skipped for overflow")
    typical = median(figures["step_rates"])
    if min(figures["step_rates"]) * UNEVEN_STEP < typical:
        found.append(f"uneven steps; the median one ran at {typical:,.0f} tokens/s")
    return found


def _row(
    runs: list[Run], product_rate: float | None, options: BenchmarkOptions, facts: dict[str, Any]
) -> dict[str, str]:
    contender = runs[0].contender
    rates = [run.figures["tokens_per_second"] for run in runs]
    rate = median(rates)
    devices = options.ranks if contender.kind in ("product", "baseline") and facts["device"] == "cuda" else 1
    shares = runs[0].figures["summary"].get("shared_prefixes")
    operations = facts["operations_per_token_shared" if shares else "operations_per_token"]
    peak = max(run.figures["summary"]["peak_memory_bytes"] for run in runs)
    return {
        "Contender": contender.name,
        "Tokens/s": f"{rate:,.0f}",
        "Each run": ", ".join(f"{each:,.0f}" for each in rates),
        "Product's lead": f"{product_rate / rate:.2f}x" if product_rate else "",
        "MFU": f"{rate * operations / facts['matmul_rate'] / devices:.0%}",
        "Eval tokens/s": f"{median_of(runs, 'eval_tokens_per_second'):,.0f}",
        "Warm-up, s": f"{median_of(runs, 'warmup_seconds'):.1f}",
        "Whole run, s": f"{median_of(runs, 'run_seconds'):.1f}",
        "Peak GiB": f"{peak / 2**30:.2f}",
        "Initial loss": f"{median_of(runs, 'initial_loss'):.4f}",
        "Final loss": f"{median_of(runs, 'final_loss'):.4f}",
    }


def render(runs: list[Run], options: BenchmarkOptions, facts: dict[str, Any]) -> str:
    finished = [run for run in runs if not run.failure]
    by_name: dict[str, list[Run]] = {}
    for run in finished:
        by_name.setdefault(run.contender.name, []).append(run)
    product = next((group for group in by_name.values() if group[0].contender.kind == "product"), None)
    product_rate = median_of(product, "tokens_per_second") if product else None
    rows = [_row(group, product_rate, options, facts) for group in by_name.values()]
    table = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    reference = (product or finished or runs)[0]
    caveats = [f"- {run.contender.name}: {caveat}" for run in runs for caveat in _caveats(run, reference)]
    trained = "full fine-tuning" if options.train == "full" else f"{options.train} at rank {options.lora_dim}"
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    lines = [
        f"{options.model}, {options.dtype}, {trained}. Steps: {options.warmup_steps} to warm up and "
        f"{options.steps} timed, each of {options.examples_per_step} examples averaging "
        f"{facts['mean_length']:.0f} tokens.",
        f"{facts['hardware']}; {versions}.",
        f"The matmul rate is {facts['matmul_rate'] / 1e9:,.0f} GFLOP/s, and a token needs "
        f"{facts['operations_per_token'] / 1e9:.3g} GFLOP, "
        f"or {facts['operations_per_token_shared'] / 1e9:.3g} with shared prefixes. "
        "The whole run leaves out saving.",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
        "",
        *dict.fromkeys(caveats),
    ]
    return "\n".join(lines).rstrip() + "\n"


def write_results(runs: list[Run], options: BenchmarkOptions, facts: dict[str, Any]) -> None:
    listed = [{"name": run.contender.name, "failure": run.failure, **run.figures} for run in runs]
    results = {"options": asdict(options), **facts, "runs": listed}
    (options.results / "results.json").write_text(json.dumps(results, indent=2, default=str) + "\n")
    (options.results / "results.md").write_text(render(runs, options, facts))
