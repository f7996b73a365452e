"""activation(gate) * up, and both gradients, each in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _kernel(
    gate: tl.tensor, up: tl.tensor, out_or_grad: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, IS_GELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Both activations are x * sigmoid(f(x)). Without `d_gate`, this is the forward pass."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places, dense = columns < WIDTH, row * STRIDE + columns, row * WIDTH + columns
    x, scale = tl.load(gate + places, inside).to(tl.float32), tl.load(up + places, inside).to(tl.float32)
    if IS_GELU:
        inner, slope = 1.5957691216 * x * (1 + 0.044715 * x * x), 1.5957691216 * (1 + 0.134145 * x * x)
    else:
        inner, slope = x, 1.0
    share = tl.sigmoid(inner)
    if d_gate is None:
        tl.store(out_or_grad + dense, x * share * scale, inside)
    else:
        grad = tl.load(out_or_grad + dense, inside).to(tl.float32)
        tl.store(d_up + places, grad * x * share, inside)
        tl.store(d_gate + places, grad * scale * share * (1 + x * (1 - share) * slope), inside)


def _launch(activation: str, gate: Tensor, *others: Tensor | None) -> None:
    rows, width = gate.shape
    _kernel[(rows, triton.cdiv(width, _BLOCK))](
        gate, *others, width, gate.stride(0), activation != "silu", _BLOCK
    )


def gated_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The gate and up, and later their gradients, all have the same strides."""
    out = torch.empty_like(gate, memory_format=torch.contiguous_format)
    _launch(activation, gate, up, out, None, None)
    return out


def gated_backward(
    grad: Tensor, inputs: tuple[Tensor, Tensor], gradients: tuple[Tensor, Tensor], activation: str
) -> None:
    _launch(activation, *inputs, grad, *gradients)
