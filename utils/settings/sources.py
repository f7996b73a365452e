"""From the values that flags or keywords give, and their --config, to a run's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.settings.adapter_config import with_adapter_settings
from utils.settings.flags import FLAGS, Settings, checked_setting
from utils.settings.hints import hint


def with_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's values, overridden by those given beside it."""
    values = dict(given)
    if "config" not in values:
        return values
    from utils.settings.yaml_file import read_settings  # importing yaml would slow --help

    return read_settings(values.pop("config")) | values


def make_settings(values: dict[str, Any]) -> Settings:
    if "model_name_or_path" not in values:
        raise UserError("--model_name_or_path is required.", "Give a Hub name or a model folder.")
    return Settings(**with_adapter_settings(values) if "init_adapter" in values else values)


def read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the keywords of `step1_sft.train` give. None leaves the default."""
    known = [*FLAGS, "config", "num_gpus"]
    if unknown := [name for name in keywords if name not in known]:
        lines = (f"{name} is not a setting. {hint(name, known, 'keyword') or ''}".strip() for name in unknown)
        raise UserError("\n".join(lines), "The keywords are the flags that `step1-sft --help` lists.")
    given = {name: value for name, value in keywords.items() if value is not None}
    values = {name: checked_setting(name, value, name) for name, value in given.items() if name != "config"}
    if "config" in given:
        if not isinstance(given["config"], str):
            raise UserError("config takes the path of a YAML file.", "Pass a dict as train(**settings).")
        values["config"] = Path(given["config"]).expanduser()
    return with_config(values)
