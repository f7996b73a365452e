"""Replaces the output folder's result, only once a whole new one exists."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from utils.atomic import flush_to_disk
from utils.errors import UserError
from utils.output.checkpoint_folder import checkpoint_files, checkpoint_steps
from utils.output.folder import OutputFolder, is_log
from utils.output.moves import replace_files
from utils.output.ownership import (
    ADAPTER,
    METRICS,
    RECIPE_LOG,
    RECORD,
    SETTINGS,
    STAGING,
    lies_in,
    read_record,
    record_of_result,
    write_record,
)


def _checkpoint_moves(output: OutputFolder) -> tuple[set[Path], dict[Path, Path]]:
    if not output.is_overwriting:
        return set(), {}
    new = {path: output.path / path.relative_to(output.work) for path in checkpoint_files(output.work)}
    return checkpoint_files(output.path), new


def move_in_checkpoints(output: OutputFolder) -> None:
    """For a node that has no result to save."""
    replace_files(output.path, *_checkpoint_moves(output))


def _move_in(staging: Path, output: OutputFolder) -> None:
    folder, replaceable = output.path, output.replaceable()
    for name in (RECORD, SETTINGS, METRICS, RECIPE_LOG):  # copied from a base model that is a run's output
        (staging / name).unlink(missing_ok=True)
    files = [path for path in staging.rglob("*") if path.is_file()]
    logs = {path for path in replaceable if is_log(path) and path.is_relative_to(output.work)}
    old, new = _checkpoint_moves(output)
    old |= replaceable - logs
    new |= {path: folder / path.relative_to(staging) for path in files}
    if output.is_overwriting:
        new |= {path: folder / path.relative_to(output.work) for path in logs}
    for target in new.values():
        is_taken = os.path.lexists(target) and target not in old
        if is_taken or not lies_in(folder, str(target.parent.relative_to(folder))):
            raise FileExistsError(f"{target} has appeared since the run began, or lies behind a link.")

    record = {name: crc32 for name, crc32 in read_record(folder).items() if folder / name not in old}
    record |= {str(path.relative_to(output.work)): None for path in logs}
    write_record(staging, record | record_of_result(staging, files))
    flush_to_disk(*files)
    old |= set(filter(os.path.lexists, [folder / RECORD]))
    replace_files(folder, old, new | {staging / RECORD: folder / RECORD})


def _rescue(staging: Path) -> Path:
    """Moves it out of the way of the next attempt."""
    with suppress(OSError):
        prefix = time.strftime("unfinished-%Y%m%d-%H%M%S-")
        return staging.rename(tempfile.mkdtemp(prefix=prefix, dir=staging.parent))
    return staging


@contextmanager
def staged(output: OutputFolder) -> Iterator[Path]:
    """A folder to write into, whose contents replace the old result if the block ends well."""
    staging, is_whole = output.path / STAGING, False
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        is_whole = True
        _move_in(staging, output)
        shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        cure = f"What was in {output.path} is unchanged."
        if is_whole:
            cure += f" The new result is complete, in {_rescue(staging)}."
        elif (staging / ADAPTER / "adapter_config.json").exists():
            cure += f" The trained adapter is complete, in {_rescue(staging) / ADAPTER}."
        else:
            shutil.rmtree(staging, ignore_errors=True)
        if steps := checkpoint_steps(output.work):
            cure += f"\nRun again, without --overwrite_output_dir, to resume after step {steps[-1]}."
        raise UserError(f"Saving failed: {error}", cure) from error
