"""Writes settings.yaml, with which a run can be repeated."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from utils.atomic import replace_file
from utils.data.sources.resolve import from_any_folder
from utils.settings import Settings
from utils.settings.flags import DATA_FLAGS, SETTINGS_HEADING

# These describe one launch and not the run. Repeating a run must not overwrite its result unasked.
_NOT_WRITTEN = ("local_rank", "overwrite_output_dir", "check", "preview_data", "eval_only")


def _portable(name: str, value: Any) -> Any:
    if name in DATA_FLAGS:
        return [from_any_folder(source) for source in value]
    if name == "data_split" and value:
        return ",".join(str(share).removesuffix(".0") for share in value)
    if isinstance(value, Path) or (name == "model_name_or_path" and Path(value).is_dir()):
        return str(Path(value).absolute())
    return list(value) if isinstance(value, tuple) else value


def portable_values(settings: Settings) -> dict[str, Any]:
    """Every setting as plain data, with paths that mean the same from any folder."""
    names = (flag.name for flag in fields(Settings) if flag.name not in _NOT_WRITTEN)
    values = {name: _portable(name, getattr(settings, name)) for name in names}
    return values | {"chat_template": settings.chat_template_name or values["chat_template"]}


def write_settings(settings: Settings, path: Path) -> None:
    """A file that already says the same stays, with any comments that the user has added."""
    values = portable_values(settings)
    with suppress(OSError, yaml.YAMLError):
        if yaml.safe_load(path.read_bytes()) == values:
            return
    heading = f"{SETTINGS_HEADING}: --config THIS_FILE --output_dir NEW_FOLDER\n"
    heading += "# null: follows from the model, the data or the machine.\n"
    replace_file(path, (heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)).encode())
