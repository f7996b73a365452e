"""The command that trains a finished run's result further."""

import os
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.output.checkpoint_folder import own_checkpoints
from utils.output.ownership import ADAPTER, SETTINGS, own_paths, weight_files
from utils.settings import Settings
from utils.settings.command_line import as_flags
from utils.settings.flags import WITHOUT_LORA
from utils.settings.from_checkpoint import run_settings


def _program() -> list[str]:
    main = Path(__file__).resolve().parents[2] / "main.py"
    if main.parent.parent.name == "step1_sft":  # installed
        return ["step1-sft"]
    return ["python", main.name if main.parent == Path.cwd() else str(main)]


def _rest(settings: Settings, earlier: Settings) -> dict[str, Any]:
    """Of a longer run than the finished one, what is left. Otherwise, as much again."""
    if settings.max_steps and earlier.max_steps and settings.max_steps > earlier.max_steps:
        return {"max_steps": settings.max_steps - earlier.max_steps}
    more = round(settings.num_train_epochs - earlier.num_train_epochs, 9)
    return {"num_train_epochs": more} if more > 0 and not (settings.max_steps or earlier.max_steps) else {}


def command_to_go_on(settings: Settings) -> str | None:
    """None unless the output folder holds a run's result from the same model."""
    folder = settings.output_dir
    if folder / SETTINGS not in own_paths(folder):
        return None
    try:
        earlier = Settings(**run_settings(folder))
    except (UserError, TypeError):  # the file has been edited
        return None
    if len({os.path.realpath(each.model_name_or_path) for each in (settings, earlier)}) > 1:
        return None
    result = folder / ADAPTER if earlier.lora_dim else folder
    start = result if weight_files(result) else next(reversed(own_checkpoints(folder)), None)
    if start is None:
        return None
    changes: dict[str, Any] = WITHOUT_LORA | {"model_name_or_path": str(start)}
    if earlier.lora_dim:
        changes = {name: getattr(earlier, name) for name in ("lora_dim", "lora_alpha", "use_rslora")}
        changes["init_adapter"] = start
    names = (folder.parent / f"{folder.name or 'output'}-{number}" for number in count(2))
    changes["output_dir"] = next(name for name in names if not os.path.lexists(name))
    return shlex.join([*_program(), *as_flags(replace(settings, **changes | _rest(settings, earlier)))])
