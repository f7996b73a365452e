"""What may differ between a run and its continuation. A flag that is not listed here may not."""

import json
import shlex
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers.utils import cached_file

from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.model.transforms.trainable import Choices
from utils.settings import Settings
from utils.settings.flags import DATA_FLAGS, READING_FLAGS

# The stored memory plan holds only while these stay as they were.
PLAN_FLAGS = (
    *("zero_stage", "offload", "deepspeed_config"),
    *("gradient_checkpointing", "max_tokens_per_micro_batch", "memory_limit_gb"),
)
MAY_CHANGE = (
    *PLAN_FLAGS,
    *("compile", "cuda_graphs", "per_device_eval_batch_size", "data_output_path"),
    # Only the examples in a step count.
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    # Judged by their contents, so that files may move.
    *("model_name_or_path", *DATA_FLAGS, "chat_template", *READING_FLAGS),
    *("output_dir", "overwrite_output_dir", "save_steps", "save_dtype", "save_adapter_only"),
    *("eval_steps", "eval_at_end_only"),
    *("report_to", "enable_tensorboard", "tensorboard_path", "print_loss", "check"),
    *("deepspeed", "local_rank", "compute_fp32_loss", "trust_remote_code"),
)
TRAINING_DATA, EVALUATION_DATA, CONFIG = "training data", "evaluation data", "config.json"
_LORA_INIT = "--lora_init"  # stored for settings.yaml, but a checkpoint's weights replace the initial ones
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path")  # in config.json
_SAMPLE_ELEMENTS = 64


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=lambda v: str(v.resolve() if isinstance(v, Path) else v)))


def _describe(examples: Examples) -> str:
    checksum = 0
    for array in (examples.tokens, examples.loss_mask, examples.offsets):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{len(examples):,} examples, {len(examples.tokens):,} tokens, checksum {checksum:08x}"


def describe_config(name: str) -> dict[str, Any]:
    """The file's values, since the configuration object gains others with each transformers release."""
    values = json.loads(Path(cached_file(name, CONFIG, local_files_only=True)).read_bytes())
    return {CONFIG: {key: value for key, value in values.items() if key not in _NOT_OF_THE_MODEL}}


def describe_run(settings: Settings, data: PreparedData, ranks: int) -> dict[str, Any]:
    """All that must stay the same, apart from the model."""
    fixed = {f"--{name}": value for name, value in vars(settings).items() if name not in MAY_CHANGE}
    return _as_stored(fixed) | {
        "examples per step (batch size x accumulation x ranks)": settings.examples_per_step(ranks),
        TRAINING_DATA: _describe(data.train),
        EVALUATION_DATA: _describe(data.eval),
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


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A line for each. A flag that is newer than the checkpoint was at its default."""
    before = _as_stored({f"--{flag.name}": flag.default for flag in fields(Settings)}) | before
    pairs = {
        name: (before.get(name), value) for name, value in now.items() if name not in (CONFIG, _LORA_INIT)
    }
    if CONFIG in before and CONFIG in now:  # release 0.1.0 did not store it
        old, new = before[CONFIG], now[CONFIG]
        pairs |= {f"{key} in {CONFIG}": (old.get(key), new.get(key)) for key in old | new}

    def shown(value: Any) -> str:
        return "not given" if value in (None, []) else str(value)

    return {
        name: f"  {name}: {shown(old)} -> {shown(new)}" for name, (old, new) in pairs.items() if old != new
    }


def is_from_release_0_1(state: dict[str, Any]) -> bool:
    return "choices" not in state


def flags_as_begun(state: dict[str, Any], settings: Settings, adapters_only: bool) -> dict[str, Any]:
    """The stored values of the flags that may be given otherwise now, since that has no effect.

    `adapters_only` is what the flags would choose for a new run.
    """
    run = state["run"]
    begun = {_LORA_INIT: run.get(_LORA_INIT, "deepspeed_chat" if settings.lora_dim else None)}
    if adapters_only == Choices.from_checkpoint(state).adapters_only:
        begun["--only_optimize_lora"] = run["--only_optimize_lora"]
    return begun


def advice_for_other_tokens(state: dict[str, Any], checkpoint: Path) -> str:
    """For a run whose flags and model are unchanged, and whose training data is not."""
    is_old = is_from_release_0_1(state)
    lines = [
        "Either the data has changed, or this release reads it otherwise than 0.1.0 did: see CHANGELOG.md."
        if is_old
        else "The data, the tokenizer or the chat template has changed. Restore it to resume."
    ]
    path = shlex.quote(str(checkpoint))
    flag = "--init_adapter" if state["run"]["--lora_dim"] else "--model_name_or_path"
    lines += [
        "To go on from the checkpoint's weights, with a new optimizer and schedule, "
        f"add: {flag} {path} --output_dir NEW_FOLDER",
        f"To save them as a model: step1-sft export {path} --output_dir NEW_FOLDER",
    ]
    return "\n".join([*lines, "To start afresh, choose another --output_dir or add --overwrite_output_dir."])
