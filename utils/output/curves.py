"""training_curves.png, drawn from metrics.jsonl."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from utils.output.ownership import METRICS, PICTURE

log = logging.getLogger(__name__)

_TRAIN, _EVALUATION = "#2a6fbb", "#d9730d"
_ACCURACIES = {"eval_token_accuracy": "token accuracy", "eval_exact_match": "exact match"}


def _series(rows: list[dict[str, Any]], key: str) -> tuple[np.ndarray, np.ndarray]:
    """A figure that was not finite leaves a gap."""
    chosen = [row for row in rows if key in row]
    return np.array([row["step"] for row in chosen]), np.array([row[key] for row in chosen], dtype=float)


def _plot_steps(axes: Any, steps: np.ndarray, values: np.ndarray, smooth: bool = True) -> None:
    """In a long run, each step faintly, and their running mean in front."""
    width = len(steps) // 30 if smooth else 0
    if width > 1:
        axes.plot(steps, values, color=_TRAIN, alpha=0.25, linewidth=0.8)
        finite, window = np.isfinite(values), np.ones(width)
        counts = np.convolve(finite, window, "same")
        values = np.convolve(np.where(finite, values, 0), window, "same") / np.where(counts, counts, np.nan)
    axes.plot(steps, values, color=_TRAIN, marker="." if len(steps) < 30 else None, label="training")


def make_figure(rows: list[dict[str, Any]]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

    figure = Figure(figsize=(12, 6.5))
    figure.subplots_adjust(left=0.07, right=0.98, top=0.94, bottom=0.08, wspace=0.24, hspace=0.36)
    accuracies = {label: _series(rows, key) for key, label in _ACCURACIES.items()}
    accuracies = {label: series for label, series in accuracies.items() if len(series[0])}
    top: Any = ["loss", "ppl", "accuracy"] if accuracies else ["loss", "loss", "ppl"]
    panels = figure.subplot_mosaic([top, ["rate", "norm", "speed"]])
    steps, tokens = _series(rows, "tokens")
    _plot_steps(panels["loss"], *_series(rows, "loss"))
    _plot_steps(panels["rate"], *_series(rows, "learning_rate"), smooth=False)
    _plot_steps(panels["norm"], *_series(rows, "grad_norm"))
    _plot_steps(panels["speed"], steps, tokens / _series(rows, "seconds")[1])
    evaluated, perplexities = _series(rows, "eval_ppl")
    if len(evaluated):
        style: dict[str, Any] = {"color": _EVALUATION, "marker": "o", "markersize": 4, "label": "evaluation"}
        panels["loss"].plot(*_series(rows, "eval_loss"), **style)
        panels["ppl"].plot(evaluated, perplexities, **style)
        perplexity = f"Evaluation perplexity: {perplexities[0]:,.2f} → {perplexities[-1]:,.2f}"
    else:
        panels["ppl"].plot(steps, np.exp(_series(rows, "loss")[1].clip(max=80)), color=_TRAIN)
        perplexity = "Training perplexity"
    for (label, (at, shares)), color in zip(accuracies.items(), (_EVALUATION, "#2e8b57"), strict=False):
        panels["accuracy"].plot(
            at, shares, color=color, marker="o", markersize=4, label=f"{label}: {shares[-1]:.1%}"
        )
        panels["accuracy"].yaxis.set_major_formatter(PercentFormatter(1))
        panels["accuracy"].legend(frameon=False)
    titles = {
        "loss": "Loss",
        "ppl": perplexity,
        "accuracy": "Evaluation accuracy",
        "rate": "Learning rate",
        "norm": "Gradient norm, before clipping",
        "speed": "Tokens per second",
    }
    for name, axes in panels.items():
        axes.set_title(titles[name], loc="left", fontsize=11)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if name in ("rate", "norm", "speed"):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    panels["rate"].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panels["speed"].yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panels["loss"].legend(frameon=False)
    return figure


def draw_curves(output: Path, target: Path) -> None:
    """Never raises: no picture is worth a model."""
    try:
        rows = [json.loads(line) for line in (output / METRICS).read_text().splitlines()]
        (target / PICTURE).unlink(missing_ok=True)
        make_figure(rows).savefig(target / PICTURE, dpi=100)
    except Exception as error:
        log.warning("%s was not drawn: %s", PICTURE, error)
