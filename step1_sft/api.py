"""`train`: a run, started from Python."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from step1_sft.child import run_child
from step1_sft.command import APP, check_num_gpus
from step1_sft.errors import RunFailed, UserError
from step1_sft.result import Result
from step1_sft.rows import Data, PathLike, labelled_sources, save_rows


def train(
    *,
    model_name_or_path: PathLike | None = None,
    data_path: Data | None = None,
    sft_only_data_path: Data | None = None,
    eval_data_path: Data | None = None,
    num_gpus: int = 1,
    **settings: Any,
) -> Result:
    """Fine-tunes a model in a child process, showing its log as it goes.

    The keywords are the flags of `step1-sft --help`, such as `lora_dim=16` and `output_dir="tuned"`; None
    leaves the default. A data argument is a path, a Hub name, a `datasets.Dataset` or `DatasetDict`, a pandas
    DataFrame, a list of dicts, or a list of any of these. `num_gpus` is the number of ranks to start here.

    With `eval_only=True` nothing is trained, and the result has each example's loss.

    An interrupt saves a checkpoint before KeyboardInterrupt is raised, and the same call then resumes.

    Raises:
        UserError: the settings, the data, the model or the machine need something put right.
        RunFailed: the run crashed, or was ended from outside.
    """
    ranks = check_num_gpus(num_gpus)
    data = {
        "data_path": data_path,
        "sft_only_data_path": sft_only_data_path,
        "eval_data_path": eval_data_path,
    }
    sources = {name: labelled_sources(name, value) for name, value in data.items() if value is not None}
    if sources.get("data_path") == {} and not sources.get("sft_only_data_path"):
        raise UserError("data_path has no rows.")  # the default data must not take their place
    in_memory = {
        label: source
        for labelled in sources.values()
        for label, source in labelled.items()
        if not isinstance(source, str | os.PathLike)
    }

    def keywords(paths: Mapping[str, PathLike]) -> dict[str, Any]:
        return {name: [paths.get(label, s) for label, s in found.items()] for name, found in sources.items()}

    # Checked first, with labels in place of the rows, since saving those can take a while.
    given = {"model_name_or_path": model_name_or_path, **settings}
    checked = _check(given | keywords({label: label for label in in_memory}), bool(in_memory))
    saved = {label: save_rows(label, rows, Path(checked["cache"])) for label, rows in in_memory.items()}
    chosen = run_child(checked["values"] | json.loads(_as_json(keywords(saved))), ranks)
    output_dir = chosen or Path(checked["output_dir"])
    return Result.read(output_dir) if checked["has_result"] else Result(output_dir)


def _as_json(keywords: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, set | frozenset):  # PEFT keeps its target modules in one
            return sorted(value, key=str)
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays
            return value.tolist()
        return {"an object of type": type(value).__name__}  # refused, after the keyword's name is checked

    return json.dumps(keywords, default=plain, skipkeys=True)


def _check(keywords: dict[str, Any], needs_cache: bool) -> dict[str, Any]:
    """The answer of check_keywords.py."""
    script = Path(__file__).with_name("check_keywords.py")
    request = _as_json({"app": APP, "keywords": keywords, "needs_cache": needs_cache})
    done = subprocess.run([sys.executable, "-P", script], input=request, capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(f"The settings could not be checked:\n{done.stderr}")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise UserError(answer["error"])
    return answer
