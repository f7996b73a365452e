"""What a run shows while it trains, and the figures that it leaves behind."""

import json
import logging
import math
import os
import re
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import psutil
from tqdm import tqdm

from utils.output.curves import draw_curves
from utils.output.folder import OutputFolder
from utils.output.ownership import METRICS, PICTURE
from utils.printable import printable
from utils.settings import Settings
from utils.training.evaluation import Evaluation
from utils.training.trackers import Trackers
from utils.training.train_state import StepRecord, TrainState

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what does not apply. JSON has no NaN or infinity, so those become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return as_json(value)
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {name: plain(value) for name, value in values.items() if value not in (None, {})}


def _as_line(record: StepRecord | Evaluation) -> str:
    row = asdict(record)
    if isinstance(record, Evaluation):
        values = record.metrics | {"sources": record.sources}
        row = {"step": record.step} | {f"eval_{name}": value for name, value in values.items()}
    return json.dumps(as_json(row)) + "\n"


def _describe(metrics: dict[str, float]) -> str:
    """It begins as DeepSpeed-Chat's line does, which people search their logs for."""
    return ", ".join(f"{name}: {value:.4f}" for name, value in ({"ppl": metrics["ppl"]} | metrics).items())


def log_evaluation(evaluation: Evaluation) -> None:
    log.info(_describe(evaluation.metrics))
    for source, metrics in evaluation.sources.items():
        log.info("  %s: %s", printable(source), _describe(metrics))


def _process_age() -> float:
    if sys.platform == "linux":
        # psutil's figure rests on the boot time, which is known only to the second.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process().create_time()


class Reporter:
    """Only the first rank writes; the others have no `output`."""

    def __init__(self, settings: Settings, state: TrainState, output: OutputFolder | None) -> None:
        self.settings, self.state, self.output = settings, state, output
        self.seconds_to_first_step = 0.0
        self._last_line = -math.inf
        self._open = ExitStack()
        self._bar: Any = None
        self._metrics: Any = None
        self._trackers: Trackers | None = None

    def __enter__(self) -> Self:
        if self.output:
            self._trackers = Trackers(self.settings, self.state, self.output)
            self._open.callback(self._trackers.close)
            (self.output.work / PICTURE).unlink(missing_ok=True)
            self._write_metrics(None)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._open.close()
        if self._metrics is None:
            self._write_metrics(None)
        self._close_metrics()
        # A run that ends well draws them with its model.
        if self.output and failure and issubclass(failure, Exception) and self.state.records:
            draw_curves(self.output.work, self.output.work)

    def _close_metrics(self) -> None:
        with suppress(OSError):
            if self._metrics:
                self._metrics.close()
        self._metrics = None

    def _write_metrics(self, record: StepRecord | Evaluation | None) -> None:
        """Adds a line, or given None writes the file anew. A full disk must not end the run."""
        try:
            if record is None and self.output:
                path = self.output.work / METRICS
                path.unlink(missing_ok=True)  # it may be read-only, or have another hard link
                self._metrics = path.open("x", buffering=1)
                history: list[StepRecord | Evaluation] = [*self.state.records, *self.state.evaluations]
                self._metrics.write("".join(map(_as_line, sorted(history, key=lambda row: row.step))))
            elif record and self._metrics:
                self._metrics.write(_as_line(record))
        except OSError as error:
            log.warning("WARNING: %s could not be written: %s", METRICS, error)
            self._close_metrics()

    def start(self) -> None:
        self.seconds_to_first_step = _process_age()
        if not self.output:
            return
        terminal = sys.stderr if sys.stderr.isatty() else None
        if terminal is None and os.environ.get("STEP1_PROGRESS_TTY") == "1":
            # A recipe pipes our output into its log, which should get lines and no bar.
            try:
                terminal = self._open.enter_context(Path("/dev/tty").open("w"))  # noqa: SIM115
            except OSError:
                return
        if terminal:
            layout = "{n}/{total} |{bar}| {remaining} left{postfix}"
            self._bar = self._open.enter_context(
                tqdm(
                    total=self.state.steps,
                    initial=self.state.step,
                    file=terminal,
                    bar_format=layout,
                    leave=False,
                    dynamic_ncols=True,
                )
            )

    def stepped(self, record: StepRecord) -> None:
        if not self.output:
            return
        self._write_metrics(record)
        speed = record.tokens / record.seconds
        values = {
            name: getattr(record, name) for name in ("loss", "router_loss", "learning_rate", "grad_norm")
        }
        self._track("train", record.step, values | {"tokens_per_second": speed})
        router = "" if record.router_loss is None else f", router loss {record.router_loss:.4f}"
        status = f"loss {record.loss:.4f}{router}, lr {record.learning_rate:.3g}"
        status += f", grad norm {record.grad_norm:.3g}, {speed:,.0f} tokens/s"
        status += f", {self.state.skipped_steps} skipped" if self.state.skipped_steps else ""
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES or record.step == self.state.steps
        if self.settings.print_loss or record.skipped or (due and not sys.stdout.isatty()):
            self._last_line = time.monotonic()
            left = tqdm.format_interval(self.state.seconds / record.step * (self.state.steps - record.step))
            log.info(
                "step %d/%d, epoch %d: %s, %s left", record.step, self.state.steps, record.epoch, status, left
            )

    def evaluated(self, evaluation: Evaluation) -> None:
        self._write_metrics(evaluation)
        log.info("Evaluation at step %d/%d:", evaluation.step, self.state.steps)
        log_evaluation(evaluation)
        self._track("eval", evaluation.step, evaluation.metrics)
        for number, (source, metrics) in enumerate(evaluation.sources.items(), start=1):
            # MLflow takes few characters in a name. The number keeps similar names apart.
            name = re.sub(r"\W+", "_", Path(source).name, flags=re.ASCII)[:100]
            self._track(f"eval_{number}_{name}", evaluation.step, metrics)

    def _track(self, section: str, step: int, values: dict[str, float]) -> None:
        if self._trackers:
            finite = {name: value for name, value in as_json(values).items() if value is not None}
            self._trackers.log({f"{section}/{name}": value for name, value in finite.items()}, step)


def figures(state: TrainState) -> dict[str, Any]:
    """For summary.json."""
    return {
        "optimizer_steps": state.step - state.skipped_steps,
        "skipped_steps": state.skipped_steps,
        "train_tokens": state.tokens,
        "computed_share": state.computed_tokens / state.tokens,
        "train_seconds": state.seconds,
        "tokens_per_second": state.tokens / state.seconds,
        "evaluations": [as_json(asdict(evaluation)) for evaluation in state.evaluations],
        "best_step": state.best.step if state.best else None,
    }
