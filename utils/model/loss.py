"""The output head and its cross-entropy, a chunk of tokens at a time, so that no full logits exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import compute_dtype, matmul, matmul_as, operand, supports_fp32_output
from utils.cpu.heap import recycled_empty
from utils.machine.kernel_check import agrees, triton_serves
from utils.model.transforms.token_rows import TrainedRows

_VOCABULARY_MULTIPLE = 8  # tensor cores need rows of logits that are aligned
_CPU_SOFTMAX_ELEMENTS = 2**19  # what stays in a core's cache between passes
_CPU_GRADIENT_ROWS = 4096

Softmax = Callable[[Tensor, Tensor, Tensor | None, "LogitTransform"], Tensor]


@dataclass(frozen=True)
class LogitTransform:
    """What a model does between its head and its softmax."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def softmax_loss(
    logits: Tensor, labels: Tensor, gradient: Tensor | None, transform: LogitTransform
) -> Tensor:
    """Each row's loss, in fp32. Writes its derivative into `gradient`, which may be `logits` itself."""
    logits = transform(logits.float())
    probabilities = logits.softmax(-1)
    # From the likeliest token, since the label's own probability may underflow.
    below_top = logits.gather(1, labels[:, None]) - logits.amax(-1, keepdim=True)
    of_labels = below_top + probabilities.amax(-1, keepdim=True).log()
    if gradient is not None:
        # Subtracted before rounding: in 16 bits, a probability near 1 would leave nothing.
        gradient.copy_(probabilities.scatter_(1, labels[:, None], of_labels.expm1()))
        if transform.softcap:
            gradient.mul_(1 - (logits / transform.softcap).square())
        if transform.scale != 1:
            gradient.mul_(transform.scale)
    return -of_labels.squeeze(1)


def total_loss(losses: Tensor, counts: Tensor) -> Tensor:
    """`counts` says how often each of the first losses counts. The others count once."""
    return losses.sum() + (losses[: len(counts)] * (counts - 1)).sum() if len(counts) else losses.sum()


def _triton_loss(logits: Tensor, labels: Tensor, gradient: Tensor | None, _: LogitTransform) -> Tensor:
    from utils.model.kernels.cross_entropy import cross_entropy

    return cross_entropy(logits, labels, gradient)


@cache
def _triton_loss_is_right(vocabulary: int, dtype: torch.dtype, device: torch.device) -> bool:
    def results(softmax: Softmax, logits: Tensor) -> tuple[Tensor, Tensor]:
        labels = torch.tensor([0, vocabulary - 1, vocabulary // 2], device=logits.device)
        gradient = torch.empty_like(logits)[:, :vocabulary]
        in_fp32 = logits.detach().float()[:, :vocabulary]
        return softmax(in_fp32, labels, gradient, LogitTransform()), gradient

    shape = (3, vocabulary + -vocabulary % _VOCABULARY_MULTIPLE)
    return agrees(
        "fused loss", partial(results, _triton_loss), partial(results, softmax_loss), [shape], dtype, device
    )


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype:
        return operand(weight, dtype)
    return recycled_empty(weight.shape, dtype, weight.device).copy_(weight)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, may_shift: bool) -> Tensor:
    if supports_fp32_output(hidden):
        logits = matmul_as(hidden, weight.T, torch.float32)
    elif hidden.dtype == torch.float32 or not may_shift:
        logits = matmul(hidden, weight.T)
    else:
        # This matmul is rounded to 16 bits, which moves GPT-2's logits, near -100, by up to 0.25.
        # Softmax ignores a shift, so centre each row before that rounding.
        centre = hidden @ weight[:: max(1, len(weight) // 64)].mean(0, keepdim=True).T
        logits = torch.addmm(-centre, hidden, weight.T)
    return logits if bias is None else logits.add_(bias)


def _add_matmul(total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
    """total += gradient.T @ hidden, with no temporary as large as the head."""
    if total.is_cuda and total.dtype == hidden.dtype:
        total.addmm_(gradient.T, hidden)
    elif supports_fp32_output(hidden):
        torch.addmm(total, gradient.T, hidden, out_dtype=total.dtype, out=total)
    else:
        parts = zip(total.split(_CPU_GRADIENT_ROWS), gradient.split(_CPU_GRADIENT_ROWS, dim=1), strict=True)
        for rows, columns in parts:
            rows += matmul(columns.T, hidden)


class _Chunks:
    """The logits of `hidden`, a chunk of rows at a time. On a GPU they have some columns of filling."""

    def __init__(self, hidden: Tensor, weight: Tensor, head: "ChunkedHead") -> None:
        self._hidden, self._head, self.vocabulary = hidden, head, len(weight)
        filling = -len(weight) % _VOCABULARY_MULTIPLE if hidden.is_cuda else 0
        matrix = _cast(weight, hidden.dtype)
        self.matrix = F.pad(matrix, (0, 0, 0, filling)) if filling else matrix
        self._bias = None if head.bias is None else F.pad(head.bias, (0, filling))
        fused = head.transform == LogitTransform() and triton_serves(hidden)
        fused = fused and _triton_loss_is_right(len(weight), hidden.dtype, hidden.device)
        self.softmax: Softmax = _triton_loss if fused else softmax_loss
        count = max(1, -(-len(hidden) // head.tokens_per_chunk))
        size = max(1, -(-len(hidden) // count))
        self.rows = [slice(start, start + size) for start in range(0, len(hidden), size)]

    def logits(self, rows: slice) -> Tensor:
        return _logits(
            self._hidden[rows], self.matrix, self._bias, may_shift=not self._head.transform.softcap
        )

    def blocks(self, logits: Tensor) -> list[slice]:
        """Of a chunk's rows, for the softmax."""
        size = max(1, _CPU_SOFTMAX_ELEMENTS // self.vocabulary) if logits.is_cpu else len(logits)
        return [slice(start, start + size) for start in range(0, len(logits), size)]


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, head: "ChunkedHead", labels: Tensor, counts: Tensor, *inputs: Any) -> Tensor:
        hidden, weight, _, token_rows = inputs
        needs_hidden, needs_weight, needs_bias, needs_rows = ctx.needs_input_grad[3:]
        chunks, vocabulary = _Chunks(hidden, weight, head), len(weight)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if needs_hidden else None
        d_weight = (
            recycled_empty(chunks.matrix.shape, torch.float32, hidden.device).zero_()
            if needs_weight
            else None
        )
        d_bias = hidden.new_zeros(vocabulary, dtype=torch.float32) if needs_bias else None
        d_rows = torch.zeros_like(token_rows, dtype=torch.float32) if needs_rows else None
        for rows in chunks.rows:
            logits = chunks.logits(rows)
            gradient = (
                logits if logits.dtype == hidden.dtype else torch.empty_like(logits, dtype=hidden.dtype)
            )
            gradient[:, vocabulary:] = 0
            for block in chunks.blocks(logits):
                losses[rows][block] = chunks.softmax(
                    logits[block, :vocabulary],
                    labels[rows][block],
                    gradient[block, :vocabulary],
                    head.transform,
                )
            del logits
            if len(repeats := counts[rows]):
                gradient[: len(repeats)].mul_(repeats[:, None])
            if d_hidden is not None:
                d_hidden[rows] = matmul(gradient, chunks.matrix)
            if d_weight is not None:
                _add_matmul(d_weight, gradient, hidden[rows])
            if d_bias is not None:
                d_bias += gradient[:, :vocabulary].sum(0, dtype=torch.float32)
            if d_rows is not None and head.rows:
                d_rows += (
                    gradient.index_select(1, head.rows.token_ids).T.float() @ hidden[rows].float()
                ).flatten()
            del gradient
        # Autograd adds a tied embedding's gradient in place, but not to a view.
        d_weight = d_weight[:vocabulary] if d_weight is not None and len(d_weight) > vocabulary else d_weight
        ctx.gradients = [d_hidden, d_weight, d_bias, d_rows]
        return total_loss(losses, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients[0] is not None:
            # In fp32, so that the factor, one over the step's tokens, is not itself rounded to 16 bits.
            gradients[0] = gradients[0].float()
        return None, None, None, *(None if part is None else part.mul_(grad) for part in gradients)


def score_labels(
    logits: Tensor, labels: Tensor, transform: LogitTransform, softmax: Softmax = softmax_loss
) -> Tensor:
    """[2, rows]: each label's loss, and 1 where it is likelier than every other token. Spoils `logits`."""
    losses, of_labels = softmax(logits, labels, None, transform), logits.gather(1, labels[:, None])
    is_likeliest = of_labels[:, 0] > logits.scatter_(1, labels[:, None], -torch.inf).amax(-1)
    return torch.stack([losses, is_likeliest.float()])


class ChunkedHead(nn.Module):
    """Shares a linear head's parameters. As a module, it makes ZeRO-3 gather them once for all chunks."""

    def __init__(self, head: nn.Linear, transform: LogitTransform, rows: TrainedRows | None = None) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self.transform, self.rows = transform, rows
        self.token_row = rows.values if rows else None
        self.tokens_per_chunk = 512

    def forward(
        self, hidden: Tensor, labels: Tensor, counts: Tensor | None = None, alias: Tensor | None = None
    ) -> Tensor:
        """The summed loss. Without gradients, what `score_labels` gives in its place."""
        weight = self.weight if alias is None else alias
        hidden = operand(hidden, compute_dtype(self.weight))
        if self.rows:
            self.rows.write_into(self.weight.data)
        with torch.autocast(hidden.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return self._scores(_Chunks(hidden, weight, self), labels)
            counts = labels[:0] if counts is None else counts
            return _ChunkedLoss.apply(self, labels, counts, hidden, weight, self.bias, self.token_row)

    def _scores(self, chunks: _Chunks, labels: Tensor) -> Tensor:
        scores = labels.new_empty(2, len(labels), dtype=torch.float32)
        for rows in chunks.rows:
            logits = chunks.logits(rows)
            for block in chunks.blocks(logits):
                scores[:, rows][:, block] = score_labels(
                    logits[block, : chunks.vocabulary], labels[rows][block], self.transform, chunks.softmax
                )
            del logits
        return scores
