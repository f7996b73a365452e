"""Measures what a micro-batch holds: the run's own code, on hollow tensors, with one block of each kind."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import full_shape
from utils.data.batching.packing import MicroBatch
from utils.machine.memory_plan import Activations, Keeping, Path
from utils.model.blocks import find_blocks
from utils.model.faster_kernels import has_faster_kernels
from utils.model.hollow import Allocations, HollowAllocations, hollow_like
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.objective import Objective
from utils.model.transforms.base import Placement
from utils.model.transforms.fast_layers import stored_layers
from utils.model.transforms.pipeline import TransformedModel

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_VOCABULARY = 8  # of the chunked head, whose chunks the plan counts by itself


class _LikeFlash(torch.autograd.Function):
    """Holds what Flash attention does: its operands and output, and scratch for the gradients."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        output = value.new_empty(*query.shape[:2], value.shape[2])
        ctx.save_for_backward(
            query, key, value, output, query.new_empty(query.shape[:2], dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        gradients = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        # The queries' gradient is summed in fp32, and that of grouped keys and values is first per head.
        scratch = [torch.empty_like(query, dtype=torch.float32)]
        scratch += [
            key.new_empty(len(key), *query.shape[1:]) for _ in range(2 * (key.shape[1] < query.shape[1]))
        ]
        return *gradients, None, None


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """With a byte for each element's mask, as on a GPU and in `cpu_dropout`."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Blocks that differ only in their values, and in numbers such as their index, hold the same."""
    settings = (
        (name, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if (isinstance(value, bool | str | None) or "window" in key) and key != "layer_name"
    )
    return type(block), repr(list(settings)), tuple((p.shape, p.requires_grad) for p in block.parameters())


def _make_hollow(modules: Iterator[nn.Module], dtype: torch.dtype) -> None:
    for module in modules:
        for parameter in module.parameters(recurse=False):
            own = torch.float32 if parameter.requires_grad else dtype
            values = hollow_like(parameter, own if parameter.is_floating_point() else parameter.dtype)
            if parameter.is_meta:
                torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
            else:
                parameter.data = values
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, hollow_like(buffer, buffer.dtype))


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)


@dataclass
class _Visit:
    """Readings of the clock, as a block's two passes begin and end."""

    entered: int
    left: int = 0
    reentered: int = 0
    finished: int = 0


class _Pass:
    """One forward and backward pass, in which a block of a kind that has run hands its input on."""

    def __init__(self, allocations: Allocations, kinds: list[int]) -> None:
        self._allocations, self._kinds = allocations, kinds
        self._visits: dict[int, _Visit] = {}
        self._rest_of_output: dict[int, tuple[Any, ...] | None] = {}

    def _note(self, tensor: Tensor, visit: _Visit, moment: str) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: setattr(visit, moment, self._allocations.now))

    def run_block(self, index: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        hidden, *others = arguments or [keywords.pop("hidden_states")]
        if (kind := self._kinds[index]) != index:
            return hidden if (rest := self._rest_of_output[kind]) is None else (hidden, *rest)
        visit = self._visits[index] = _Visit(self._allocations.now)
        self._note(hidden, visit, "finished")
        output = forward(hidden, *others, **keywords)
        is_tuple = not isinstance(output, Tensor)
        self._rest_of_output[index] = tuple(output[1:]) if is_tuple else None
        self._note(output[0] if is_tuple else output, visit, "reentered")
        visit.left = self._allocations.now
        return output

    @property
    def blocks_run(self) -> int:
        return len(self._visits)

    def end_forward(self) -> int:
        self._rest_of_output.clear()
        return self._allocations.now

    def activations(self, loss_at: int) -> Activations:
        allocations, visits = self._allocations, list(self._visits.values())
        kept = [allocations.kept(visit.entered, visit.left, loss_at) for visit in visits]
        peaks = [
            max(
                allocations.peak(visit.entered if number else 0, visit.left),
                allocations.peak(visit.reentered, visit.finished or allocations.now)
                if visit.reentered
                else 0,
            )
            for number, visit in enumerate(visits)
        ]
        peaks.append(allocations.peak(visits[-1].left, visits[-1].reentered or loss_at))
        own = np.array(peaks) - np.cumsum([0, *kept])
        of_blocks = [*map(list(self._visits).index, self._kinds), len(visits)]
        return Activations(np.array([*kept, 0])[of_blocks], own[of_blocks])


class ActivationMeter:
    """Takes over a meta model. With `allocations`, it measures a model that has its weights instead."""

    def __init__(
        self,
        model: TransformedModel,
        dtype: torch.dtype,
        device: str,
        allocations: type[Allocations] | None = None,
    ) -> None:
        self._device, self._dtype, self._allocations = device, dtype, allocations or HollowAllocations
        self._blocks = find_blocks(model.model)[1]
        self.blocks = len(self._blocks)
        kinds = list(map(_kind, self._blocks))
        self._kinds = list(map(kinds.index, kinds))
        if allocations is None:
            runs = {*self._kinds, len(kinds) - 1}
            idle = {
                m for index, block in enumerate(self._blocks) if index not in runs for m in block.modules()
            }
            _make_hollow((module for module in model.model.modules() if module not in idle), dtype)
            with HollowAllocations():
                for group in (group for group in model.lora_groups.groups if group.layers[0] not in idle):
                    group.prepare(Placement(dtype, _CPU))
        objective = self._objective = Objective(model, dtype)
        model.model.get_input_embeddings().sparse = objective.sparse_embeddings = False
        objective.router_loss = None
        objective.attention_kernel = _LikeFlash.apply if device == "cuda" else None
        if objective.head:
            with torch.random.fork_rng([]):
                small = nn.Linear(objective.head.weight.shape[1], _VOCABULARY, bias=False, dtype=dtype)
            objective.head = ChunkedHead(small.requires_grad_(False), LogitTransform())
            objective.head.tokens_per_chunk = 2**30

    @contextmanager
    def _watching(self, path: Path) -> Iterator[_Pass]:
        last = len(self._kinds) - 1
        kinds = [*self._kinds[:-1], last if path.scored_last_block else self._kinds[last]]
        with ExitStack() as stack:
            watched = _Pass(allocations := self._allocations(), kinds)
            for index, block in enumerate(self._blocks):
                stack.enter_context(
                    _replaced(block, "forward", partial(watched.run_block, index, block.forward))
                )
            stack.enter_context(_replaced(F, "dropout", _dropout))
            stack.enter_context(torch.random.fork_rng([]))
            stack.enter_context(allocations)
            yield watched

    def measure(self, path: Path, keeping: Keeping, trains: bool, batch: MicroBatch) -> Activations | None:
        """None if the model does not run on this path, or not on a CPU."""
        objective, anchor = self._objective, torch.zeros((), requires_grad=True)
        if self._device == "cuda" and has_faster_kernels(objective.model):
            return None  # torch's stand-ins for those hold far more
        batch = replace(batch, labels=batch.labels % _VOCABULARY) if path.chunked else batch
        # The backward pass ends there, since the plan counts the weights' gradients by itself.
        embeddings = objective.model.get_input_embeddings()
        try:
            objective.take(path)
            objective.follow(keeping, self._device)
            objective.train(trains)
            with (
                embeddings.register_forward_hook(lambda _, __, output: output.detach() + anchor),
                self._watching(path) as watched,
                torch.set_grad_enabled(trains),
            ):
                loss = objective(batch)
                loss_at = watched.end_forward()
                if path.packed and len(objective.last_packing.windows_seen) < watched.blocks_run:  # type: ignore[union-attr]
                    return None
                if trains:
                    torch.autograd.grad(loss, anchor)
                del loss
                return watched.activations(loss_at)
        except Exception:  # a model's own code has many ways to refuse
            log.debug("The model cannot be measured on %s.", path, exc_info=True)
            return None
        finally:
            objective.take(Path())  # the model may be measured again, in another dtype

    def estimate(self, path: Path, keeping: Keeping, tokens: int) -> Activations:
        """For a model that cannot be measured: every linear layer keeps its input and its output."""
        widths = [
            sum(x.in_features + x.out_features for x in stored_layers(b).values()) for b in self._blocks
        ]
        vocabulary, hidden = full_shape(self._objective.model.get_output_embeddings().weight)
        kept = np.full(len(widths), hidden) if keeping.checkpointed_blocks else np.array(widths)
        head = 4 * hidden + 6 * vocabulary * (not path.chunked)
        scale = tokens * self._dtype.itemsize
        return Activations(scale * np.array([*kept, 0]), scale * np.array([*(2 * np.array(widths)), head]))

    def likely_paths(self, few_scored: bool) -> list[Path]:
        """The fastest first."""
        objective = self._objective
        chunked, fused = objective.head is not None, any(f.count for f in objective.transformed.fused_blocks)
        padded = [Path(chunked=chunked, tiles_masks=tiles) for tiles in (objective.may_tile_masks, False)]
        return [Path(True, chunked, fused, few_scored, shares_prefixes=True), *padded]
