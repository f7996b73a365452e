"""Time a peer, and write its figures as the product does: metrics.jsonl and summary.json."""

import json
import resource
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from benchmarks.peers.job import Job, count_labels


class Recorder:
    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        self.job = job
        self.model = model
        self.folder = job.settings.output_dir
        self.folder.mkdir(parents=True, exist_ok=True)
        self.evaluations: list[dict[str, Any]] = []
        self.steps = 0
        self.skipped_steps = 0
        self.start_clock()

    def start_clock(self) -> None:
        self.started = self.job.now()

    def end_step(self, examples: np.ndarray, skipped: bool) -> None:
        """A step lasts from the end of the one before, so fetching its batches is part of it."""
        seconds = self.job.now() - self.started
        self.steps += 1
        self.skipped_steps += skipped
        tokens = int(self.job.train.lengths[examples].sum())
        line = {"step": self.steps, "tokens": tokens, "seconds": seconds, "skipped": skipped}
        with (self.folder / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(line), file=metrics)
        self.start_clock()

    @torch.no_grad()
    def evaluate(
        self, batches: Iterable[np.ndarray], mean_loss: Callable[[np.ndarray], torch.Tensor]
    ) -> None:
        """Weights each batch by its labels, which makes the figure the same for any batching."""
        examples = self.job.eval
        self.model.eval()
        start = self.job.now()
        total = sum(mean_loss(batch).float() * count_labels(examples, batch) for batch in batches)
        loss = float(total) / int(examples.loss_mask.sum())
        self.evaluations.append({"step": self.steps, "loss": loss, "seconds": self.job.now() - start})
        self.model.train()
        self.start_clock()

    def finish(self) -> None:
        if self.job.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        summary = {
            "optimizer_steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "save_seconds": 0,
            "peak_memory_bytes": peak,
            "trainable_parameters": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
            "evaluations": self.evaluations,
        }
        (self.folder / "summary.json").write_text(json.dumps(summary, indent=2))
