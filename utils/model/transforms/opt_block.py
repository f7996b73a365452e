"""OPT's decoder block on a packed row, with few passes over memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from utils.machine.kernel_check import agrees, triton_serves
from utils.model.attention.interface import attend
from utils.model.attention.layout import AttentionOptions, Packing
from utils.model.tiles import Tiles
from utils.model.transforms.base import Transform

_WIDEST = 8192  # a row must fit one program's registers


@cache
def _kernels_are_right(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    from utils.model.kernels.residual import DropoutAdd, NormBesideResidual

    seed = torch.ones((), dtype=torch.int64, device=device)

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normed, residual = NormBesideResidual.apply(x, weight, bias, 1e-5)
        return DropoutAdd.apply(normed, residual, 0.25, seed)

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ones = torch.ones(x.shape, dtype=dtype, device=device)
        kept = DropoutAdd.apply(ones, torch.zeros_like(ones), 0.25, seed).cpu() > 0
        if not 0.7 < kept.float().mean() < 0.8:
            raise RuntimeError("it drops the wrong share of elements")
        return x + F.layer_norm(x, (width,), weight, bias) * kept / 0.75

    return agrees("fused residual", fused, plain, [(176, width), (width,), (width,)], dtype, device)


def _sublayer(block: Any, norm: nn.LayerNorm, inner: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """x + dropout(inner(x)), with the norm before or after."""
    rate, width = block.dropout * block.training, x.shape[-1]
    may_fuse = block.do_layer_norm_before and norm.bias is not None
    if may_fuse and width <= _WIDEST and triton_serves(x) and _kernels_are_right(width, x.dtype, x.device):
        from utils.model.kernels.residual import DropoutAdd, NormBesideResidual

        normed, residual = NormBesideResidual.apply(x, norm.weight, norm.bias, norm.eps)
        if not rate:
            return inner(normed) + residual
        # Drawn on the device, so that a CUDA graph draws anew at each replay.
        return DropoutAdd.apply(inner(normed), residual, rate, torch.randint(2**62, (), device=x.device))
    if block.do_layer_norm_before:
        return x + F.dropout(inner(norm(x)), rate)
    return norm(x + F.dropout(inner(x), rate))


def _forward(block: Any, tiles: Tiles, hidden_states: Tensor, **keywords: Any) -> Tensor:
    packing: Packing | None = keywords.get("packing")
    if packing is None or not packing.fused_blocks:
        return type(block).forward(block, hidden_states, **keywords)
    attention = block.self_attn

    def self_attention(x: Tensor) -> Tensor:
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (p.forward(x).view(x.shape[0], attention.num_heads, -1) for p in projections)
        # The kernel scales the scores for nothing, where OPT scales the queries in a pass of their own.
        options = AttentionOptions(attention.scaling, attention.dropout * block.training)
        return attention.out_proj.forward(attend(query, key, value, packing, options).flatten(1))

    def feed_forward(x: Tensor) -> Tensor:
        return block.fc2.forward(block.activation_fn(block.fc1.forward(x)))

    x = _sublayer(block, block.self_attn_layer_norm, self_attention, hidden_states.squeeze(0))
    mlp = partial(_sublayer, block, block.final_layer_norm, feed_forward)
    return tiles.run(mlp, [x], block.final_layer_norm, block.fc1, block.fc2).unsqueeze(0)


class FusedOptBlocks(Transform):
    """Unpacked input still takes the block's own code, with which the start-up comparison checks ours."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self.count = tiles, 0

    def apply(self, model: Any) -> None:
        for block in model.modules():
            if type(block).__name__ == "OPTDecoderLayer":
                block.forward = partial(_forward, block, self._tiles)
                self.count += 1
