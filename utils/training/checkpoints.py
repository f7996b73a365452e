"""A run's checkpoints, across its ranks.

Each separate copy of the output folder has one keeper, which writes a whole checkpoint there. On resuming,
the keeper that has the newest one sends it to all, so a node may be new or may have missed a save.
"""

import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lora import full_shape
from utils.data.prepare import PreparedData
from utils.errors import UserError
from utils.machine.memory_plan import GIB, MemoryPlan
from utils.output import folder
from utils.output.checkpoint_format import find_damage, open_tensors, read_state, write_checkpoint
from utils.output.folder import free_bytes
from utils.settings import Settings
from utils.training.distributed import Communicator
from utils.training.resume_rules import describe_layout, describe_model, describe_run, differences

log = logging.getLogger(__name__)

KEPT = 2
_AFRESH = "or add --overwrite_output_dir to start afresh."


@dataclass(frozen=True)
class Resumed:
    step: int
    state: dict[str, Any]
    source_rank: int


def _is_keeper(output: Path, comm: Communicator) -> bool:
    """The first rank of each node leaves a mark, and is a keeper if it sees no mark of an earlier node."""
    ranks = comm.ranks
    run = comm.broadcast_object(secrets.token_hex(8), 0)
    marks = [output / f".node-{run}-{rank}" for rank in range(ranks.rank + 1)]
    if ranks.local_rank == 0:
        marks[-1].touch()
    comm.barrier()
    keeper = ranks.local_rank == 0 and not any(mark.exists() for mark in marks[:-1])
    comm.barrier()
    marks[-1].unlink(missing_ok=True)
    return keeper


class Checkpoints:
    """Every rank calls every method. Entering claims the output folder and looks for a run to resume."""

    def __init__(
        self, settings: Settings, data: PreparedData, trainable: int, result_bytes: int, comm: Communicator
    ) -> None:
        self.settings, self.data, self.comm = settings, data, comm
        self.output = settings.output_dir
        self.layout = describe_layout(settings, comm.ranks.world_size, comm.device.type)
        self.resumed: Resumed | None = None
        self.saved_step = 0
        self.seconds = 0.0
        self._bytes = 12 * trainable  # each weight and its two moments, in fp32
        self._result_bytes = result_bytes
        self._several_nodes = comm.all_reduce_any(comm.ranks.rank != comm.ranks.local_rank)
        self._keeps = comm.ranks.local_rank == 0
        self._model: dict[str, Any] = {}
        self._damaged: list[Path] = []
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as lock:
            if not self.settings.check:
                self.output.mkdir(parents=True, exist_ok=True)
                if self._several_nodes:
                    self._keeps = _is_keeper(self.output, self.comm)
                if self._keeps:
                    lock.enter_context(folder.claimed(self.output, self.settings.overwrite_output_dir))
            self._require_same_on_all_nodes()
            if not self.settings.overwrite_output_dir:
                self._find()
            self._lock = lock.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._lock.close()

    @cached_property
    def _run(self) -> dict[str, Any]:
        """Only when needed, since it reads all the data."""
        return describe_run(self.settings, self.data, self.comm.ranks.world_size)

    def _require_same_on_all_nodes(self) -> None:
        if not self._several_nodes:
            return
        first, *others = self.comm.all_gather_object(self._run | self._model)
        for rank, other in enumerate(others, start=1):
            if changes := differences(first, other):
                problem = "\n".join([f"Rank 0 and rank {rank} are not given the same run:", *changes])
                raise UserError(problem, "Give every node the same flags, model and data.")

    def _require_unchanged(self, now: dict[str, Any]) -> None:
        if self.resumed and (changes := differences(self.resumed.state["run"], now)):
            problem = (
                f"{self.output} holds a run that stopped at step {self.resumed.step}, and this one differs:"
            )
            raise UserError(
                "\n".join([problem, *changes]), f"Undo that to resume, choose another --output_dir, {_AFRESH}"
            )

    def _newest_intact(self) -> int:
        if not self._keeps or folder.has_finished(self.output):
            return 0
        for step in reversed(folder.checkpoint_steps(self.output)):
            path = folder.checkpoint_path(self.output, step)
            if (damage := find_damage(path)) is None:
                return step
            log.warning("WARNING: the checkpoint %s is damaged, and will not be used: %s.", path, damage)
            self._damaged.append(path)
        return 0

    def _find(self) -> None:
        comm, mine = self.comm, self._newest_intact()
        step, any_damaged = comm.all_reduce_max_each([mine, bool(self._damaged)])
        if not step:
            if any_damaged:
                raise UserError(
                    f"Every checkpoint in {self.output} is damaged.", f"Restore one from a copy, {_AFRESH}"
                )
            return
        source = comm.all_reduce_min(comm.ranks.rank if mine == step else comm.ranks.world_size)
        state = read_state(folder.checkpoint_path(self.output, step)) if comm.ranks.rank == source else None
        self.resumed, self.saved_step = Resumed(step, comm.broadcast_object(state, source), source), step
        self._require_unchanged(self._run)
        log.info("Resuming after step %d, from %s", step, folder.checkpoint_path(self.output, step))

    @property
    def earlier_plan(self) -> MemoryPlan | None:
        """Other micro-batches would draw other dropout masks, and round differently."""
        if self.resumed is None or self.resumed.state["layout"] != self.layout:
            return None
        return MemoryPlan.from_json(self.resumed.state["memory_plan"])

    def check_model(self, model: nn.Module) -> None:
        self._model = describe_model(model)
        self._require_unchanged(self._model)
        self._require_same_on_all_nodes()

    def begin(self) -> None:
        """As late as can be, so that a run which cannot start discards nothing."""
        if self._keeps:
            if self.settings.overwrite_output_dir or folder.has_finished(self.output):
                folder.discard_checkpoints(self.output)
            for path in self._damaged:
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(path.with_suffix(".damaged"))
            folder.discard_checkpoints(self.output, keep=KEPT)  # a run may have been killed before it could
            if not self.resumed and (free := free_bytes(self.output)) < KEPT * self._bytes:
                sizes = f"each takes {self._bytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free"
                log.warning("WARNING: %s has no room for two checkpoints: %s.", self.output, sizes)

    @contextmanager
    def reading(self) -> Iterator[Callable[[str, nn.Parameter], Tensor]]:
        """A function from a tensor's name, and the parameter whose shape it has, to the whole tensor."""
        assert self.resumed
        comm, source = self.comm, self.resumed.source_rank
        path = folder.checkpoint_path(self.output, self.resumed.step)
        with open_tensors(path) if comm.ranks.rank == source else nullcontext() as files:

            def read(name: str, parameter: nn.Parameter) -> Tensor:
                whole = torch.empty(full_shape(parameter), dtype=torch.float32, device=comm.device)
                if files is not None:
                    if name not in files or tuple(files[name].get_slice(name).get_shape()) != whole.shape:
                        problem = f"{path} has no {name} of shape {tuple(whole.shape)}."
                        raise UserError(problem, f"Resume with the versions that wrote it, {_AFRESH}")
                    whole.copy_(files[name].get_tensor(name))
                return comm.broadcast(whole, source)

            yield read

    def save(
        self, step: int, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], stopping: bool
    ) -> None:
        """A failure is a warning: the run is worth more than its checkpoint."""
        started, written, tensors = time.perf_counter(), False, iter(tensors)
        path = folder.checkpoint_path(self.output, step)
        size = self._bytes if any(state["updates"].values()) else self._bytes // 3
        if (
            self._keeps
            and not stopping
            and 0 <= folder.room_bytes(self.output, 0) - self._result_bytes < size
        ):
            log.warning("WARNING: no checkpoint of step %d, as it would leave no room for the model.", step)
        elif self._keeps:
            state = state | {"step": step, "run": self._run | self._model, "layout": self.layout}
            try:
                self.make_room(size)
                write_checkpoint(path, state, tensors)
                written = True
                folder.discard_checkpoints(self.output, keep=KEPT)
            except (OSError, SafetensorError) as error:
                log.warning("WARNING: the checkpoint of step %d could not be saved: %s", step, error)
        deque(tensors, maxlen=0)  # under ZeRO each tensor is a collective, in which all ranks take part
        if self.comm.all_reduce_any(written):
            self.saved_step = step
            log.info("Saved the checkpoint %s", path)
        self.seconds += time.perf_counter() - started

    def make_room(self, needed_bytes: int) -> None:
        """Where the disk is short, the older checkpoint yields to a new one, or to the model."""
        if self._keeps and free_bytes(self.output) < needed_bytes:
            folder.discard_checkpoints(self.output, keep=1)

    def finish(self) -> None:
        """Once the model is saved. Checkpoints that were asked for by --save_steps stay."""
        self.comm.barrier()
        if self._keeps:
            folder.mark_finished(self.output, keep_checkpoints=self.settings.save_steps is not None)
