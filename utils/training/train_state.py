"""How far a run has come. Every rank has the same, apart from the clock."""

import math
import time
from dataclasses import astuple, dataclass, field
from typing import Any

from utils.model.transforms.trainable import Choices
from utils.training.evaluation import Evaluation

SECONDS_BETWEEN_CHECKPOINTS = 600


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
    computed_tokens: int | None = None  # release 0.1.0 computed all of them
    router_loss: float | None = None  # of a mixture of experts


@dataclass
class TrainState:
    steps: int  # in the whole run
    choices: Choices
    dtype: str
    overflows_fp16: bool
    records: list[StepRecord] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    tracker_runs: dict[str, str] = field(default_factory=dict)  # each tracker's id for this run
    unquantized_layers: list[str] = field(default_factory=list)  # too sensitive for --load_in_8bit
    skipped_steps: int = 0
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0
    checkpoint_at: float = math.inf  # on the monotonic clock

    @property
    def step(self) -> int:
        """The last one that is finished."""
        return len(self.records)

    @property
    def best(self) -> Evaluation | None:
        """The first of those with the lowest loss."""
        finite = (evaluation for evaluation in self.evaluations if math.isfinite(evaluation.loss))
        return min(finite, key=lambda evaluation: evaluation.loss, default=None)

    def add_step(self, record: StepRecord) -> None:
        self.records.append(record)
        self.tokens += record.tokens
        self.computed_tokens += record.computed_tokens or record.tokens
        self.seconds += record.seconds
        self.skipped_steps += record.skipped

    def restart_checkpoint_timer(self) -> None:
        self.checkpoint_at = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    def checkpoint_timer_expired(self) -> bool:
        return time.monotonic() >= self.checkpoint_at

    def history(self) -> dict[str, Any]:
        """As a checkpoint stores it."""
        return {
            "steps": [list(vars(record).values()) for record in self.records],
            "evaluations": [astuple(evaluation) for evaluation in self.evaluations],
            "tracker_runs": self.tracker_runs,
            "unquantized_layers": self.unquantized_layers,
        }

    def restore(self, history: dict[str, Any]) -> None:
        for row in history["steps"]:
            self.add_step(StepRecord(*row))
        self.evaluations = [Evaluation(*row) for row in history["evaluations"]]
        self.tracker_runs = dict(history["tracker_runs"])
        self.unquantized_layers = history.get("unquantized_layers", [])
