"""A plain transformers + PEFT loop that takes one unpadded example at a time."""

import numpy as np
import torch

from benchmarks.peers.job import Job, as_row, count_labels, in_batches
from benchmarks.peers.model import load_for_autocast, make_optimizer
from benchmarks.peers.record import Recorder
from utils.data.examples import Examples


def train(job: Job) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a graph for every new length
    model = load_for_autocast(job)
    optimizer, schedule = make_optimizer(job, model)
    scaler = torch.amp.GradScaler(job.device.type, enabled=job.dtype == torch.float16)
    recorder = Recorder(job, model)

    def mean_loss(examples: Examples, index: int) -> torch.Tensor:
        batch = {
            name: torch.tensor([ids], device=job.device) for name, ids in as_row(examples, index).items()
        }
        with job.autocast():
            return model(**batch, use_cache=False).loss

    def evaluate() -> None:
        recorder.evaluate(in_batches(np.arange(len(job.eval)), 1), lambda one: mean_loss(job.eval, one[0]))

    evaluate()
    for step in job.steps:
        labels = count_labels(job.train, step)
        for index in step:
            scaler.scale(mean_loss(job.train, index) * (count_labels(job.train, [index]) / labels)).backward()
        scale = scaler.get_scale()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.settings.max_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped = scaler.get_scale() < scale
        if not skipped:
            schedule.step()
        recorder.end_step(step, skipped)
    evaluate()
    recorder.finish()
