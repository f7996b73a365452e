"""The work that memory is planned for: the largest steps of the data, and what their micro-batches hold."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch

from utils.data.batching.micro_batches import plan_micro_batches
from utils.data.batching.packing import MicroBatch, collate
from utils.data.batching.prefixes import Prefixes, step_prefixes
from utils.data.batching.steps import count_steps, training_steps
from utils.data.examples import Examples
from utils.machine.memory_plan import Activations, Keeping, Path, Workload
from utils.model.activations import ActivationMeter
from utils.model.comparison import scores_few_tokens
from utils.settings import Settings

_STEPS_SAMPLED = 2000
_EXAMPLES_SORTED = 4096


@dataclass(frozen=True)
class _Scaled:
    """Measures the largest micro-batch, and if need be the longest example alone. Between them is a line."""

    meter: ActivationMeter
    path: Path
    trains: bool
    examples: Examples
    company: list[int]  # the longest example, and those that may join it
    device: str
    most_tokens: int = 0
    _measured: dict[tuple[Keeping, int], Activations | None] = field(default_factory=dict)

    def _group(self, count: int) -> Prefixes:
        return step_prefixes(self.examples, self.company[:count], self.path.shares_prefixes, self.device)

    def _tokens(self, count: int) -> int:
        group = self._group(count)
        return group.computed_tokens if self.path.packed else count * int(group.lengths.max())

    @cached_property
    def _batches(self) -> list[MicroBatch]:
        count = max(1, bisect_right(range(1, len(self.company) + 1), self.most_tokens, key=self._tokens))
        return [collate(self.examples, self._group(n), self.path.packed) for n in dict.fromkeys([count, 1])]

    def measured(self, keeping: Keeping, number: int = 0) -> Activations | None:
        keeping = keeping if self.trains else Keeping(tiled=keeping.tiled)
        if (keeping, number) not in self._measured:
            batch = self._batches[number]
            self._measured[keeping, number] = self.meter.measure(self.path, keeping, self.trains, batch)
        return self._measured[keeping, number]

    def __call__(self, keeping: Keeping, tokens: int) -> Activations:
        most, fewest = (self._batches[n].input_ids.numel() for n in (0, -1))
        tokens = tokens or most
        if (large := self.measured(keeping)) is None:
            return self.meter.estimate(self.path, keeping, tokens)
        if tokens > 0.9 * most or most == fewest or (small := self.measured(keeping, 1)) is None:
            return Activations(large.kept * tokens / most, large.peaks * tokens / most)
        share = (tokens - fewest) / (most - fewest)
        weights = (1 - share, share) if share >= 0 else (tokens / fewest, 0)
        return Activations(
            weights[0] * small.kept + weights[1] * large.kept,
            weights[0] * small.peaks + weights[1] * large.peaks,
        )


def _steps(settings: Settings, examples: Examples, ranks: int) -> list[np.ndarray]:
    per_step = settings.examples_per_step(ranks)
    steps = count_steps(len(examples), per_step, settings.num_train_epochs, settings.max_steps)
    return [
        s.examples for s in training_steps(len(examples), per_step, min(steps, _STEPS_SAMPLED), settings.seed)
    ]


def _with_sharing(work: Workload, examples: Examples, steps: list[np.ndarray]) -> Workload:
    sample = steps[: max(1, _EXAMPLES_SORTED // len(steps[0]))]
    trees = [step_prefixes(examples, step, True, work.device) for step in sample]
    work = replace(work, shared=float(np.mean([tree.saving for tree in trees])))
    if not work.room_to_share(1):
        return work
    whole = (plan_micro_batches(tree, work.ranks, int(tree.lengths.sum()), packed=True) for tree in trees)
    most = max(sum(group.computed_tokens for group in of_rank) for step in whole for of_rank in step)
    return replace(work, step_tokens=min(work.step_tokens, max(work.longest, most + most // 8)))


def workloads(
    settings: Settings,
    data: tuple[Examples, Examples],
    meter: ActivationMeter,
    dtype: torch.dtype,
    device: str,
    ranks: int,
) -> tuple[Workload, Callable[[Path], Workload]]:
    """On the path that the model is likely to take, and on any other. `data` is to train and evaluate on."""
    examples, held_out = data
    lengths, steps = examples.lengths, _steps(settings, examples, ranks)
    longest, largest = int(lengths.max()), max(steps, key=lambda step: int(lengths[step].sum()))
    # A hard limit must hold for any micro-batch. Else a real step will do, whose attention weights are fewer.
    is_hard = device == "cuda" or settings.memory_limit_gb
    others = np.argsort(-lengths, kind="stable")[:_EXAMPLES_SORTED] if is_hard else largest
    company = list(dict.fromkeys([int(lengths.argmax()), *others.tolist()]))

    def on_path(path: Path) -> Workload:
        scaled = partial(_Scaled, meter, path, not settings.eval_only, examples, company, device)
        work = Workload(
            device=device,
            value_bytes=dtype.itemsize,
            ranks=ranks,
            longest=longest,
            step_tokens=int(lengths[largest].sum()) // ranks + longest * (ranks > 1),
            process_bytes=0,
            meter=scaled(),
            path=path,
            budget_is_given=bool(settings.max_tokens_per_micro_batch),
            saves_model=not (settings.eval_only or settings.save_adapter_only),
        )
        work = _with_sharing(work, examples, steps) if path.shares_prefixes else work
        most_tokens = min(work.step_tokens, settings.max_tokens_per_micro_batch or work.most_tokens)
        work = replace(work, meter=scaled(most_tokens))
        if held_out.lengths.max(initial=0) > longest:
            alone = [int(held_out.lengths.argmax())]
            work = replace(work, evaluation_meter=_Scaled(meter, path, False, held_out, alone, device))
        return work

    first = Keeping(checkpointed_blocks=meter.blocks * settings.gradient_checkpointing)
    for path in meter.likely_paths(scores_few_tokens(examples)):
        work = on_path(path)
        if isinstance(work.meter, _Scaled) and work.meter.measured(first):
            break
    return work, on_path
