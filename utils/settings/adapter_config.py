"""Reads a PEFT adapter's configuration. Imports no torch, since the settings depend on it."""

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
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def find_adapter(folder: Path) -> Path | None:
    """The folder itself, or the adapter in a run's output folder."""
    return next((path for path in (folder, folder / "adapter") if (path / CONFIG_NAME).is_file()), None)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_NAME
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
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
    folder = find_adapter(given["init_adapter"])
    if folder is None:
        raise UserError(
            f"--init_adapter {given['init_adapter']} has no {CONFIG_NAME}.",
            "Give the folder of a PEFT adapter, or the output folder of a LoRA run.",
        )
    config = read_adapter_config(folder)
    own = {"lora_dim": config["r"], "lora_alpha": config["lora_alpha"], "use_rslora": config["use_rslora"]}
    for name, value in own.items():
        if given.get(name, value) != value:
            raise UserError(
                f"--{name} is {given[name]}, but the adapter in {folder} was made with {value}.",
                f"Leave out --{name}, or give the adapter's value.",
            )
    return {"lora_dropout": config["lora_dropout"]} | given | own | {"init_adapter": folder}
