"""What `train` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Result:
    """A finished run. Jupyter shows it as its training curves."""

    output_dir: Path
    summary: dict[str, Any] = field(default_factory=dict)  # summary.json
    metrics: list[dict[str, Any]] = field(default_factory=list, repr=False)  # the lines of metrics.jsonl
    curves_png: bytes | None = field(default=None, repr=False)  # training_curves.png
    examples: list[dict[str, Any]] = field(default_factory=list, repr=False)  # of eval_only, the worst first

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """That of the model which was saved, or which `eval_only` was given."""
        step = self.summary.get("saved_step", 0)
        return next((each for each in self.summary.get("evaluations", ()) if each["step"] == step), None)

    @classmethod
    def read(cls, output_dir: Path) -> Self:
        """A file can be absent: only the node of rank 0 has them, and a full disk loses only the curves."""

        def content(name: str) -> bytes | None:
            path = output_dir / name
            return path.read_bytes() if path.exists() else None

        def rows(name: str) -> list[dict[str, Any]]:
            lines = (content(name) or b"").split(b"\n")[:-1]  # the last is empty, or was cut short
            return list(map(json.loads, lines))

        summary = json.loads(content("summary.json") or "{}")
        # In a training run's folder, a file of that name is the user's.
        examples = [] if "train_examples" in summary or not summary else rows("examples.jsonl")
        return cls(output_dir, summary, rows("metrics.jsonl"), content("training_curves.png"), examples)

    def _repr_png_(self) -> bytes | None:
        return self.curves_png
