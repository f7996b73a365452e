"""A peer's work, taken from the product's flags and data pipeline so that it is the very same."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from utils.data.batching.steps import training_steps
from utils.data.examples import Examples
from utils.data.prepare import prepare_data
from utils.data.tokenizing.tokenizer import load_tokenizer
from utils.settings import Settings

IGNORED = -100
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Batch = dict[str, Any]


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: transformers.PreTrainedConfig
    tokenizer: transformers.PreTrainedTokenizerBase
    train: Examples
    eval: Examples
    steps: list[np.ndarray]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def load(cls, settings: Settings) -> "Job":
        config = transformers.AutoConfig.from_pretrained(settings.model_name_or_path)
        if settings.dropout is not None:
            config.update({name: settings.dropout for name in config.to_dict() if is_dropout(name)})
        tokenizer = load_tokenizer(settings)
        data = prepare_data(settings, tokenizer, getattr(config, "max_position_embeddings", None))
        assert settings.max_steps
        order = training_steps(
            len(data.train), settings.examples_per_step(1), settings.max_steps, settings.seed
        )
        steps = [step.examples for step in order]
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        return cls(settings, config, tokenizer, data.train, data.eval, steps, device, DTYPES[settings.dtype])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def now(self) -> float:
        """The time once the device has finished what it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def is_dropout(name: str) -> bool:
    return name.endswith(("dropout", "pdrop", "dropout_prob"))


def as_row(examples: Examples, index: int) -> dict[str, list[int]]:
    """An example in transformers' terms."""
    tokens, loss_mask = examples[index]
    return {"input_ids": tokens.tolist(), "labels": np.where(loss_mask, tokens, IGNORED).tolist()}


def count_labels(examples: Examples, indices: Sequence[int] | np.ndarray) -> int:
    return sum(int(examples[index][1].sum()) for index in indices)


def in_batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def even_batch_size(job: Job, largest: int) -> int:
    """Trainers accumulate a fixed number of equal micro-batches, so the size has to divide a step."""
    return max(size for size in range(1, largest + 1) if job.settings.examples_per_step(1) % size == 0)
