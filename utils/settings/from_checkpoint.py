"""The settings of the run that wrote a checkpoint."""

from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.settings import version_0_1
from utils.settings.adapter_config import checkpoint_flags, checkpoint_state, checkpoint_template
from utils.settings.flags import FLAGS, Settings
from utils.settings.yaml_file import read_settings


def run_settings(folder: Path) -> dict[str, Any]:
    """The values in an output folder's settings.yaml, if it has one."""
    path = folder / "settings.yaml"
    return read_settings(path) if path.is_file() else {}


def checkpoint_settings(checkpoint: Path, base_model: str | None = None) -> Settings:
    """`base_model` replaces the run's own name for it."""
    # A checkpoint of release 0.1.0 has only the flags that a resumed run may not change.
    stored = checkpoint_state(checkpoint).get("settings")
    values = (stored or run_settings(checkpoint.resolve().parent.parent)) | checkpoint_flags(checkpoint)
    if not stored:
        values = version_0_1.migrated({name: value for name, value in values.items() if value is not None})
    values["chat_template"] = checkpoint_template(checkpoint) or values.get("chat_template")
    base = values["model_name_or_path"] = base_model or values.get("model_name_or_path")
    if not base or (not base_model and Path(base).is_absolute() and not Path(base).is_dir()):
        raise UserError(
            f"The base model of the checkpoint {checkpoint}, {base}, is no longer there."
            if base
            else f"{checkpoint} is apart from its run's settings.yaml, which names the base model.",
            "Put it back, or name the base model: "
            "step1-sft export CHECKPOINT --model_name_or_path BASE --output_dir DIR",
        )
    return Settings(**{name: value for name, value in values.items() if name in FLAGS and value is not None})
