"""What may differ between a run and its continuation. A flag that is not listed here may not."""

import json
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.settings import Settings

# The stored memory plan holds only while these stay as they were.
PLAN_FLAGS = (
    *("zero_stage", "offload", "deepspeed_config"),
    *("gradient_checkpointing", "max_tokens_per_micro_batch", "memory_limit_gb"),
)
MAY_CHANGE = (
    *PLAN_FLAGS,
    *("compile", "per_device_eval_batch_size", "data_output_path"),
    # Only the examples in a step count.
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    # Judged by their contents, so that files may move.
    *("model_name_or_path", "data_path", "sft_only_data_path", "eval_data_path", "chat_template"),
    *("output_dir", "overwrite_output_dir", "save_steps", "save_dtype", "save_adapter_only"),
    *("eval_steps", "report_to", "enable_tensorboard", "tensorboard_path", "print_loss", "check"),
    *("deepspeed", "local_rank", "compute_fp32_loss", "trust_remote_code"),
)
_SAMPLE_ELEMENTS = 64


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=lambda v: str(v.resolve() if isinstance(v, Path) else v)))


def _describe(examples: Examples) -> str:
    checksum = 0
    for array in (examples.tokens, examples.loss_mask, examples.offsets):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{len(examples):,} examples, {len(examples.tokens):,} tokens, checksum {checksum:08x}"


def describe_run(settings: Settings, data: PreparedData, ranks: int) -> dict[str, Any]:
    """All that must stay the same, apart from the model."""
    fixed = {f"--{name}": value for name, value in vars(settings).items() if name not in MAY_CHANGE}
    return _as_stored(fixed) | {
        "examples per step (batch size x accumulation x ranks)": settings.examples_per_step(ranks),
        "training data": _describe(data.train),
        "evaluation data": _describe(data.eval),
    }


def describe_model(model: nn.Module) -> dict[str, Any]:
    """By the first values of each weight as it is stored, since reading them all could take minutes."""
    checksum = 0
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.is_meta:
            sample = parameter.detach()[(0,) * (parameter.dim() - 1)].flatten()[:_SAMPLE_ELEMENTS]
            checksum = zlib.crc32(sample.float().cpu().numpy().tobytes(), checksum)
    return {"the model's weights": f"checksum {checksum:08x}"}


def describe_layout(settings: Settings, ranks: int, device: str) -> dict[str, Any]:
    return _as_stored({name: getattr(settings, name) for name in PLAN_FLAGS}) | {
        "ranks": ranks,
        "device": device,
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A flag that is newer than the checkpoint was at its default."""
    before = _as_stored({f"--{flag.name}": flag.default for flag in fields(Settings)}) | before

    def shown(value: Any) -> str:
        return "not given" if value in (None, []) else str(value)

    return [
        f"  {name}: {shown(before.get(name))} -> {shown(value)}"
        for name, value in now.items()
        if before.get(name) != value
    ]
