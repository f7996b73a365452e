"""What a run shows while it trains, and the figures that it leaves behind."""

import json
import logging
import math
import os
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any, Self

import psutil
from tqdm import tqdm

from utils.output.curves import METRICS, PICTURE, draw_curves
from utils.settings import Settings
from utils.training.evaluation import Evaluation
from utils.training.trackers import Trackers

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class StepRecord:
    step: int
    epoch: int
    loss: float
    tokens: int
    seconds: float
    learning_rate: float
    grad_norm: float
    skipped: bool


def _as_json(record: Any) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in asdict(record).items()
    }


def _as_line(record: StepRecord | Evaluation) -> str:
    row = _as_json(record)
    if isinstance(record, Evaluation):
        row = {"step": record.step, "eval_loss": row["loss"], "eval_ppl": row["ppl"]}
    return json.dumps(row) + "\n"


def _process_age() -> float:
    if sys.platform == "linux":
        # psutil's figure rests on the boot time, which is known only to the second.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process().create_time()


class Reporter:
    """Every rank counts; only the first writes. `earlier` is the `state` that a checkpoint kept."""

    def __init__(self, settings: Settings, steps: int, writes: bool, earlier: dict[str, Any] | None) -> None:
        self.settings, self.steps, self.writes = settings, steps, writes
        self.records: list[StepRecord] = []
        self.evaluations = [Evaluation(*row) for row in earlier["evaluations"]] if earlier else []
        self.steps_done = self.skipped_steps = self.tokens = 0
        self.seconds = self.seconds_to_first_step = 0.0
        for row in earlier["steps"] if earlier else ():
            self._count(StepRecord(*row))
        self._run_ids = earlier["tracker_runs"] if earlier else {}
        self._last_line = -math.inf
        self._open = ExitStack()
        self._bar: Any = None
        self._board: Any = None
        self._metrics: Any = None
        self._trackers: Trackers | None = None

    def __enter__(self) -> Self:
        if self.writes:
            self._trackers = Trackers(self.settings, self._run_ids)
            self._run_ids = self._trackers.run_ids
            self._open.callback(self._trackers.close)
            (self.settings.output_dir / PICTURE).unlink(missing_ok=True)
            self._write_metrics(None)
            if self.settings.enable_tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                # Steps after the checkpoint are taken again, and their old points would double the curve.
                again = self.steps_done + 1 if self.steps_done else None
                self._board = SummaryWriter(str(self.settings.tensorboard_path), purge_step=again)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._open.close()
        if self.writes and self._metrics is None:
            self._write_metrics(None)
        for file in filter(None, (self._metrics, self._board)):
            with suppress(OSError):
                file.close()
        # A run that ends well draws them with its model.
        if self.writes and failure and issubclass(failure, Exception) and self.records:
            draw_curves(self.settings.output_dir, self.settings.output_dir)

    def state(self) -> dict[str, Any]:
        return {
            "steps": [list(vars(record).values()) for record in self.records],
            "evaluations": [astuple(evaluation) for evaluation in self.evaluations],
            "tracker_runs": self._run_ids,
        }

    def _write_metrics(self, record: StepRecord | Evaluation | None) -> None:
        """Adds a line, or given None writes the file anew. A full disk must not end the run."""
        try:
            if record is None:
                self._metrics = (self.settings.output_dir / METRICS).open("w", buffering=1)
                history: list[StepRecord | Evaluation] = [*self.records, *self.evaluations]
                self._metrics.write("".join(map(_as_line, sorted(history, key=lambda row: row.step))))
            elif self._metrics:
                self._metrics.write(_as_line(record))
        except OSError as error:
            log.warning("WARNING: %s could not be written: %s", METRICS, error)
            with suppress(OSError):
                if self._metrics:
                    self._metrics.close()
            self._metrics = None

    def _count(self, record: StepRecord) -> None:
        self.records.append(record)
        self.steps_done = record.step
        self.tokens += record.tokens
        self.seconds += record.seconds
        self.skipped_steps += record.skipped

    def start(self) -> None:
        self.seconds_to_first_step = _process_age()
        if not self.writes:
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
                    total=self.steps,
                    initial=self.steps_done,
                    file=terminal,
                    bar_format=layout,
                    leave=False,
                    dynamic_ncols=True,
                )
            )

    def stepped(self, record: StepRecord) -> None:
        self._count(record)
        if not self.writes:
            return
        self._write_metrics(record)
        speed = record.tokens / record.seconds
        self._curves(
            "train",
            record.step,
            loss=record.loss,
            learning_rate=record.learning_rate,
            grad_norm=record.grad_norm,
            tokens_per_second=speed,
        )
        status = f"loss {record.loss:.4f}, {speed:,.0f} tokens/s"
        status += f", {self.skipped_steps} skipped" if self.skipped_steps else ""
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES or record.step == self.steps
        if self.settings.print_loss or record.skipped or (due and not sys.stdout.isatty()):
            self._last_line = time.monotonic()
            left = tqdm.format_interval(self.seconds / record.step * (self.steps - record.step))
            log.info("step %d/%d, epoch %d: %s, %s left", record.step, self.steps, record.epoch, status, left)

    def evaluated(self, evaluation: Evaluation) -> None:
        self.evaluations.append(evaluation)
        self._write_metrics(evaluation)
        log.info("Evaluation at step %d/%d:", evaluation.step, self.steps)
        log.info("ppl: %.4f, loss: %.4f", evaluation.ppl, evaluation.loss)
        self._curves("eval", evaluation.step, loss=evaluation.loss, ppl=evaluation.ppl)

    def _curves(self, section: str, step: int, **values: float) -> None:
        values = {f"{section}/{name}": value for name, value in values.items() if math.isfinite(value)}
        if self._trackers:
            self._trackers.log(values, step)
        try:
            for name, value in values.items() if self._board else ():
                self._board.add_scalar(name, value, step)
        except OSError as error:
            log.warning("WARNING: no longer writing TensorBoard curves: %s", error)
            self._board = None

    def figures(self) -> dict[str, Any]:
        return {
            "optimizer_steps": self.steps_done - self.skipped_steps,
            "skipped_steps": self.skipped_steps,
            "train_tokens": self.tokens,
            "train_seconds": self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "seconds_to_first_step": self.seconds_to_first_step,
            "evaluations": [_as_json(evaluation) for evaluation in self.evaluations],
        }
