"""Runs a function that treats each token alone on a tile of tokens at a time, in both passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from utils.model.recompute import RandomState


class _Saved(torch.autograd.Function):
    """Saves tensors for another operation, before that one runs.

    A checkpointed block is recomputed only as far as its last saved tensor, and so stops short of the tiles.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


@dataclass
class _Job:
    function: Callable[..., Tensor]
    tokens: int
    inputs: int  # how many; the parameters follow them
    saved: Any  # the output of `_Saved`, which keeps that operation alive

    def tiles(self, count: int) -> list[slice]:
        return [slice(start, start + self.tokens) for start in range(0, count, self.tokens)]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Tensor:
        inputs, kind = tensors[: job.inputs], tensors[0].device.type
        ctx.job, ctx.parameters, ctx.random = job, tensors[job.inputs :], RandomState(inputs[0])
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        output = None
        for rows in job.tiles(len(inputs[0])):
            part = job.function(*(x[rows] for x in inputs))
            output = part.new_empty(len(inputs[0]), *part.shape[1:]) if output is None else output
            output[rows] = part
        assert output is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job, needs = ctx.job, ctx.needs_input_grad[1:]
        inputs, job.saved = job.saved.grad_fn.saved_tensors, None
        totals: list[Any] = [torch.empty_like(x) if n else None for x, n in zip(inputs, needs, strict=False)]
        totals += [torch.zeros_like(parameter, dtype=torch.float32) for parameter in ctx.parameters]
        wanted = [index for index, total in enumerate(totals) if total is not None]
        with ctx.random.replayed():
            for rows in job.tiles(len(grad)):
                leaves = [x[rows].detach().requires_grad_(n) for x, n in zip(inputs, needs, strict=False)]
                with torch.enable_grad(), torch.autocast(*ctx.autocast):
                    part = job.function(*leaves)
                sources = [*leaves, *ctx.parameters]
                found = torch.autograd.grad(
                    part, [sources[index] for index in wanted], grad[rows], materialize_grads=True
                )
                for index, gradient in zip(wanted, found, strict=True):
                    if index < job.inputs:
                        totals[index][rows] = gradient
                    else:
                        totals[index] += gradient
        return None, *totals


class Tiles:
    """One for a model. Its setting may change between any two micro-batches."""

    def __init__(self) -> None:
        self.tokens: int | None = None  # in a tile; None runs all at once

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], *owners: nn.Module) -> Tensor:
        """`inputs` have a row for each token, and `owners` hold the parameters that the function reads."""
        # A single tile takes the same way, since ZeRO needs every rank's gradients in the same order.
        if self.tokens is None or not len(inputs[0]):
            return function(*inputs)
        parameters = {id(p): p for owner in owners for p in owner.parameters() if p.requires_grad}
        anchor = torch.empty(0, requires_grad=True)
        saved = _Saved.apply(anchor, *(x.detach() for x in inputs))
        return _Tiled.apply(_Job(function, self.tokens, len(inputs), saved), *inputs, *parameters.values())
