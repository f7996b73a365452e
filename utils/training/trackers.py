"""--report_to: accelerate's trackers. None is imported unless it is asked for."""

import logging
from collections.abc import Callable
from typing import Any

from utils.errors import UserError
from utils.settings import Settings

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
        given = {flag: value for flag, value in vars(settings).items() if value not in (None, ())}
        tracker.store_init_configuration(
            {flag: value if isinstance(value, int | float) else str(value) for flag, value in given.items()}
        )
    return tracker


class Trackers:
    """One that cannot start stops the run. One that fails later is dropped, and training goes on."""

    def __init__(self, settings: Settings, run_ids: dict[str, str]) -> None:
        self.run_ids = dict(run_ids)
        self._active: dict[str, Any] = {}
        for name in tracker_names(settings):
            try:
                tracker = self._active[name] = _start(name, settings, run_ids.get(name))
            except Exception as error:  # each client has its own errors
                self.close()
                raise UserError(
                    f"--report_to {name} could not start: {error}",
                    "Log in or correct its settings, or leave it out of --report_to.",
                ) from error
            if name in _CONTINUATION:
                self.run_ids[name] = _CONTINUATION[name][0](tracker.tracker)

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
