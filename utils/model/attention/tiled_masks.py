"""transformers' own SDPA for the padded path, with a window's mask made for one tile of queries at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

TILED_MASKS = "step1_tiled_masks"
_TILE_QUERIES = 1024


@dataclass(frozen=True)
class _Mask:
    """What `sdpa_mask` would have been given. A model that reads its mask fails on this at start-up."""

    arguments: dict[str, Any]

    def part(self, queries: slice, keys: slice) -> Tensor | None:
        bounds = {"q_offset": queries.start, "q_length": queries.stop - queries.start}
        bounds |= {"kv_offset": keys.start, "kv_length": keys.stop - keys.start}
        return sdpa_mask(**self.arguments | bounds | {"allow_is_causal_skip": False})


def _mask(**arguments: Any) -> _Mask | Tensor | None:
    is_plain = arguments.get("allow_is_causal_skip", True) and arguments.get("local_size") is None
    return sdpa_mask(**arguments) if is_plain else _Mask(arguments)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    mask, length = attention_mask, query.shape[2]
    if not isinstance(mask, _Mask):
        return sdpa_attention_forward(module, query, key, value, mask, **keywords)
    window = mask.arguments.get("local_size")
    if length <= _TILE_QUERIES or (window and length < window and mask.arguments["allow_is_causal_skip"]):
        return sdpa_attention_forward(module, query, key, value, sdpa_mask(**mask.arguments), **keywords)

    def attend(part: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        queries = slice(start, start + part.shape[2])
        keys = slice(max(0, start - (window or length)), queries.stop)
        return sdpa_attention_forward(
            module, part, key[:, :, keys], value[:, :, keys], mask.part(queries, keys), **keywords
        )[0]

    # Checkpointed, or the tiles' masks would all be kept for the backward pass.
    outputs = [
        checkpoint(attend, part, key, value, number * _TILE_QUERIES, use_reentrant=False)
        for number, part in enumerate(query.split(_TILE_QUERIES, dim=2))
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TILED_MASKS, _attention)
AttentionMaskInterface.register(TILED_MASKS, _mask)
