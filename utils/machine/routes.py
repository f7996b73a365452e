"""Finds a way to train on a GPU by elimination. The probe is passed in, so nothing here needs a device."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace

from utils.errors import UserError
from utils.machine.diagnosis import (
    describe_failure,
    explain_failed_probe,
    likeliest_cause,
    mixed_libraries,
    points_to_expandable_segments,
)
from utils.machine.libraries import are_mixed, as_command
from utils.machine.ranks import Ranks
from utils.machine.report import Report

# torch reads this at its first matmul with a bias, and from then on leaves cuBLASLt's fused call alone.
NO_LT = {"DISABLE_ADDMM_CUDA_LT": "1"}
_FALLBACK_DTYPES = {"bf16": ("fp16", "fp32"), "fp16": ("fp32",)}


@dataclass(frozen=True)
class Route:
    """How a run departs from the machine as it was found."""

    no_lt: bool = False
    clean_libraries: bool = False
    other_dtype: str | None = None
    fixed_segments: bool = False

    @property
    def needs_restart(self) -> bool:
        """The loader reads the library path at start, and torch may read allocator options on import."""
        return self.clean_libraries or self.fixed_segments

    def __or__(self, other: "Route") -> "Route":
        return Route(*(ours or theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        parts = (
            self.clean_libraries and "torch's own CUDA libraries",
            self.fixed_segments and "the allocator's expandable_segments off",
            self.no_lt and "the bias added separately (no cuBLASLt)",
            self.other_dtype,
        )
        return " and ".join(part for part in parts if part)


@dataclass(frozen=True)
class RouteOptions:
    """What is left to vary."""

    clean_path: Mapping[str, str]  # Empty if the library path is clean already.
    lt_is_on: bool
    dtype_is_free: bool
    fixed_segments: Mapping[str, str] = field(default_factory=dict)  # Empty if they are fixed already.

    def environment(self, route: Route) -> dict[str, str]:
        return {
            **(self.clean_path if route.clean_libraries else {}),
            **(self.fixed_segments if route.fixed_segments else {}),
            **(NO_LT if route.no_lt else {}),
        }

    def after(self, route: Route) -> "RouteOptions":
        return replace(
            self,
            clean_path={} if route.clean_libraries else self.clean_path,
            fixed_segments={} if route.fixed_segments else self.fixed_segments,
        )


@dataclass(frozen=True)
class Verdict:
    route: Route
    report: Report
    notes: tuple[str, ...] = ()


def routes_to_try(failed: Report, options: RouteOptions) -> list[Route]:
    fixed = [Route(fixed_segments=True)] if options.fixed_segments else []
    # Even before a cause that seems certain: a failed mapping can also read "out of memory".
    first, last = (fixed, []) if points_to_expandable_segments(failed) else ([], fixed)
    cause = likeliest_cause(failed, {})
    if cause and cause.certain:
        return first
    clean = [Route(clean_libraries=True)] if options.clean_path else []
    if failed.stage != "matmuls":
        return first + clean
    no_lt = [Route(no_lt=True)] if options.lt_is_on else []
    mixed = bool(clean) and are_mixed(failed.libraries)
    # Where the libraries are seen to be mixed, avoiding cuBLASLt would only hide it.
    routes = first + (clean + no_lt if mixed else no_lt + clean)
    if clean and no_lt:
        routes.append(Route(no_lt=True, clean_libraries=True))
    routes += last
    if options.dtype_is_free:
        others = _FALLBACK_DTYPES.get(failed.dtype, ())
        routes += [Route(clean_libraries=mixed, other_dtype=dtype) for dtype in others]
    return routes


def _got_further(route: Route, before: Report, after: Report) -> bool:
    """Whether the route cured one fault, and so uncovered another."""
    if before.stage != "matmuls" and after.stage == "matmuls":
        return True
    cured = points_to_expandable_segments(before) and not points_to_expandable_segments(after)
    return route.fixed_segments and cured


def _taking(route: Route, options: RouteOptions) -> str:
    steps = [f"run `{as_command(changes)}`"] if (changes := options.environment(route)) else []
    steps += [f"pass --dtype {route.other_dtype}"] if route.other_dtype else []
    return f"The check passes with {route}, so this run uses that. To start that way, {' and '.join(steps)}."


def find_route(first: Report, options: RouteOptions, probe: Callable[[Route], Report]) -> Verdict:
    """The first route on which the probe passes. `first` is the report on the machine as it was found."""
    findings = (mixed_libraries(first),) if are_mixed(first.libraries) else ()
    if first.passed:
        # Mixed libraries fail on some shapes only, and training meets more shapes than the probe does.
        clean = Route(clean_libraries=True)
        if findings and options.clean_path and (report := probe(clean)).passed:
            return Verdict(clean, report, (*findings, _taking(clean, options)))
        return Verdict(Route(), first, findings)
    tried = []
    for route in routes_to_try(first, options):
        report = probe(route)
        if report.passed or _got_further(route, first, report):
            return _go_on(route, first, report, options, probe)
        tried.append(str(route))
    raise explain_failed_probe(first, tried, first.stage == "matmuls" and not options.dtype_is_free)


def _go_on(
    route: Route, first: Report, report: Report, options: RouteOptions, probe: Callable[[Route], Report]
) -> Verdict:
    """Keeps a route that helped, and looks for whatever else `report` needs."""
    rest = find_route(report, options.after(route), lambda more: probe(route | more))
    whole = route | rest.route
    findings = [mixed_libraries(first)] if are_mixed(first.libraries) else []
    # The last of its notes says how to take its own part of the route.
    later = rest.notes if rest.route == Route() else rest.notes[:-1]
    notes = (describe_failure(first), *findings, *later, _taking(whole, options))
    return Verdict(whole, rest.report, tuple(dict.fromkeys(notes)))


def require_a_gpu_per_rank(report: Report, ranks: Ranks) -> None:
    local_ranks = ranks.local_world_size
    if report.gpu_count and report.gpu_count < local_ranks and not ranks.has_own_gpus(report.gpu_count):
        raise UserError(
            f"{local_ranks} ranks were started on this machine, but it shows {report.gpu_count} GPU(s).",
            f"Start at most {report.gpu_count} (deepspeed --num_gpus, torchrun --nproc_per_node, "
            "srun --ntasks-per-node), "
            "or list more cards in CUDA_VISIBLE_DEVICES.",
        )


def remarks(report: Report, local_ranks: int) -> tuple[str, ...]:
    """What a user should know about a GPU that works."""
    notes = []
    if report.taken_by_others:
        notes.append(f"Other processes hold most of {report.name}: {report.memory}.")
    if report.dtype == "bf16" and not report.native_bf16:
        notes.append(f"{report.name} only emulates bf16, which is slow. --dtype auto would use fp16.")
    if report.gpu_count and report.gpu_count > local_ranks:
        notes.append(
            f"This run uses {local_ranks} of {report.gpu_count} GPUs. To use them all, start it with "
            f"--num_gpus {report.gpu_count}, given to `deepspeed` or `step1-sft`, or a single_node recipe."
        )
    return tuple(notes)
