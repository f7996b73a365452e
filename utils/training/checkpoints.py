"""A run's checkpoints, across its ranks.

Each separate copy of the output folder has one writer rank, which writes a whole checkpoint there. On
resuming, the writer that has the newest one broadcasts it, so a node may be new or have missed a save.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lora import full_shape
from utils.checkpoint_format import find_damage, open_tensors, read_state, write_checkpoint
from utils.data.prepare import PreparedData
from utils.errors import UserError
from utils.machine.memory_plan import MemoryPlan
from utils.machine.report import GIB
from utils.output import checkpoint_folder as stored
from utils.output.folder import OutputFolder, free_bytes, inspect_folder, locked, room_bytes
from utils.output.inputs import refuse_input_as_output
from utils.output.settings_file import portable_values
from utils.output.staging import move_in_checkpoints
from utils.settings import Settings
from utils.training import resume_rules as rules
from utils.training.distributed import Communicator

log = logging.getLogger(__name__)

KEPT = 2
_AFRESH = "or add --overwrite_output_dir to start afresh."


@dataclass(frozen=True)
class Resumed:
    step: int
    state: dict[str, Any]
    source_rank: int
    path: Path  # on that rank's node
    diverged: bool  # going on from here has been tried, and failed


def _spans_nodes(comm: Communicator) -> bool:
    return comm.all_reduce_any(comm.ranks.rank != comm.ranks.local_rank)


def _is_writer(output: Path, comm: Communicator) -> bool:
    """The first rank of each node leaves a mark, and is a writer if it sees no mark of an earlier node."""
    ranks = comm.ranks
    if not _spans_nodes(comm):
        return ranks.local_rank == 0
    run = comm.broadcast_object(secrets.token_hex(8), 0)
    marks = [output / f".node-{run}-{rank}" for rank in range(ranks.rank + 1)]
    if ranks.local_rank == 0:
        marks[-1].touch()
    comm.barrier()
    writer = ranks.local_rank == 0 and not any(mark.exists() for mark in marks[:-1])
    comm.barrier()
    marks[-1].unlink(missing_ok=True)
    return writer


@contextmanager
def claim_output(
    settings: Settings, result: Collection[str], steps: int, comm: Communicator
) -> Iterator[OutputFolder | None]:
    """Every rank calls this, and only the writers get the folder. `result` has the names to be saved."""
    refuse_input_as_output(settings)
    writes = comm.ranks.local_rank == 0
    if not settings.check:
        settings.output_dir.mkdir(parents=True, exist_ok=True)
        writes = _is_writer(settings.output_dir, comm)
    with locked(settings.output_dir) if writes and not settings.check else nullcontext():
        yield inspect_folder(settings, result if comm.ranks.is_first else (), steps) if writes else None


class Checkpoints:
    """Every rank calls every method."""

    def __init__(
        self, settings: Settings, data: PreparedData, output: OutputFolder | None, comm: Communicator
    ) -> None:
        self.settings, self.data, self.output, self.comm = settings, data, output, comm
        self.layout = rules.describe_layout(settings, comm.ranks.world_size, comm.device.type)
        self.resumed: Resumed | None = None
        self.as_begun: dict[str, Any] = {}
        self.saved_step = 0
        self.seconds = 0.0
        self._bytes = self._moment_bytes = self._result_bytes = 0
        self._spans_nodes = _spans_nodes(comm)
        self._config = rules.describe_config(settings.model_name_or_path)
        self._model: dict[str, Any] = {}
        self._damaged: list[Path] = []
        # So that a checkpoint can be used once the data, the chat template or settings.yaml is gone.
        self._for_export = {"settings": portable_values(settings), "tokenizer": data.tokenizer_state}
        is_file = settings.chat_template and not settings.chat_template_name
        self._template_file = data.tokenizer_state["chat_template"] if is_file else None

    @cached_property
    def _flags_and_data(self) -> dict[str, Any]:
        """Only when needed, since it reads all the data."""
        return rules.describe_run(self.settings, self.data, self.comm.ranks.world_size)

    @property
    def _run(self) -> dict[str, Any]:
        return self._flags_and_data | self._config | self._model | self.as_begun

    def _require_same_on_all_nodes(self) -> None:
        if not self._spans_nodes:
            return
        first, *others = self.comm.all_gather_object(self._run)
        for rank, other in enumerate(others, start=1):
            if changes := rules.differences(first, other):
                lines = [f"Rank 0 and rank {rank} are not given the same run:", *changes.values()]
                raise UserError("\n".join(lines), "Give every node the same flags, model and data.")

    def _require_unchanged(self, resumed: Resumed, now: dict[str, Any]) -> None:
        changes = rules.differences(resumed.state["run"], now)
        # That release evaluated on held-out rows that also occur in training.
        if rules.is_from_release_0_1(resumed.state) and changes.keys() == {rules.EVALUATION_DATA}:
            log.info("Evaluations from here on use other examples.\n%s", changes.pop(rules.EVALUATION_DATA))
        if not changes:
            return
        ending, cure = "stopped at", f"Undo that to resume, choose another --output_dir, {_AFRESH}"
        if resumed.diverged:
            ending, cure = "diverged after", f"Choose another --output_dir, {_AFRESH}"
        elif changes.keys() - {rules.EVALUATION_DATA} == {rules.TRAINING_DATA}:
            cure = rules.advice_for_other_tokens(resumed.state, resumed.path)
        problem = (
            f"{self.settings.output_dir} holds a run that {ending} step {resumed.step}, and this one differs:"
        )
        raise UserError("\n".join([problem, *changes.values()]), cure)

    def _newest_intact(self) -> Resumed | None:
        if self.output is None or not stored.can_resume(work := self.output.work):
            return None
        for path in reversed(stored.own_checkpoints(work)):
            if (damage := find_damage(path)) is None:
                state, diverged = read_state(path), stored.has_mark(work, stored.DIVERGED)
                return Resumed(state["step"], state, self.comm.ranks.rank, path, diverged)
            log.warning("WARNING: the checkpoint %s is damaged, and will not be used: %s.", path, damage)
            self._damaged.append(path)
        return None

    def find(self, adapters_only: bool) -> Resumed | None:
        """Looks for a run to resume. `adapters_only` is what the flags would choose for a new run."""
        self._require_same_on_all_nodes()
        if self.settings.overwrite_output_dir:
            return None
        comm, mine = self.comm, self._newest_intact()
        step, any_damaged = comm.all_reduce_max_each([mine.step if mine else 0, bool(self._damaged)])
        if not step:
            if any_damaged:
                problem = f"Every checkpoint in {self.settings.output_dir} is damaged."
                raise UserError(problem, f"Restore one from a copy, {_AFRESH}")
            return None
        source = comm.all_reduce_min(comm.ranks.rank if mine and mine.step == step else comm.ranks.world_size)
        resumed: Resumed = comm.broadcast_object(mine, source)
        self.resumed, self.saved_step = resumed, step
        self.as_begun = rules.flags_as_begun(resumed.state, self.settings, adapters_only)
        self._require_unchanged(resumed, self._run)
        log.info("Resuming after step %d, from %s", step, resumed.path)
        return resumed

    def earlier_plan(self, dtype: str) -> MemoryPlan | None:
        """Other micro-batches would draw other dropout masks, and round differently."""
        state = self.resumed.state if self.resumed else {}
        if state.get("layout") != self.layout or state.get("dtype", dtype) != dtype:
            return None
        return MemoryPlan.from_json(state["memory_plan"])

    def check_model(self, model: nn.Module) -> None:
        self._model = rules.describe_model(model)
        if self.resumed:
            self._require_unchanged(self.resumed, self._model)
        self._require_same_on_all_nodes()

    def begin(self, trainable: int, result_bytes: int) -> None:
        """As late as can be, so that a run which cannot start discards nothing."""
        self._moment_bytes = 8 * trainable  # Adam's two, in fp32 as the weights are
        self._bytes = 4 * trainable * (1 + self.settings.keeps_best) + self._moment_bytes
        self._result_bytes = result_bytes
        if not (output := self.output):
            return
        output.begin(resuming=bool(self.resumed), writes_logs=self.comm.ranks.is_first)
        for path in self._damaged:
            stored.set_aside_as_damaged(path)
        stored.discard_checkpoints(output.work, keep=KEPT)  # a run may have been killed before it could
        if not self.resumed and (free := free_bytes(output.path)) < KEPT * self._bytes:
            sizes = f"each takes {self._bytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free"
            log.warning("WARNING: %s has no room for two checkpoints: %s.", output.path, sizes)

    @contextmanager
    def reading(self) -> Iterator[Callable[[str, nn.Parameter], Tensor]]:
        """A function from a tensor's name, and the parameter whose shape it has, to the whole tensor."""
        assert self.resumed
        comm, source = self.comm, self.resumed.source_rank
        path = self.resumed.path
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

    def _write(
        self,
        output: OutputFolder,
        state: dict[str, Any],
        tensors: Iterator[tuple[str, Tensor]],
        stopping: bool,
    ) -> bool:
        """A failure is a warning: the run is worth more than its checkpoint."""
        step, path = state["step"], stored.checkpoint_path(output.work, state["step"])
        size = self._bytes if any(state["updates"].values()) else self._bytes - self._moment_bytes
        if not stopping and 0 <= room_bytes(output, 0) - self._result_bytes < size:
            log.warning("WARNING: no checkpoint of step %d, as it would leave no room for the model.", step)
            return False
        try:
            self.make_room(size)
            state = state | {"run": self._run, "layout": self.layout} | self._for_export
            write_checkpoint(path, state, tensors, self._template_file)
        except (OSError, SafetensorError) as error:
            log.warning("WARNING: the checkpoint of step %d could not be saved: %s", step, error)
            return False
        with suppress(OSError):
            stored.discard_checkpoints(output.work, keep=KEPT)
        log.info("Saved the checkpoint %s", path)
        return True

    def save(
        self, step: int, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], stopping: bool
    ) -> None:
        started, tensors = time.perf_counter(), iter(tensors)
        written = self.output and self._write(self.output, state | {"step": step}, tensors, stopping)
        deque(tensors, maxlen=0)  # under ZeRO each tensor is a collective, in which all ranks take part
        if self.comm.all_reduce_any(bool(written)):
            self.saved_step = step
        self.seconds += time.perf_counter() - started

    def make_room(self, needed_bytes: int) -> None:
        """Where the disk is short, the older checkpoint yields to a new one, or to the model."""
        if self.output and free_bytes(self.output.path) < needed_bytes:
            stored.discard_checkpoints(self.output.work, keep=1)

    def mark_diverged(self) -> None:
        """So that a later run with other flags is not advised to resume this one."""
        if self.output and self.saved_step:
            stored.set_mark(self.output.work, stored.DIVERGED)

    def finish(self) -> None:
        """Once the model is saved. Checkpoints that were asked for by --save_steps stay."""
        self.comm.barrier()
        if self.output:
            if self.output.is_overwriting and not self.comm.ranks.is_first:
                move_in_checkpoints(self.output)
            self.output.finish(keep_checkpoints=self.settings.save_steps is not None)
