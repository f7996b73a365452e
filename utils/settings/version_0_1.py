"""The flags of version 0.1, whose abbreviations and settings.yaml keep their meaning."""

from collections.abc import Collection
from typing import Any

_WRITTEN = """
    model_name_or_path dtype dropout add_eot_token eot_token trust_remote_code compute_fp32_loss data_path
    sft_only_data_path eval_data_path data_split data_output_path max_seq_len max_eval_examples prompt_column
    response_column chat_template train_on per_device_train_batch_size gradient_accumulation_steps
    per_device_eval_batch_size num_train_epochs max_steps seed learning_rate weight_decay num_warmup_steps
    lr_scheduler_type max_grad_norm lora_dim lora_module_name only_optimize_lora lora_learning_rate lora_alpha
    use_rslora lora_dropout init_adapter load_in_4bit gradient_checkpointing max_tokens_per_micro_batch
    memory_limit_gb zero_stage offload compile deepspeed_config deepspeed output_dir save_dtype
    save_adapter_only save_steps eval_steps report_to enable_tensorboard tensorboard_path print_loss
"""
FLAGS = {*_WRITTEN.split(), "local_rank", "overwrite_output_dir", "check", "preview_data", "config", "help"}
_HEADING = [
    "# Repeat this run with the flags: --config THIS_FILE --output_dir NEW_FOLDER",
    "# null: follows from the model, the data or the machine.",
]


def wrote(text: str, keys: Collection[str]) -> bool:
    """Whether a run of that version wrote this file. One that a person wrote gets today's defaults."""
    has_its_keys = "lora_init" not in keys and all(key in keys for key in _WRITTEN.split())
    return has_its_keys and text.splitlines()[: len(_HEADING)] == _HEADING


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Spells out the defaults that have changed since."""
    if not values.get("lora_dim"):
        return values
    scope = {"only_optimize_lora": False} if values.get("lora_module_name") else {}
    return {"lora_init": "deepspeed_chat"} | scope | values
