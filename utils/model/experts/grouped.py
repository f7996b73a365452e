"""Grouped matmuls: each expert's matrix and adapters on that expert's rows, with no merged weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lora import matmul, matmul_as, operand
from utils.machine.kernel_check import agrees, generation
from utils.model.experts.stack import ExpertStack

# Each expert's rows are filled up to a multiple of this. A GPU's kernel needs that alignment, and oneDNN
# compiles a kernel for each shape that it meets.
ROW_MULTIPLE = 16
_ALIGNMENT = 8  # elements, for the grouped kernel


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=ends)


@dataclass(frozen=True)
class _OneExpert:
    rows: slice
    expert: int

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        return matmul(x, matrices[self.expert])

    def base(self, start: Tensor | None, x: Tensor, stack: ExpertStack, backward: bool) -> Tensor:
        return stack.storage.addmm(start, x, stack.weight, self.expert, backward)

    def write_gradient(self, into: Tensor, x: Tensor, grad: Tensor) -> None:
        into[self.expert] = matmul_as(x.T, grad, into.dtype)


@dataclass(frozen=True)
class _AllExperts:
    """One kernel for all, so that the host need not learn how many rows each has."""

    rows: slice
    ends: Tensor

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        return _grouped_mm(x, matrices, self.ends)

    def base(self, start: Tensor | None, x: Tensor, stack: ExpertStack, backward: bool) -> Tensor:
        matrices = stack.storage.whole(stack.weight, x.dtype)
        out = self.matmul(x, matrices if stack.storage.fan_in_fan_out != backward else matrices.mT)
        return out if start is None else out.add_(start)

    def write_gradient(self, into: Tensor, x: Tensor, grad: Tensor) -> None:
        into.copy_(_grouped_mm(x.T, grad, self.ends))


@cache
def _kernel_is_right(dtype: torch.dtype, device: torch.device) -> bool:
    def fast(x: Tensor, matrices: Tensor) -> tuple[Tensor, ...]:
        x, matrices, ends = x.detach(), matrices.detach(), torch.tensor([16, 64], device=x.device).int()
        pairs = ((x, matrices), (x, matrices.mT), (x.T, x))
        return tuple(_grouped_mm(a, b, ends) for a, b in pairs)

    def plain(x: Tensor, matrices: Tensor) -> tuple[Tensor, ...]:
        parts = x.split([16, 48])
        outputs = (torch.cat(list(map(torch.mm, parts, stack))) for stack in (matrices, matrices.mT))
        return *outputs, torch.stack([part.T @ part for part in parts])

    return agrees("grouped matmul", fast, plain, [(64, 24), (2, 24, 24)], dtype, device)


def has_grouped_kernel(x: Tensor) -> bool:
    is_suited = x.is_cuda and x.dtype == torch.bfloat16 and generation(x.device) >= 8
    return is_suited and _kernel_is_right(x.dtype, x.device)


def suits_grouped_kernel(stack: ExpertStack) -> bool:
    return stack.storage.has_whole and not (stack.in_features % _ALIGNMENT or stack.out_features % _ALIGNMENT)


@dataclass(frozen=True)
class Routing:
    """A row for each token at each of its experts, sorted by expert. Rows of filling repeat token 0."""

    slots: Tensor  # [tokens, active experts]: the row of each choice
    tokens: Tensor  # of each row
    parts: Sequence[_OneExpert | _AllExperts]

    @classmethod
    def of(cls, chosen: Tensor, experts: int, in_one_kernel: bool) -> "Routing":
        sorted_experts, order = chosen.flatten().long().sort(stable=True)
        starts = torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=chosen.device))
        # For the kernel, no group is empty.
        sizes = (starts.diff() + ROW_MULTIPLE - 1 + in_one_kernel) // ROW_MULTIPLE * ROW_MULTIPLE
        if not in_one_kernel:  # fewer shapes still, at a cost of a twentieth
            coarse = 2 ** (sizes.clamp(min=1).float().log2().long() - 3).clamp(min=0)
            sizes = (sizes + coarse - 1) // coarse * coarse
        ends = sizes.cumsum(0)
        shifts = (ends - sizes - starts[:-1]).index_select(0, sorted_experts)
        rows = torch.arange(len(order), device=chosen.device) + shifts
        parts: list[_OneExpert | _AllExperts]
        if in_one_kernel:
            count = (len(order) // ROW_MULTIPLE + experts) * ROW_MULTIPLE  # the most that there can be
            ends[-1:].fill_(count)
            parts = [_AllExperts(slice(None), ends.int())]
        else:
            count = (bounds := [0, *ends.tolist()])[-1]
            parts = [_OneExpert(slice(a, b), n) for n, (a, b) in enumerate(pairwise(bounds)) if a < b]
        tokens = order.new_zeros(count).scatter_(0, rows, order // chosen.shape[1])
        return cls(torch.empty_like(order).scatter_(0, order, rows).view(chosen.shape), tokens, parts)

    @classmethod
    def batch_invariant(cls, chosen: Tensor, experts: int) -> "Routing":
        """Every expert has a row for every token, so that no token's rounding depends on the others."""
        count, own = len(chosen), torch.arange(len(chosen), device=chosen.device)
        parts = [_OneExpert(slice(n * count, (n + 1) * count), n) for n in range(experts)]
        return cls(chosen * count + own[:, None], own.repeat(experts), parts)

    def per_row(self, values: Tensor) -> Tensor:
        """From one value for each choice to one for each row, with zeros for the filling."""
        return values.new_zeros(len(self.tokens)).scatter(0, self.slots.flatten(), values.flatten())

    def read(self, x: Tensor, rows: slice, by_token: bool) -> Tensor:
        return x.index_select(0, self.tokens[rows]) if by_token else x[rows]

    def write(self, whole: Tensor | None, rows: slice, part: Tensor) -> Tensor:
        """Each part is copied at once, so that the next one finds its memory free and in the cache."""
        if len(self.parts) == 1:
            return part
        whole = part.new_empty(len(self.tokens), part.shape[1]) if whole is None else whole
        whole[rows] = part
        return whole

    def result(self, rows: Any, by_token: bool) -> Tensor:
        """The rows, or else each token's sum of them."""
        return F.embedding_bag(self.slots, rows, mode="sum") if by_token else rows


@dataclass(frozen=True)
class Projection:
    """Tokens are gathered and summed inside the operation, so that no copy for each expert is kept."""

    stack: ExpertStack
    routing: Routing
    from_tokens: bool = False  # the input has a row for each token, not for each of the routing's rows
    to_tokens: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        adapters = self.stack.adapters
        dropped = (
            F.dropout(x, adapters.dropout) if adapters and adapters.training and adapters.dropout else None
        )
        return _Project.apply(self, x, dropped, self.stack.weight, *self.stack.factors)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, float] | None:
        """A, B and the scaling. They are cast again for the backward pass, since a kept copy is large."""
        if (adapters := self.stack.adapters) is None:
            return None
        lora_a, lora_b = (operand(factor, dtype) for factor in adapters.adapter_parameters())
        if isinstance(self.routing.parts[0], _AllExperts) and (filling := -lora_a.shape[2] % _ALIGNMENT):
            lora_a, lora_b = F.pad(lora_a, (0, filling)), F.pad(lora_b, (0, 0, 0, filling))
        return lora_a, lora_b, adapters.lora_scaling


class _Project(torch.autograd.Function):
    """Every parameter gets a whole gradient, also for experts without tokens, as ZeRO needs of each rank."""

    @staticmethod
    def forward(ctx: Any, job: Projection, x: Tensor, dropped: Tensor | None, *parameters: Tensor) -> Tensor:
        routing, factors, outputs, hiddens = job.routing, job.factors(x.dtype), None, None
        for part in routing.parts:
            rows, update = routing.read(x, part.rows, job.from_tokens), None
            if factors:
                lora_a, lora_b, scaling = factors
                branch = rows if dropped is None else routing.read(dropped, part.rows, job.from_tokens)
                hidden = part.matmul(branch, lora_a).mul_(scaling)
                hiddens, update = routing.write(hiddens, part.rows, hidden), part.matmul(hidden, lora_b)
            outputs = routing.write(outputs, part.rows, part.base(update, rows, job.stack, backward=False))
        ctx.job = job
        if factors or job.stack.weight.requires_grad:
            ctx.save_for_backward(x, dropped, hiddens)
        return routing.result(outputs, job.to_tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            return None, *_gradients(ctx.job, grad.contiguous(), *(ctx.saved_tensors or [None] * 3))


def _gradients(job: Projection, grads: Tensor, x: Any, dropped: Any, hidden: Any) -> list[Tensor | None]:
    """Of the input, the input after dropout, the weight, and A and B if there are any."""
    routing, stack, factors = job.routing, job.stack, job.factors(grads.dtype)
    d_weight = torch.zeros_like(stack.weight) if stack.weight.requires_grad else None
    d_factors = [torch.zeros_like(factor, dtype=torch.float32) for factor in (factors or ())[:2]]
    d_rows = d_dropped = None
    for part in routing.parts:
        grad, d_branch = routing.read(grads, part.rows, job.to_tokens), None
        if factors:
            lora_a, lora_b, scaling = factors
            branch = routing.read(x if dropped is None else dropped, part.rows, job.from_tokens)
            d_hidden = part.matmul(grad, lora_b.mT).mul_(scaling)
            part.write_gradient(d_factors[0], branch, d_hidden)
            part.write_gradient(d_factors[1], hidden[part.rows], grad)
            d_branch = part.matmul(d_hidden, lora_a.mT)
            if dropped is not None:
                d_dropped, d_branch = routing.write(d_dropped, part.rows, d_branch), None
        if d_weight is not None:
            rows = routing.read(x, part.rows, job.from_tokens)
            part.write_gradient(d_weight, *((rows, grad) if stack.storage.fan_in_fan_out else (grad, rows)))
        d_rows = routing.write(d_rows, part.rows, part.base(d_branch, grad, stack, backward=True))
    if stack.adapters:
        rank = stack.adapters.lora_left_weight.shape[1]
        d_factors = [d_factors[0][:, :, :rank], d_factors[1][:, :rank]]
    d_inputs = (
        None if rows is None else routing.result(rows, job.from_tokens) for rows in (d_rows, d_dropped)
    )
    return [*d_inputs, d_weight, *d_factors]
