"""What a run shows while it trains, and the figures that it leaves behind."""

import json
import logging
import math
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import psutil
from tqdm import tqdm

from utils.settings import Settings
from utils.training.evaluation import Evaluation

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


def _process_age() -> float:
    if sys.platform == "linux":
        # psutil's figure rests on the boot time, which is known only to the second.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process().create_time()


class Reporter:
    """Every rank counts; only the first writes."""

    def __init__(self, settings: Settings, steps: int, writes: bool) -> None:
        self.settings, self.steps, self.writes = settings, steps, writes
        self.evaluations: list[Evaluation] = []
        self.steps_done = self.skipped_steps = self.tokens = 0
        self.seconds = self.seconds_to_first_step = 0.0
        self._last_line = -math.inf
        self._open = ExitStack()
        self._bar: Any = None
        self._board: Any = None

    def __enter__(self) -> Self:
        if self.writes:
            self._metrics = self._open.enter_context(
                (self.settings.output_dir / "metrics.jsonl").open("w", buffering=1)
            )
            if self.settings.enable_tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self._board = self._open.enter_context(SummaryWriter(str(self.settings.tensorboard_path)))
        return self

    def __exit__(self, *failure: object) -> None:
        self._open.close()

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
                tqdm(total=self.steps, file=terminal, bar_format=layout, leave=False, dynamic_ncols=True)
            )

    def stepped(self, record: StepRecord) -> None:
        self.steps_done, self.tokens, self.seconds = (
            record.step,
            self.tokens + record.tokens,
            self.seconds + record.seconds,
        )
        self.skipped_steps += record.skipped
        if not self.writes:
            return
        print(json.dumps(_as_json(record)), file=self._metrics)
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
        log.info("Evaluation at step %d/%d:", evaluation.step, self.steps)
        log.info("ppl: %.4f, loss: %.4f", evaluation.ppl, evaluation.loss)
        self._curves("eval", evaluation.step, loss=evaluation.loss, ppl=evaluation.ppl)

    def _curves(self, section: str, step: int, **values: float) -> None:
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(f"{section}/{name}", value, step)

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
