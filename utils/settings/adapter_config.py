"""Reads the configuration of a PEFT adapter, or the same facts from a LoRA run's checkpoint.

Imports no torch, since the settings depend on it.
"""

import json
import math
from pathlib import Path
from typing import Any

from utils.errors import UserError

CONFIG_NAME = "adapter_config.json"
# Each makes the adapter something other than one scaled low-rank update beside an unchanged weight.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_CHECKPOINT_STATE = "state.json"
CHECKPOINT_TEMPLATE = "chat_template.jinja"  # a copy of the file of --chat_template


def find_adapter(folder: Path) -> Path | None:
    """The folder itself, or the adapter in a run's output folder."""
    return next((path for path in (folder, folder / "adapter") if (path / CONFIG_NAME).is_file()), None)


def is_checkpoint(folder: Path) -> bool:
    return not (folder / CONFIG_NAME).is_file() and (folder / _CHECKPOINT_STATE).is_file()


def find_adapter_tokenizer(adapter: Path) -> Path | None:
    """The folder of the tokenizer that an adapter was trained with: its own, or the merged model's."""
    if is_checkpoint(adapter):
        start = started_from(adapter)
        return start and find_adapter_tokenizer(start)
    folders = [adapter, adapter.absolute().parent] if adapter.absolute().name == "adapter" else [adapter]
    return next((folder for folder in folders if (folder / "tokenizer_config.json").is_file()), None)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def last_checkpoint(output_dir: Path) -> Path | None:
    states = output_dir.glob(f"checkpoints/step-*[0-9]/{_CHECKPOINT_STATE}")
    return max((state.parent for state in states), default=None)


def checkpoint_state(folder: Path) -> dict[str, Any]:
    state = _read_json(folder / _CHECKPOINT_STATE)
    if not (isinstance(state, dict) and isinstance(state.get("run"), dict)):
        raise UserError(f"{folder} is neither an adapter nor a checkpoint of this program.")
    return state


def checkpoint_flags(folder: Path) -> dict[str, Any]:
    """The settings that a resumed run may not change."""
    return {name.removeprefix("--"): value for name, value in checkpoint_state(folder)["run"].items()}


def checkpoint_template(folder: Path) -> Path | None:
    """The --chat_template that gives the tokens of the checkpoint's run."""
    if (folder / CHECKPOINT_TEMPLATE).is_file():
        return folder / CHECKPOINT_TEMPLATE
    name = checkpoint_state(folder).get("settings", {}).get("chat_template")
    return Path(name) if name else None


def started_from(checkpoint: Path) -> Path | None:
    """The --init_adapter of a checkpoint's run. What came with it and stayed frozen is only there."""
    named = checkpoint_flags(checkpoint).get("init_adapter")
    if named and (not Path(named).is_dir() or Path(named).samefile(checkpoint)):
        raise UserError(
            f"The run of {checkpoint} began with --init_adapter {named}, which is no longer there.",
            "Put it back, since a checkpoint holds only what was training.",
        )
    return Path(named) if named else None


def _checkpoint_config(folder: Path) -> dict[str, Any]:
    flags = checkpoint_flags(folder)
    if not flags.get("lora_dim"):
        raise UserError(
            f"{folder} is the checkpoint of a run without LoRA, so it holds no adapter.",
            "Give it as --model_name_or_path instead.",
        )
    config = {key: flags[key] for key in ("lora_alpha", "use_rslora", "lora_dropout") if key in flags}
    # A checkpoint stores a tied weight once.
    return config | {"peft_type": "LORA", "r": flags["lora_dim"], "ensure_weight_tying": True}


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if is_checkpoint(folder):
        path, config = folder / _CHECKPOINT_STATE, _checkpoint_config(folder)
    else:
        path, config = folder / CONFIG_NAME, _read_json(folder / CONFIG_NAME)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise UserError(f"{path} does not describe a LoRA adapter.", 'Its peft_type must be "LORA".')
    variants = [key for key in _VARIANTS if config.get(key)]
    if config.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        variants.append("init_lora_weights")
    if variants:
        raise UserError(
            f"{path} sets {variants[0]} to {config[variants[0]]!r:.60}, and only plain LoRA is supported.",
            "Merge the adapter into its model with PEFT, and use that model.",
        )
    config = {"lora_dropout": 0.0, "use_rslora": False} | config
    rank, alpha, dropout = config.get("r"), config.get("lora_alpha"), config["lora_dropout"]
    valid = {
        "r": type(rank) is int and rank > 0,
        "lora_alpha": isinstance(alpha, int | float) and 0 < alpha < math.inf,
        "lora_dropout": isinstance(dropout, int | float) and 0 <= dropout < 1,
        "use_rslora": isinstance(config["use_rslora"], bool),
    }
    for key, is_valid in valid.items():
        if not is_valid:
            raise UserError(f"In {path}, {key} cannot be {config.get(key)!r:.60}.", "Restore PEFT's file.")
    return config


def with_adapter_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The flags given beside --init_adapter, completed with the adapter's own rank, scaling and dropout."""
    named = given["init_adapter"]
    folder = named if is_checkpoint(named) else find_adapter(named)
    if folder is None:
        last = last_checkpoint(named)
        raise UserError(
            f"--init_adapter {named} has no {CONFIG_NAME}.",
            f"To go on from the last checkpoint in it, give {last}."
            if last
            else "Give the folder of a PEFT adapter, or a LoRA run's output folder or checkpoint.",
        )
    config = read_adapter_config(folder)
    own = {"lora_dim": config["r"], "lora_alpha": config["lora_alpha"], "use_rslora": config["use_rslora"]}
    if is_checkpoint(folder) and (flags := checkpoint_flags(folder)).get("add_eot_token"):
        # A checkpoint has no tokenizer, and its rows are those of this token.
        own |= {"add_eot_token": True, "eot_token": flags.get("eot_token")}
    for name, value in own.items():
        if given.get(name, value) != value:
            raise UserError(
                f"--{name} is {given[name]}, but the adapter in {folder} was made with {value}.",
                f"Leave out --{name}, or give the adapter's value.",
            )
    defaults = {"lora_dropout": config["lora_dropout"]}
    if is_checkpoint(folder) and (template := checkpoint_template(folder)):
        defaults["chat_template"] = template
    return defaults | given | own | {"init_adapter": folder}
