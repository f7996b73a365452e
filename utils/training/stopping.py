"""How the ranks agree, between micro-batches, to stop or to save."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from utils.training.distributed import Communicator

# An all-reduce waits for the device, so several ranks do one a step, and more only in a long step.
SECONDS_BETWEEN_SYNCS = 2
_LAUNCHERS = {
    *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
    *("torchrun", "torch.distributed.run"),
}


class StopAgreed(Exception):
    """Raised on every rank at the same point. Weights and optimizer are those of the last finished step."""


def _launchers() -> list[psutil.Process]:
    found = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents()[:2]:
            if not _LAUNCHERS.intersection(Path(word).name for word in parent.cmdline()[:4]):
                break
            found.append(parent)
    return found


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Stopping:
    """A launcher may signal only one rank, so the stop flag is all-reduced."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.agreed_signal = 0
        self.save_agreed = False
        self._signal = 0
        self._wants_to_save: Callable[[], bool] = lambda: False
        self._earlier_handlers: dict[int, Callable[..., Any] | int | None] = {}
        # The deepspeed command dies of SIGTERM without passing it on.
        self._launchers = _launchers()
        self._looked_at = self._synced_at = time.monotonic()
        self._since_sync, self._gap, self._next_gap = 0, 1, 1  # in micro-batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def listen(self, wants_to_save: Callable[[], bool]) -> None:
        """Until now there was nothing to lose, and a signal ended the run at once."""
        self._wants_to_save = wants_to_save
        for number in (signal.SIGTERM, signal.SIGINT):
            self._earlier_handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait

    def before_micro_batch(self) -> None:
        if self._since_sync >= self._gap or self.comm.ranks.world_size == 1:
            self._sync(working=True)
        self._since_sync += 1

    def after_micro_batches(self) -> None:
        """At stage 0 another rank may have more micro-batches, whose all-reduces this one must join."""
        while self._sync(working=False):
            pass

    def _sync(self, working: bool) -> bool:
        """Returns whether any rank has micro-batches left."""
        now = time.monotonic()
        if now - self._looked_at > 1:
            self._looked_at = now
            if any(map(_has_ended, self._launchers)):
                self._note(signal.SIGTERM, None)
        flags = [self._signal, working, self._wants_to_save(), -self._next_gap]
        self.agreed_signal, anyone_working, save, gap = self.comm.all_reduce_max_each(flags)
        self.save_agreed, self._gap = bool(save), -gap
        now = time.monotonic()
        if self._since_sync:
            seconds_each = max(now - self._synced_at, 1e-6) / self._since_sync
            self._next_gap = max(1, int(SECONDS_BETWEEN_SYNCS / seconds_each))
        self._synced_at, self._since_sync = now, 0
        if self.agreed_signal and anyone_working:
            raise StopAgreed
        return bool(anyone_working)
