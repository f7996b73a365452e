"""Cross-entropy and its derivative in one kernel, a program to each row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    WRITE_GRADIENT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    gradient += row * STRIDE
    label = tl.load(labels + row)
    of_label = tl.load(logits + label)
    largest, total = of_label, 0.0
    for start in range(0, STRIDE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Masked by the stride, which is aligned, so that the loads stay wide.
        values = tl.load(logits + columns, columns < STRIDE, eviction_policy="evict_last")
        values = tl.where(columns < VOCABULARY, values, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    tl.store(losses + row, largest - of_label + tl.log(total))
    if WRITE_GRADIENT:
        tl.debug_barrier()  # in fp32 the gradient overwrites the logits
        for start in range(0, STRIDE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(logits + columns, columns < STRIDE, eviction_policy="evict_first")
            slope = tl.exp(values - largest) / total - (columns == label).to(tl.float32)
            tl.store(gradient + columns, tl.where(columns < VOCABULARY, slope, 0.0), columns < STRIDE)


def cross_entropy(logits: Tensor, labels: Tensor, gradient: Tensor | None) -> Tensor:
    """Each row's loss, from fp32 logits. Both matrices may be the first columns of equally wider ones."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _kernel[(len(logits),)](
        logits, labels, losses, logits if gradient is None else gradient, gradient is not None,
        logits.shape[1], logits.stride(0), BLOCK=32768, num_warps=32,
    )  # fmt: skip
    return losses
