"""Lets the plan run a block's MLPs on a tile of tokens at a time, in any architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from utils.model.blocks import find_blocks
from utils.model.tiles import Tiles
from utils.model.transforms.base import Transform
from utils.model.transforms.fast_layers import StoredLayer

_MLPS = ("mlp", "feed_forward", "ffn", "shared_expert", "shared_experts", "shared_mlp")


def _is_dense(module: nn.Module) -> bool:
    """A router's outputs feed its loss, and a convolution reads other tokens."""
    children = list(module.children())
    holders = (child for child in children if any(p.dim() > 1 for p in child.parameters()))
    has_layers = any(isinstance(child, StoredLayer) for child in children)
    has_own = next(module.parameters(recurse=False), None) is not None
    return has_layers and not has_own and all(isinstance(holder, StoredLayer) for holder in holders)


@dataclass(frozen=True)
class _TiledMlp:
    mlp: nn.Module
    own: Callable[..., Any]
    tiles: Tiles

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self.tiles.tokens is None or keywords or not all(map(torch.is_tensor, arguments)):
            return self.own(*arguments, **keywords)
        leading = arguments[0].shape[:-1]

        def on_rows(*rows: Tensor) -> Tensor:
            return self.own(*(x.unflatten(0, (*[1] * (len(leading) - 1), -1)) for x in rows)).flatten(0, -2)

        return self.tiles.run(on_rows, [x.flatten(0, -2) for x in arguments], self.mlp).unflatten(0, leading)


class TiledMlps(Transform):
    """The start-up comparison checks that these do treat each token alone."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles

    def apply(self, model: Any) -> None:
        for name, module in find_blocks(model)[1].named_modules():
            if name.rpartition(".")[2] in _MLPS and _is_dense(module):
                module.forward = _TiledMlp(module, module.forward, self._tiles).forward
