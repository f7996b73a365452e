"""What to say about a name that is not a setting: our name for another tool's, or the nearest spelling."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Literal

Spelling = Literal["flag", "yaml", "keyword"]

# Our setting, with its value where the other name implies one: the names in transformers, TRL, PEFT,
# Unsloth, Axolotl and LLaMA-Factory.
_OURS = {
    "model_name_or_path": "model model_name model_id base_model pretrained_model_name_or_path",
    "dtype": "torch_dtype mixed_precision precision",
    "dtype bf16": "bf16",
    "dtype fp16": "fp16",
    "data_path": "data dataset datasets dataset_name train_dataset train_file data_files",
    "eval_data_path": "eval_dataset validation_file",
    "data_output_path": "cache_dir",
    "max_seq_len": "max_length max_seq_length model_max_length cutoff_len sequence_len block_size",
    "max_eval_examples": "max_eval_samples",
    "chat_template": "template chat_template_path",
    "prompt_template": "formatting_func",
    "train_on completion": "completion_only_loss assistant_only_loss train_on_responses_only",
    "train_on all": "train_on_inputs train_on_prompt",
    "per_device_train_batch_size": "batch_size train_batch_size micro_batch_size",
    "num_train_epochs": "epochs num_epochs",
    "seed": "random_state data_seed",
    "learning_rate": "lr",
    "num_warmup_steps": "warmup_steps",
    "lr_scheduler_type": "lr_scheduler",
    "lora_dim": "r rank lora_r lora_rank use_peft use_lora peft_config",
    "lora_module_name": "target_modules lora_target_modules lora_target",
    "lora_init": "init_lora_weights",
    "init_adapter": "adapter_name_or_path",
    "load_in_4bit": "quantization_bit quantization_config",
    "gradient_checkpointing": "use_gradient_checkpointing",
    "zero_stage 3": "fsdp",
    "compile": "torch_compile",
    "save_steps": "save_strategy",
    "eval_steps": "eval_strategy evaluation_strategy",
    "keep_best": "load_best_model_at_end metric_for_best_model",
    "early_stopping_patience": "patience early_stopping_steps",
    "tensorboard_path": "logging_dir",
    "print_loss": "logging_steps",
}
_REMARKS = {
    "Leave it out: sequences are packed wherever the model allows it.": "packing sample_packing padding_free",
    "Leave it out: the same command resumes by itself.": "resume_from_checkpoint",
    "Leave it out: a run trains and evaluates, unless it is given --eval_only.": "do_train do_eval",
    "Leave it out: the optimizer is AdamW.": "optim optimizer",
    "Leave it out: the model's own tokenizer is used.": "tokenizer tokenizer_name processing_class",
    "Leave it out: the kernels are chosen at start-up.": "attn_implementation flash_attn use_liger_kernel",
    "Give the count to the launcher, as in `step1-sft --num_gpus 2`.": "num_gpus nproc_per_node",
}
_ELSEWHERE = {name: ours for ours, names in (_OURS | _REMARKS).items() for name in names.split()}


def spelled(setting: str, spelling: Spelling) -> str:
    name, _, value = setting.partition(" ")
    if spelling == "flag":
        return f"--{setting}"
    if not value:
        return name
    return f"{name}: {value}" if spelling == "yaml" else f"{name}={value if value.isdigit() else repr(value)}"


def is_from_elsewhere(name: str) -> bool:
    return name in _ELSEWHERE


def hint(name: str, known: Collection[str], spelling: Spelling) -> str | None:
    """`known` has the names that would have been accepted."""
    elsewhere = {
        other: ours for other, ours in _ELSEWHERE.items() if ours.split()[0] in known or ours in _REMARKS
    }
    name = name.lower().lstrip("-").replace("-", "_")
    nearest = next(iter(get_close_matches(name, [*known, *elsewhere], n=1, cutoff=0.7)), None)
    if nearest is None:
        return None
    ours = nearest if nearest in known else elsewhere[nearest]
    if ours in _REMARKS:
        return ours if nearest == name else None
    if nearest == name and nearest not in known:
        return f"Use {spelled(ours, spelling)} instead."
    return f"Did you mean {spelled(ours, spelling)}?"
