"""TensorBoard, and for --report_to accelerate's trackers. None is imported unless it is asked for."""

import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.output.folder import OutputFolder, refuse_collisions
from utils.settings import Settings
from utils.training.train_state import TrainState

log = logging.getLogger(__name__)

PROJECT = "step1-sft"
# How to read a run's id from the client, and how to go on with that run.
_CONTINUATION: dict[str, tuple[Callable[[Any], str], Callable[[str], dict[str, str]]]] = {
    "wandb": (lambda run: run.id, lambda run_id: {"id": run_id, "resume": "allow"}),
    "mlflow": (lambda run: run.info.run_id, lambda run_id: {"run_id": run_id}),
}


def tracker_names(settings: Settings) -> list[str]:
    """Refuses one that is unknown or not installed, which accelerate would pass over in silence."""
    names = [name for name in dict.fromkeys(settings.report_to) if name != "none"]
    if not names:
        return []
    from accelerate.tracking import get_available_trackers
    from accelerate.utils import LoggerType

    installed = list(map(str, get_available_trackers()))
    for name in names:
        if name not in LoggerType.list():
            raise UserError(
                f"--report_to {name} is no tracker.", f"Choose from: {', '.join(LoggerType.list())}."
            )
        if name not in [*installed, "all"]:
            raise UserError(f"--report_to {name} needs its client.", f"Install it: pip install {name}")
    return installed if "all" in names else names


def _hyperparameters(settings: Settings) -> dict[str, Any]:
    given = {flag: value for flag, value in vars(settings).items() if value not in (None, ())}
    return {flag: value if isinstance(value, int | float) else str(value) for flag, value in given.items()}


class _TensorBoard:
    """For both flags. accelerate's own would leave files that cannot be told from those of other runs."""

    def __init__(self, folder: Path, settings: Settings, step: int, output: OutputFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter, summary

        folder, suffix = output.while_training(folder), f".{secrets.token_hex(4)}"
        # Steps after the checkpoint are taken again, and their old points would double the curve.
        self._writer = SummaryWriter(folder, purge_step=step + 1 if step else None, filename_suffix=suffix)
        output.record(*folder.glob(f"events.*{suffix}"))
        events: Any = self._writer.file_writer
        for part in summary.hparams(_hyperparameters(settings), {}) if not step else ():
            events.add_summary(part)

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def finish(self) -> None:
        self._writer.close()


def _start(name: str, settings: Settings, run_id: str | None) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    PartialState()  # the trackers' logging needs it
    kind = LOGGER_TYPE_TO_CLASS[name]
    folder = [str(settings.output_dir)] if kind.requires_logging_directory else []
    tracker = kind(PROJECT, *folder, **(_CONTINUATION[name][1](run_id) if run_id else {}))
    try:
        tracker.start()
    except Exception as error:
        if not run_id:
            raise
        log.warning("WARNING: %s cannot go on with run %s, so a new one starts: %s", name, run_id, error)
        return _start(name, settings, None)
    if not run_id:
        tracker.store_init_configuration(_hyperparameters(settings))
    return tracker


class Trackers:
    """One that cannot start stops the run. One that fails later is dropped, and training goes on."""

    def __init__(self, settings: Settings, state: TrainState, output: OutputFolder) -> None:
        names, boards = tracker_names(settings), {}
        if "tensorboard" in names:
            boards["tensorboard"] = output.path / PROJECT
            refuse_collisions([path for path in boards.values() if path.is_symlink()])
        if settings.enable_tensorboard:
            boards["TensorBoard"] = settings.tensorboard_path
        self._active: dict[str, Any] = {}
        for name in dict.fromkeys([*names, *boards]):
            try:
                self._active[name] = (
                    _TensorBoard(boards[name], settings, state.step, output)
                    if name in boards
                    else _start(name, settings, state.tracker_runs.get(name))
                )
            except Exception as error:  # each client has its own errors
                self.close()
                flag = f"--report_to {name}" if name in names else "--enable_tensorboard"
                raise UserError(
                    f"{flag} could not start: {error}", "Log in or correct its settings, or leave it out."
                ) from error
            if name in _CONTINUATION:
                state.tracker_runs[name] = _CONTINUATION[name][0](self._active[name].tracker)

    def _each(self, act: Callable[[Any], None]) -> None:
        for name, tracker in list(self._active.items()):
            try:
                act(tracker)
            except Exception as error:
                log.warning("WARNING: no longer reporting to %s, which failed: %s", name, error)
                del self._active[name]

    def log(self, values: dict[str, float], step: int) -> None:
        self._each(lambda tracker: tracker.log(values, step=step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())
