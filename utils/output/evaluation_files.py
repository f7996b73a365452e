"""What --eval_only writes: a new folder each time, so that it replaces nothing."""

import json
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.output.ownership import SUMMARY

EXAMPLES = "examples.jsonl"
# Set by step1_sft.train, which reads the folder's path from this file.
_RESULT_FILE_VARIABLE = "STEP1_SFT_RESULT_FILE"


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = parent / ("evaluation" if number == 1 else f"evaluation-{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def write_evaluation(output_dir: Path, summary: dict[str, Any], examples: Iterable[dict[str, Any]]) -> Path:
    try:
        folder = _new_folder(output_dir)
        with (folder / EXAMPLES).open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(example, ensure_ascii=False) + "\n" for example in examples)
        (folder / SUMMARY).write_text(json.dumps(summary, indent=2))
    except OSError as error:
        raise UserError(
            f"The evaluation cannot be written to {output_dir}: {error}", "Choose another --output_dir."
        ) from error
    if path := os.environ.get(_RESULT_FILE_VARIABLE):
        Path(path).write_bytes(os.fsencode(folder.absolute()))
    return folder
