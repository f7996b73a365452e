"""The output folder: its lock, where in it a run works, and whether the run may write there."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from utils.errors import UserError
from utils.output import checkpoint_folder as checkpoints
from utils.output.inputs import refuse_input_as_output, refuse_replacing_inputs
from utils.output.moves import undo_moves, was_interrupted
from utils.output.ownership import (
    ADAPTER,
    ASIDE,
    METRICS,
    PICTURE,
    RECIPE_LOG,
    RECORD,
    REPLACED,
    SETTINGS,
    STAGING,
    SUMMARY,
    add_to_record,
    loadable_files,
    model_files,
    own_paths,
    read_record,
    weight_files,
    write_record,
)
from utils.settings import Settings

_LOCK = ".lock"
LOGS = (SETTINGS, METRICS, PICTURE)


def is_log(path: Path) -> bool:
    """What a run writes while it trains, as opposed to its result."""
    return path.name in (SETTINGS, METRICS) or path.name.startswith("events.out.tfevents.")


@dataclass(frozen=True)
class OutputFolder:
    """`work` takes the logs and checkpoints. It is a subfolder while there is an earlier result to keep."""

    path: Path
    work: Path

    @property
    def is_overwriting(self) -> bool:
        return self.work != self.path

    def replaceable(self) -> set[Path]:
        """The files that give way to the result, apart from checkpoints. A recipe's log is only added to."""
        own = {path for path in own_paths(self.path) if path.is_file()} - {self.path / RECIPE_LOG}
        return own | (model_files(self.path) if self.is_overwriting else set())

    def while_training(self, path: Path) -> Path:
        """Where to write what belongs at `path` once the run has finished."""
        real, root = path.resolve(), self.path.resolve()
        return self.work / real.relative_to(root) if real.is_relative_to(root) else path

    def record(self, *paths: Path) -> None:
        add_to_record(self.path, (path for path in paths if path.is_relative_to(self.path)))

    def begin(self, resuming: bool, writes_logs: bool) -> None:
        """Removes what earlier attempts left, but nothing of a result."""
        logs = [self.work / name for name in LOGS if writes_logs]
        scratch = [STAGING, REPLACED, *([ASIDE] if self.is_overwriting else [])]
        self.record(*logs, *(self.path / name for name in scratch))
        own, aside = own_paths(self.path), self.path / ASIDE
        # Whatever is aside and is not resumed has been given up.
        if aside in own and not (resuming and self.is_overwriting):
            checkpoints.discard_checkpoints(aside)
            for path in own - {aside}:
                if path.is_relative_to(aside):
                    path.unlink()
        self.work.mkdir(exist_ok=True)
        if not resuming:
            checkpoints.discard_checkpoints(self.work)
            for path in own:
                if is_log(path) and path.name not in LOGS and path.is_relative_to(self.work):
                    path.unlink(missing_ok=True)
        checkpoints.remove_mark(self.work, checkpoints.DIVERGED)

    def finish(self, keep_checkpoints: bool) -> None:
        """Without the mark, the same command would only save the same model again."""
        with suppress(OSError):
            if self.path / ASIDE in own_paths(self.path):
                for parent, _, _ in os.walk(self.path / ASIDE, topdown=False):
                    with suppress(OSError):
                        Path(parent).rmdir()
            record = read_record(self.path)
            write_record(self.path, {name: record[name] for name in record if (self.path / name).exists()})
        with suppress(OSError):
            if keep_checkpoints:
                checkpoints.set_mark(self.path, checkpoints.FINISHED)
            else:
                checkpoints.discard_checkpoints(self.path)


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))


def check_writable(folder: Path, flag: str) -> None:
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(folder)):
            pass
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.", f"Choose another {flag}.") from error


def refuse_collisions(paths: Collection[Path]) -> None:
    if paths:
        first, *others = sorted(paths)
        what = "is a link" if first.is_symlink() else "was not written by a run, or has been edited since"
        more = f" Also in the way: {', '.join(map(str, others))}." if others else ""
        raise UserError(
            f"{first} {what}, and is in the way of this run's output.{more}",
            f"Move {'them' if others else 'it'}, or choose another --output_dir.",
        )


def _refuse_finished(settings: Settings) -> None:
    folder = settings.output_dir
    if weights := model_files(folder) & (weight_files(folder) | weight_files(folder / ADAPTER)):
        problem = f"{folder} already holds a model ({max(weights).relative_to(folder)})."
    elif checkpoints.has_mark(folder, checkpoints.FINISHED):
        problem = f"{folder} holds the checkpoints of a run that has finished."
    else:
        return
    from utils.output.going_on import command_to_go_on  # importing yaml would slow --help

    cure = "Choose another --output_dir, or add --overwrite_output_dir to replace it."
    if command := command_to_go_on(settings):
        cure += f"\nTo train it further, with a new optimizer and schedule, run:\n  {command}"
    raise UserError(problem, cure)


def _choose_place(settings: Settings) -> OutputFolder:
    folder, own = settings.output_dir, own_paths(settings.output_dir)
    if not settings.overwrite_output_dir:
        for work in [folder / ASIDE, folder] if folder / ASIDE in own else [folder]:
            if checkpoints.can_resume(work):
                return OutputFolder(folder, work)
        # Release 0.1.0, killed while it moved its model in, left half of one.
        if not settings.check and not (folder / REPLACED in own and not (folder / RECORD).exists()):
            _refuse_finished(settings)
    has_earlier = model_files(folder) or checkpoints.checkpoint_steps(folder) or folder / SUMMARY in own
    return OutputFolder(folder, folder / ASIDE if has_earlier else folder)


def _in_the_way(output: OutputFolder, result: Collection[str], steps: int) -> set[Path]:
    folder = output.path
    wanted = {folder / name for name in (STAGING, REPLACED, *result)} | {output.work} - {folder}
    if result:
        wanted |= {place / name for place in (folder, output.work) for name in LOGS}
    if "config.json" in result:
        wanted |= loadable_files(folder)
    for path in [folder / name for name in result]:
        if path.is_dir() and not path.is_symlink() and not path.suffix:  # its files are replaced one by one
            wanted = wanted - {path} | (loadable_files(path) if path.name == ADAPTER else set(path.iterdir()))
    taken = set(filter(os.path.lexists, wanted)) - own_paths(folder) - output.replaceable()
    return taken.union(*(checkpoints.checkpoint_collisions(place, steps) for place in {folder, output.work}))


def inspect_folder(
    settings: Settings, result: Collection[str] = (), steps: int = 0, config: Path | None = None
) -> OutputFolder:
    """Changes nothing, and refuses a run that would touch what is not its own.

    `result` has the top-level names that this node will save, and `config` is the file of --config.
    """
    refuse_input_as_output(settings)
    output = _choose_place(settings)
    folder, own = output.path, own_paths(output.path)
    replaced = output.replaceable().union(*map(checkpoints.checkpoint_files, {folder, output.work}))
    replaced.update(*(path.rglob("*") for path in own & {folder / STAGING, folder / REPLACED}))
    # A run's settings.yaml is there to be given as --config, for resuming too.
    refuse_replacing_inputs(settings, (path for path in replaced if path.name != SETTINGS), config)
    refuse_collisions(_in_the_way(output, result, steps))
    return output


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    from filelock import FileLock, Timeout

    path = folder / _LOCK
    if path.is_symlink() or path.is_dir() or (path.exists() and path.stat().st_size):
        refuse_collisions([path])  # taking the lock would empty it
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)  # nodes that share the folder each hold it for a moment as they start
    except Timeout as error:
        raise UserError(
            f"Another run is writing to {folder}.", "Wait for it to end, or choose another --output_dir."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot lock {path}: {error.strerror}.", "Choose another --output_dir.") from error
    try:
        undo_moves(folder)
        yield
    finally:
        lock.release()


def check_folder(settings: Settings, is_first: bool = True, config: Path | None = None) -> None:
    """What can be refused at once, before the large libraries are imported."""
    folder = settings.output_dir
    refuse_input_as_output(settings)
    check_writable(folder, "--output_dir")
    if settings.eval_only:  # it only adds a new folder, also beside a run that is training
        return
    if os.path.lexists(folder / _LOCK) or was_interrupted(folder):
        with locked(folder):
            pass
    inspect_folder(settings, [SUMMARY] if is_first else [], config=config)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def room_bytes(output: OutputFolder, checkpoints_kept: int) -> int:
    """What would be free without a killed save's leftovers, and with only this run's newest checkpoints."""
    older = checkpoints.own_checkpoints(output.work)[: -checkpoints_kept or None]
    spare = [output.path / STAGING, *checkpoints.own_checkpoints(output.work, checkpoints.PARTIAL), *older]
    return free_bytes(output.path) + sum(
        file.stat().st_size for path in spare for file in path.rglob("*") if file.is_file()
    )


def check_space(output: OutputFolder, needed_bytes: int, resuming: bool) -> None:
    free = room_bytes(output, checkpoints_kept=int(resuming))
    if free < needed_bytes:
        raise UserError(
            f"The result may take {needed_bytes / 2**30:.2f} GiB, "
            f"but {output.path} has {free / 2**30:.2f} GiB free.",
            "Choose another --output_dir, or save less with --save_dtype bf16 or --save_adapter_only.",
        )
