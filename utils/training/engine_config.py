"""DeepSpeed's configuration.

At stage 0 the trainable parameters are fp32, since DeepSpeed would otherwise sum their gradients in 16 bits.
Under ZeRO they have the run's dtype, and the master weights and the sum of the gradients are fp32.
"""

import json
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.machine.memory_plan import BUCKET_ELEMENTS, ZERO3_LIVE_ELEMENTS, ZERO3_STEP_ELEMENTS, MemoryPlan
from utils.settings import Settings

Config = dict[str, Any]

_DECIDED_ELSEWHERE = {
    "optimizer": "--learning_rate and --weight_decay",
    "scheduler": "--lr_scheduler_type and --num_warmup_steps",
    "data_types": "--dtype",
    "torch_autocast": "--dtype",
    "amp": "--dtype",
}


def _without_auto(config: Config) -> Config:
    """Files written for transformers' Trainer say "auto" for whatever the flags decide."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in config.items() if v != "auto"}


def _read(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--deepspeed_config {path} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f"--deepspeed_config {path} must hold a JSON object.")
    return _without_auto(config)


def read_overlay(settings: Settings, dtype: str, ranks: int) -> Config:
    """The user's file, less what it merely repeats from the flags. A contradiction is an error."""
    if settings.deepspeed_config is None:
        return {}
    overlay = _read(settings.deepspeed_config)

    def conflict(key: str, value: Any, flags: str) -> UserError:
        return UserError(
            f"{settings.deepspeed_config} sets {key} to {json.dumps(value)}, which conflicts with {flags}.",
            "Remove it from the file, or change the flags to match.",
        )

    def section(parent: Config, key: str) -> Config:
        if not isinstance(value := parent.get(key, {}), dict):
            raise UserError(f"In {settings.deepspeed_config}, {key} must be a JSON object.")
        return value

    zero = section(overlay, "zero_optimization")
    repeats = [
        (
            overlay,
            "train_batch_size",
            settings.examples_per_step(ranks),
            "the batch size and accumulation flags",
        ),
        (
            overlay,
            "train_micro_batch_size_per_gpu",
            settings.per_device_train_batch_size,
            "--per_device_train_batch_size",
        ),
        (
            overlay,
            "gradient_accumulation_steps",
            settings.gradient_accumulation_steps,
            "--gradient_accumulation_steps",
        ),
        (overlay, "gradient_clipping", settings.max_grad_norm, "--max_grad_norm"),
        (zero, "stage", settings.zero_stage, "--zero_stage"),
    ]
    for parent, key, wanted, flags in repeats:
        if (value := parent.pop(key, wanted)) != wanted:
            raise conflict(key, value, f"{flags} ({wanted})")
    for key, name in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        if (value := section(overlay, key).get("enabled", dtype == name)) != (dtype == name):
            raise conflict(f"{key}.enabled", value, f"--dtype ({dtype})")
        overlay.pop(key, None)
    for key, wanted in (
        ("offload_optimizer", settings.offload),
        ("offload_param", settings.offload and settings.zero_stage == 3),
    ):
        if (
            (value := section(zero, key).get("device")) not in (None, "none")
        ) != wanted and value is not None:
            raise conflict(f"{key}.device", value, "--offload")
    for key, flags in _DECIDED_ELSEWHERE.items():
        if key in overlay:
            raise conflict(key, overlay[key], flags)
    return overlay


def _lay_over(base: Config, overlay: Config) -> Config:
    merged = dict(base)
    for key, value in overlay.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _lay_over(base[key], value) if both_sections else value
    return merged


def make_config(settings: Settings, plan: MemoryPlan, dtype: str, trainable: int, overlay: Config) -> Config:
    zero: Config = {
        "stage": plan.zero_stage,
        "reduce_bucket_size": min(BUCKET_ELEMENTS, max(trainable, 2**16)),
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }
    if plan.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": plan.pinned}
    if plan.zero_stage == 3:
        zero |= {
            "stage3_max_live_parameters": ZERO3_LIVE_ELEMENTS,
            "stage3_max_reuse_distance": ZERO3_LIVE_ELEMENTS,
            "sub_group_size": ZERO3_STEP_ELEMENTS,
            "memory_efficient_linear": False,  # ours already is
        }
        if plan.offload:
            zero["offload_param"] = {"device": "cpu", "pin_memory": plan.pinned}
    config = {
        # The number of micro-batches varies, so each step marks its own boundary.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # At stage 0 the step clips, since DeepSpeed would apply a gradient that is not finite.
        "gradient_clipping": settings.max_grad_norm if plan.zero_stage else 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # that one needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it would synchronize on every micro-batch
    }
    if plan.zero_stage and dtype != "fp32":
        # Stages 1 and 2 read the dtype off the parameters. Told of bf16, stage 1 would take another
        # optimizer, which cannot skip a step. fp16's loss scale is ours.
        config[dtype] = {"enabled": plan.zero_stage == 3} | ({"loss_scale": 1} if dtype == "fp16" else {})
        config |= {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": dtype}
    return _lay_over(config, overlay)
