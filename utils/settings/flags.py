"""The flags, parsed once into frozen, typed settings. Imports no torch, so that --help is instant."""

import argparse
import math
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.settings.values import BadValue, checked, number, shares

SCHEDULES = ("cosine", "linear", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup")
CHAT_TEMPLATES = ("chatml", "model")
DTYPES = ("auto", "bf16", "fp16", "fp32")
DATA_FLAGS = ("data_path", "sft_only_data_path", "eval_data_path")
# These say how a row becomes a prompt and a reply.
READING_FLAGS = (
    *("prompt_column", "response_column", "prompt_template", "response_template"),
    *("system_prompt", "whole_files"),
)
SETTINGS_HEADING = "# Repeat this run with the flags"  # opens the settings.yaml that a run writes


def _flag(group: str, help: str, default: Any = None, **options: Any) -> Any:
    if default is False:
        options.setdefault("action", "store_true")
    return field(default=default, metadata={"group": group, "help": help, **options})


COUNT = number(int, 1)
WHOLE = number(int, 0)
NOT_NEGATIVE = number(float, 0)
POSITIVE = number(float, 0, exclusive=True)
SEED = number(int, 0, 2**32)
RATE = number(float, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field per flag. None means that the value follows from the model, the data or the machine."""

    model_name_or_path: str = _flag("model", "a Hub name, a model folder or a checkpoint", MISSING)
    dtype: str = _flag(
        "model", "auto is bf16 where it runs natively, else fp16 on a GPU, else fp32", "auto", choices=DTYPES
    )
    dropout: float | None = _flag("model", "replaces every dropout rate of the model", type=RATE)
    add_eot_token: bool = _flag("model", "end each example with --eot_token, adding it if it is new", False)
    eot_token: str = _flag("model", "the token of --add_eot_token", "<|endoftext|>")
    trust_remote_code: bool = _flag("model", "allow the model's own Python code to run", False)
    compute_fp32_loss: bool = _flag("model", "accepted; the loss is always computed in fp32", False)

    data_path: tuple[str, ...] = _flag(
        "data",
        "files, folders, quoted globs or Hub sets as NAME[:CONFIG[:SPLIT]] (default: Dahoas/rm-static)",
        (),
        nargs="+",
    )
    sft_only_data_path: tuple[str, ...] = _flag("data", "more data, used whole", (), nargs="*")
    eval_data_path: tuple[str, ...] = _flag(
        "data", "evaluation data, in place of the source's own", (), nargs="+"
    )
    data_split: tuple[float, float, float] | None = _flag(
        "data", "shares of steps 1, 2 and 3 (default: 2,4,4 for the named sets, else all rows)", type=shares
    )
    data_output_path: Path | None = _flag("data", "folder of the token cache", type=Path)
    max_seq_len: int | None = _flag(
        "data",
        "cut examples here (default: 512 for the named sets, else the model's limit, 4096 at most)",
        type=number(int, 2),
    )
    max_eval_examples: int | None = _flag("data", "evaluate on at most this many examples", type=COUNT)
    prompt_column: str | None = _flag("data", "the column of prompts, if it is not recognised")
    response_column: str | None = _flag("data", "the column of replies, if it is not recognised")
    prompt_template: str | None = _flag("data", "Jinja that writes the prompt from a row's fields")
    response_template: str | None = _flag("data", "Jinja that writes the reply from a row's fields")
    system_prompt: str | None = _flag("data", "the system message of conversations that have none")
    whole_files: bool = _flag("data", "read each .txt file as one document, not one a line", False)
    chat_template: Path | None = _flag(
        "data", "a Jinja file, chatml, or model for the model's own template", type=Path
    )
    train_on: str | None = _flag(
        "data",
        "which tokens are scored (default: all for prompt/chosen data and text, else completion)",
        choices=("all", "completion"),
    )
    preview_data: int | None = _flag(
        "data", "show the counts and N examples, then exit", type=WHOLE, metavar="N"
    )

    per_device_train_batch_size: int = _flag(
        "steps", "times accumulation and ranks: examples a step", 16, type=COUNT
    )
    gradient_accumulation_steps: int = _flag("steps", "multiplies the examples in a step", 1, type=COUNT)
    per_device_eval_batch_size: int | None = _flag(
        "steps", "most examples in an evaluation batch (default: what the token budget holds)", type=COUNT
    )
    num_train_epochs: float = _flag("steps", "passes over the data, such as 3 or 0.5", 1, type=POSITIVE)
    max_steps: int | None = _flag("steps", "take this many steps, in place of --num_train_epochs", type=COUNT)
    seed: int = _flag("steps", "decides the split, the order, the adapters and dropout", 1234, type=SEED)

    learning_rate: float | None = _flag(
        "optimizer", "default: 1e-3 with LoRA, 1e-5 without", type=NOT_NEGATIVE
    )
    weight_decay: float = _flag(
        "optimizer", "AdamW's decay; biases and norms have none", 0.0, type=NOT_NEGATIVE
    )
    num_warmup_steps: int = _flag("optimizer", "steps over which the rate rises", 0, type=WHOLE)
    warmup_ratio: float = _flag("optimizer", "the same, as a share of all steps", 0.0, type=RATE)
    lr_scheduler_type: str = _flag("optimizer", "how the rate changes", "cosine", choices=SCHEDULES)
    max_grad_norm: float = _flag(
        "optimizer", "clip gradients to this norm; 0 does not clip", 1.0, type=NOT_NEGATIVE
    )

    lora_dim: int = _flag("LoRA", "the rank; 0 fine-tunes every weight", 0, type=WHOLE)
    lora_module_name: tuple[str, ...] = _flag(
        "LoRA",
        "adapt the layers and experts whose names contain one of these, or all-linear (default: the blocks')",
        (),
        nargs="+",
    )
    only_optimize_lora: bool | None = _flag(
        "LoRA",
        "freeze embeddings, biases and norms (default: yes, except for OPT or a scope of whole blocks)",
        action=argparse.BooleanOptionalAction,
    )
    lora_learning_rate: float | None = _flag(
        "LoRA", "the adapters' rate (default: 5e-4, or --learning_rate if only they train)", type=NOT_NEGATIVE
    )
    lora_alpha: float = _flag("LoRA", "the adapters' update is scaled by alpha / rank", 1.0, type=POSITIVE)
    use_rslora: bool = _flag("LoRA", "scale by alpha / sqrt(rank) instead", False)
    lora_init: str | None = _flag(
        "LoRA",
        "how the adapters start (default: peft if alpha is not 1 or rsLoRA is on, else deepspeed_chat)",
        choices=("peft", "deepspeed_chat"),
    )
    lora_dropout: float = _flag("LoRA", "dropout on the adapters' input", 0.0, type=RATE)
    init_adapter: Path | None = _flag(
        "LoRA",
        "go on from this PEFT adapter or checkpoint, with its rank, scaling and layers",
        type=Path,
        metavar="DIR",
    )
    load_in_4bit: bool = _flag(
        "LoRA", "QLoRA: keep the frozen linear layers in NF4; needs bitsandbytes", False
    )
    load_in_8bit: bool = _flag(
        "LoRA", "keep and multiply the frozen linear layers in int8: smaller and faster, but inexact", False
    )

    gradient_checkpointing: bool = _flag(
        "memory", "checkpoint every block's activations (default: as few as will fit)", False
    )
    max_tokens_per_micro_batch: int | None = _flag(
        "memory", "the token budget (default: planned)", type=COUNT
    )
    memory_limit_gb: float | None = _flag("memory", "use at most this many GiB per rank", type=POSITIVE)

    zero_stage: int = _flag("engine", "the ZeRO stage", 0, type=WHOLE, choices=(0, 1, 2, 3))
    offload: bool = _flag(
        "engine", "keep the optimizer in host memory, and at stage 3 the weights too", False
    )
    compile: bool | None = _flag(
        "engine",
        "fuse the blocks with torch.compile (default: on a GPU, if the run is long enough to repay it); "
        "--no-compile also turns off the Triton kernels",
        action=argparse.BooleanOptionalAction,
    )
    cuda_graphs: bool = _flag(
        "engine",
        "replay small steps as CUDA graphs, where the host would hold the GPU up (experimental)",
        False,
    )
    deepspeed_config: Path | None = _flag(
        "engine", "a JSON file laid over the generated configuration", type=Path
    )
    deepspeed: bool = _flag("engine", "accepted; DeepSpeed is always used", False)
    local_rank: int = _flag("engine", "passed by the deepspeed launcher", -1, type=number(int, -1))

    output_dir: Path = _flag("output", "where the model goes", Path("output"), type=Path)
    overwrite_output_dir: bool = _flag(
        "output", "start afresh, and replace the earlier result once the new one is whole", False
    )
    save_dtype: str = _flag(
        "output",
        "auto is the dtype of the base model, rounded so as to keep the update",
        "auto",
        choices=DTYPES,
    )
    save_adapter_only: bool = _flag("output", "save the PEFT adapter and no merged model", False)
    save_steps: int | None = _flag(
        "output", "checkpoint every N steps (default: about every ten minutes)", type=COUNT, metavar="N"
    )
    eval_steps: int | None = _flag("output", "also evaluate every N steps", type=COUNT, metavar="N")
    eval_at_end_only: bool = _flag("output", "skip the evaluations before training and after epochs", False)
    keep_best: bool = _flag("output", "save the evaluated step with the lowest loss, not the last", False)
    early_stopping_patience: int | None = _flag(
        "output", "as --keep_best, and stop after N evaluations without a lower loss", type=COUNT, metavar="N"
    )
    eval_only: bool = _flag(
        "output", "evaluate a model, adapter or checkpoint, write each example's loss, and exit", False
    )
    report_to: tuple[str, ...] = _flag(
        "output", "accelerate's trackers, such as wandb or mlflow", (), nargs="+"
    )
    enable_tensorboard: bool = _flag("output", "write TensorBoard curves", False)
    tensorboard_path: Path = _flag("output", "their folder", Path("step1_tensorboard"), type=Path)
    print_loss: bool = _flag("output", "print a line for every step", False)
    check: bool = _flag(
        "output", "check the machine, data and memory plan without loading weights, then exit", False
    )

    def __post_init__(self) -> None:
        for name in FLAGS:
            object.__setattr__(self, name, checked_setting(name, getattr(self, name), f"--{name}"))
        lora_flags = {
            "--only_optimize_lora": self.only_optimize_lora,
            "--save_adapter_only": self.save_adapter_only,
            "--lora_alpha": self.lora_alpha != 1,
            "--use_rslora": self.use_rslora,
            "--lora_dropout": self.lora_dropout,
            "--load_in_4bit": self.load_in_4bit,
            "--load_in_8bit": self.load_in_8bit,
        }
        for name, given in lora_flags.items():
            if given and not self.lora_dim:
                raise UserError(f"{name} needs LoRA, which is off.", f"Add --lora_dim 128, or remove {name}.")
        if self.load_in_4bit and self.load_in_8bit:
            raise UserError("--load_in_4bit and --load_in_8bit are both given.", "Keep one of them.")
        if self.offload and self.zero_stage == 0:
            raise UserError(
                "--offload needs ZeRO stage 1, 2 or 3.", "Add --zero_stage 2, or remove --offload."
            )
        if self.add_eot_token and not self.eot_token.strip():
            raise UserError("--eot_token is empty.", "Give a token, such as '<|endoftext|>'.")
        if self.num_warmup_steps and self.warmup_ratio:
            raise UserError("--num_warmup_steps and --warmup_ratio are both given.", "Keep one of them.")
        for name in ("eval_steps", "keep_best", "early_stopping_patience"):
            if self.eval_at_end_only and getattr(self, name):
                raise UserError(f"--eval_at_end_only and --{name} are both given.", "Keep one of them.")
        if self.eval_only and self.eval_data_path:
            object.__setattr__(self, "data_path", ())
            object.__setattr__(self, "sft_only_data_path", ())
        elif not self.data_path and not self.sft_only_data_path:
            object.__setattr__(self, "data_path", ("Dahoas/rm-static",))

    def examples_per_step(self, ranks: int) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks

    def warmup_steps(self, steps: int) -> int:
        return self.num_warmup_steps or math.ceil(round(self.warmup_ratio * steps, 9))

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.early_stopping_patience is not None

    @property
    def chat_template_name(self) -> str | None:
        """Set if --chat_template is a name and not a file. A file of that name comes first."""
        path = self.chat_template
        return str(path) if path and str(path) in CHAT_TEMPLATES and not path.is_file() else None


FLAGS = {flag.name: flag for flag in fields(Settings)}
WITHOUT_LORA: dict[str, Any] = {
    name: flag.default
    for name, flag in FLAGS.items()
    if flag.metadata["group"] == "LoRA" or name == "save_adapter_only"
}


def checked_setting(name: str, value: Any, label: str) -> Any:
    """`label` is how the user wrote the setting, and where."""
    try:
        return checked(FLAGS[name], value)
    except BadValue as error:
        raise UserError(f"{label}: {error}.") from None
