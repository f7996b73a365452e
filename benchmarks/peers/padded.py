"""DeepSpeed-Chat's method: every example padded to the limit, plain LoRA, the model's own loss."""

from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.peers.job import IGNORED, Job, as_row, count_labels, even_batch_size, in_batches
from benchmarks.peers.model import (
    adapted_layers,
    initial_adapters,
    load_base,
    make_optimizer,
    trains_beside_adapters,
)
from benchmarks.peers.record import Recorder
from utils.data.examples import Examples
from utils.training.engine import import_deepspeed


class PlainLora(nn.Module):
    def __init__(self, base: nn.Module, right: torch.Tensor, output_width: int) -> None:
        super().__init__()
        self.base = base
        self.lora_right = nn.Parameter(right)
        self.lora_left = nn.Parameter(right.new_zeros(right.shape[1], output_width))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + inputs @ self.lora_right @ self.lora_left * (1 / len(self.lora_left))


def add_adapters(job: Job, model: nn.Module) -> None:
    model.requires_grad_(False)
    for parameter in trains_beside_adapters(model, job.settings):
        parameter.requires_grad_()
    layers = adapted_layers(model)
    widths = [
        layer.weight.shape[::-1] if isinstance(layer, nn.Linear) else layer.weight.shape
        for layer in layers.values()
    ]
    lora_as = initial_adapters(job, [inputs for inputs, _ in widths])
    for (name, layer), right, (_, outputs) in zip(layers.items(), lora_as, widths, strict=True):
        model.set_submodule(name, PlainLora(layer, right.to(layer.weight), outputs))


def start_engine(job: Job, model: nn.Module, batch_size: int) -> Any:
    """ZeRO stage 0 in DeepSpeed's 16-bit mode, which keeps fp32 master weights."""
    config = {
        "train_batch_size": job.settings.examples_per_step(1),
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_clipping": job.settings.max_grad_norm,
        "bf16": {"enabled": job.dtype == torch.bfloat16},
        "fp16": {"enabled": job.dtype == torch.float16, "loss_scale_window": 100},
    }
    optimizer, schedule = make_optimizer(job, model)
    deepspeed = import_deepspeed()
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
    # In 16 bits DeepSpeed allocates the state by an empty step, which would upset Adam's bias correction.
    for state in optimizer.state.values():
        state["step"].zero_()
    return engine


def train(job: Job, largest_batch: int) -> None:
    model = load_base(job)
    if job.settings.lora_dim:
        add_adapters(job, model)
    batch_size = even_batch_size(job, largest_batch)
    engine = start_engine(job, model, batch_size)
    recorder = Recorder(job, model)

    def mean_loss(examples: Examples, indices: np.ndarray) -> torch.Tensor:
        assert job.settings.max_seq_len
        shape = (len(indices), job.settings.max_seq_len)
        batch = {
            "input_ids": np.full(shape, job.tokenizer.pad_token_id or 0),
            "labels": np.full(shape, IGNORED),
            "attention_mask": (np.arange(shape[1]) < examples.lengths[indices, None]).astype(int),
        }
        for row, index in enumerate(indices):
            for name, ids in as_row(examples, index).items():
                batch[name][row, : len(ids)] = ids
        tensors = {name: torch.from_numpy(array).to(job.device) for name, array in batch.items()}
        return engine(**tensors, use_cache=False).loss

    def evaluate() -> None:
        batches = in_batches(np.arange(len(job.eval)), batch_size)
        recorder.evaluate(batches, lambda indices: mean_loss(job.eval, indices))

    evaluate()
    for step in job.steps:
        batches = in_batches(step, batch_size)
        # DeepSpeed-Chat averages the batches' means. Weighting them is free, and makes losses comparable.
        labels_per_batch = count_labels(job.train, step) / len(batches)
        for indices in batches:
            engine.backward(
                mean_loss(job.train, indices) * (count_labels(job.train, indices) / labels_per_batch)
            )
            engine.step()
        recorder.end_step(step, skipped=engine.skipped_steps > recorder.skipped_steps)
    evaluate()
    recorder.finish()
