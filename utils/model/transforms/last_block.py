"""In the last block, computes the queries, the output projection and the MLP for scored positions only."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from utils.model.attention.layout import Packing
from utils.model.blocks import find_blocks
from utils.model.transforms.base import Transform
from utils.model.transforms.fast_layers import StoredLayer

_ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
_PROJECTIONS = ("q_proj", "o_proj", "out_proj", "c_proj", "dense")
_MLPS = ("mlp", "feed_forward", "fc1", "fc2")


def _children(module: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name in names]


def _select(rows: Tensor, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].index_select(-2, rows), *inputs[1:]


def _spread(rows: Tensor, count: int, module: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):  # experts also return their router's scores
        return _spread(rows, count, module, inputs, output[0]), *output[1:]
    return output.new_zeros(*output.shape[:-2], count, output.shape[-1]).index_copy_(-2, rows, output)


class ScoredLastBlock(Transform):
    """The other rows get zeros, so the block's own code runs unchanged, in any architecture."""

    def apply(self, model: Any) -> None:
        block = find_blocks(model)[1][-1]
        projections = [
            layer for part in _children(block, _ATTENTIONS) for layer in _children(part, _PROJECTIONS)
        ]
        self._modules = [*(p for p in projections if isinstance(p, StoredLayer)), *_children(block, _MLPS)]
        self._own: Callable[..., Any] = partial(type(block).forward, block)
        self._usual, block.forward = block.forward, self._forward

    def _forward(self, *arguments: Any, **keywords: Any) -> Any:
        packing: Packing | None = keywords.get("packing")
        if packing is None or (rows := packing.for_last_block.query_rows) is None:
            return self._usual(*arguments, **keywords)
        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(_select, rows)))
                hooks.enter_context(
                    module.register_forward_hook(partial(_spread, rows, len(packing.positions)))
                )
            return self._own(*arguments, **keywords | {"packing": packing.for_last_block})
