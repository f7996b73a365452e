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

    @classmethod
    def read(cls, output_dir: Path) -> Self:
        """A file can be absent: only the node of rank 0 has them, and a full disk loses only the curves."""

        def content(name: str) -> bytes | None:
            path = output_dir / name
            return path.read_bytes() if path.exists() else None

        summary = json.loads(content("summary.json") or "{}")
        lines = (content("metrics.jsonl") or b"").split(b"\n")[:-1]  # the last is empty, or was cut short
        return cls(output_dir, summary, list(map(json.loads, lines)), content("training_curves.png"))

    def _repr_png_(self) -> bytes | None:
        return self.curves_png
