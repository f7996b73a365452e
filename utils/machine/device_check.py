"""Decides where and in which dtype this rank trains, before any weight is loaded.

Imports no torch, so that the child's import of it overlaps the parent's.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import NoReturn, Self

from utils.errors import UserError
from utils.machine import hardware
from utils.machine.allocator import without_expandable_segments
from utils.machine.diagnosis import is_library_failure
from utils.machine.libraries import clean_search_path, wheel_folders
from utils.machine.probe_process import PATIENCE_SECONDS, PROBE_COMMAND, ProbeProcess
from utils.machine.ranks import Ranks, gpu_index
from utils.machine.report import MatmulShape, Report
from utils.machine.routes import NO_LT, Route, RouteOptions, find_route, remarks, require_a_gpu_per_rank
from utils.settings import Settings

# Carries the findings over a restart. While it is set there is no second restart.
RESTART_VARIABLE = "STEP1_SFT_RESTARTED"
_ANY_MATMUL = MatmulShape(256, 256, 256, bias=True)


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    index: int
    name: str
    dtype: str  # "bf16", "fp16" or "fp32"
    notes: tuple[str, ...] = ()

    @property
    def torch_name(self) -> str:
        return f"cuda:{self.index}" if self.kind == "cuda" else "cpu"

    def describe(self, ranks: Ranks) -> str:
        return "\n".join([*self.notes, f"Device: {ranks.world_size} x {self.name}, in {self.dtype}"])


def cpu_dtype(requested: str, native_bf16: bool) -> str:
    if requested == "fp16":
        raise UserError("--dtype fp16 needs a GPU, and this run is on the CPU.", "Use --dtype auto.")
    if requested == "auto":
        return "bf16" if native_bf16 else "fp32"
    return requested


def _cpu(requested: str) -> Device:
    native_bf16 = hardware.cpu_has_native_bf16()
    dtype = cpu_dtype(requested, native_bf16)
    notes = []
    if not hardware.gpus_are_hidden(os.environ):
        notes.append("No GPU was found, so this run is on the CPU.")
        if hardware.card_is_installed():
            notes.append(
                "An NVIDIA card is installed but out of reach: install its driver, "
                "or give the container its GPUs (docker run --gpus all)."
            )
    if dtype == "bf16" and not native_bf16:
        notes.append("This CPU only emulates bf16, which is slow. --dtype auto would use fp32.")
    return Device("cpu", 0, hardware.cpu_name(), dtype, tuple(notes))


def _restart(changes: Mapping[str, str], dtype: str, notes: Sequence[str]) -> NoReturn:
    """Starts again in the changed environment. The process id stays, so launchers see nothing."""
    sys.stdout.flush()
    sys.stderr.flush()
    carried = {RESTART_VARIABLE: json.dumps({"dtype": dtype, "notes": notes})}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **changes, **carried})


class DeviceCheck:
    """`submit` the model's matmuls as soon as they are known, do other work, then take the `result`."""

    def __init__(
        self,
        dtype: str,
        ranks: Ranks,
        expect_gpu: bool,
        command: Sequence[str] = PROBE_COMMAND,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        carried = json.loads(os.environ.get(RESTART_VARIABLE, "{}"))
        self._dtype_is_free = dtype == "auto"
        self._dtype = carried.get("dtype", dtype) if self._dtype_is_free else dtype
        self._earlier_notes = tuple(carried.get("notes", ()))
        self._ranks = ranks
        self._command = command
        self._patience_seconds = patience_seconds
        self._matmuls: tuple[MatmulShape, ...] = ()
        self._device: Device | None = None
        self.child = self._start({}) if expect_gpu else None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if self.child and not self._matmuls and error and is_library_failure(error):
                # Foreign libraries broke this process's own import of torch, which a restart may cure.
                self.result()
        finally:
            if self.child:
                self.child.close()

    def submit(self, matmuls: Sequence[MatmulShape]) -> None:
        self._matmuls = tuple(dict.fromkeys(matmuls)) or (_ANY_MATMUL,)
        if not self.child and not hardware.gpus_are_hidden(os.environ) and hardware.torch_counts_a_gpu():
            self.child = self._start({})
        if self.child:
            self.child.submit(self._matmuls, self._dtype)
        else:
            self._device = _cpu(self._dtype)

    def result(self) -> Device:
        """The device, with a working route in effect. May replace this process with a fresh start of it."""
        if not self._matmuls:
            self.submit(())
        if self._device is None:
            self._device = self._gpu()
        return self._device

    def _start(self, changes: Mapping[str, str]) -> ProbeProcess:
        return ProbeProcess(self._command, self._ranks.local_rank, changes)

    def _gpu(self) -> Device:
        assert self.child is not None
        first = self.child.report(self._patience_seconds)
        require_a_gpu_per_rank(first, self._ranks)
        restarted = RESTART_VARIABLE in os.environ
        options = RouteOptions(
            clean_path={} if restarted else clean_search_path(os.environ, wheel_folders()),
            lt_is_on=not NO_LT.items() <= os.environ.items(),
            dtype_is_free=self._dtype_is_free,
            fixed_segments={} if restarted else without_expandable_segments(os.environ),
        )

        def probe(route: Route) -> Report:
            self.child = self._start(options.environment(route))
            self.child.submit(self._matmuls, route.other_dtype or self._dtype)
            return self.child.report(self._patience_seconds)

        verdict = find_route(first, options, probe)
        report, changes = verdict.report, options.environment(verdict.route)
        if verdict.route.needs_restart:
            _restart(changes, report.dtype, verdict.notes)
        os.environ.update(changes)
        notes = (*self._earlier_notes, *verdict.notes, *remarks(report, self._ranks.local_world_size))
        index = gpu_index(self._ranks.local_rank, report.gpu_count or 1)
        return Device("cuda", index, report.name, report.dtype, tuple(dict.fromkeys(notes)))


def start_device_check(settings: Settings, ranks: Ranks) -> DeviceCheck:
    expect_gpu = not hardware.gpus_are_hidden(os.environ) and hardware.gpu_is_evident()
    return DeviceCheck(settings.dtype, ranks, expect_gpu)
