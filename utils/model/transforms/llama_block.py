"""The Llama family's decoder block on a packed row, with few passes over memory and few calls on the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora import compute_dtype
from utils.model.attention.interface import attend
from utils.model.attention.layout import AttentionOptions, Packing
from utils.model.gated_mlp import ACTIVATIONS, gated
from utils.model.rope import attention_heads, rotation_tables
from utils.model.tiles import Tiles
from utils.model.transforms.base import Transform
from utils.model.transforms.fast_layers import fast_norm
from utils.model.transforms.lora_groups import GroupLoraLayers, LoraGroup

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3_Moe", "Gemma", "Gemma2", "Gemma3")
_BLOCK_CLASSES = {
    (f"transformers.models.{name.lower()}", f"{name.replace('_', '')}DecoderLayer") for name in _FAMILIES
}


def _activation_name(mlp: Any) -> str | None:
    if not hasattr(mlp, "act_fn"):
        return None
    x = torch.linspace(-4, 4, 17)
    own = mlp.act_fn(x) if next(mlp.act_fn.parameters(), None) is None else x
    return next((name for name, (f, _) in ACTIVATIONS.items() if torch.allclose(f(x), own, atol=1e-6)), None)


def _tables(packing: Packing, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Once for all the blocks that share them. The entry holds `cos`, so that its id stays its own."""
    if (key := ("rope", id(cos))) not in packing.cache:
        packing.cache[key] = rotation_tables(cos, sin, dtype), cos
    return packing.cache[key][0]


@dataclass(frozen=True)
class _Block:
    """Calls each layer's `forward` directly: ZeRO-3 gathers the block whole, and needs no hooks inside it."""

    block: Any
    activation: str | None  # None for experts, or for one that is not ours
    window: int | None
    softcap: float | None
    projections: LoraGroup | None  # the query, key and value
    gate_and_up: LoraGroup | None
    after_attention: tuple[Any, ...]  # a norm, the MLP, and its output's norm if it has one
    tiles: Tiles
    head_norms: tuple[Any, ...]  # Qwen3 and Gemma 3
    has_output_norms: bool  # Gemma 2 and 3

    def __call__(self, hidden_states: Tensor, **keywords: Any) -> Tensor:
        block, packing = self.block, keywords.get("packing")
        if packing is None or not packing.fused_blocks:
            return type(block).forward(block, hidden_states, **keywords)
        x = hidden_states.squeeze(0)
        cos, sin = keywords["position_embeddings"]
        tables = _tables(packing, cos, sin, compute_dtype(x))
        x = x + self._attention(block.input_layernorm.forward(x), tables, packing)
        if self.activation is None:  # it runs in tiles by itself, and a router's loss needs all the rows
            return self._mlp(x).unsqueeze(0)
        return self.tiles.run(self._mlp, [x], *self.after_attention).unsqueeze(0)

    def _attention(self, x: Tensor, tables: tuple[Tensor, Tensor], packing: Packing) -> Tensor:
        attention = self.block.self_attn
        layers = _projections(attention)
        parts = self.projections.parts(x) if self.projections else [layer.forward(x) for layer in layers]
        counts = tuple(layer.out_features // attention.head_dim for layer in layers)
        heads = attention_heads(parts, counts, tables, self.head_norms)
        del parts
        dropout = attention.attention_dropout if attention.training else 0.0
        options = AttentionOptions(attention.scaling, dropout, self.window, self.softcap)
        output = attention.o_proj.forward(attend(*heads, packing, options).flatten(1))
        return self.block.post_attention_layernorm.forward(output) if self.has_output_norms else output

    def _mlp(self, residual: Tensor) -> Tensor:
        mlp, group = self.block.mlp, self.gate_and_up
        x = self.after_attention[0].forward(residual)
        if self.activation is None:
            x = mlp(x.unsqueeze(0)).squeeze(0)
        else:
            parts = group.parts(x) if group else (mlp.gate_proj.forward(x), mlp.up_proj.forward(x))
            x = mlp.down_proj.forward(gated(self.activation, parts))
        return residual + (self.after_attention[2].forward(x) if self.has_output_norms else x)


def _projections(attention: Any) -> tuple[Any, ...]:
    return attention.q_proj, attention.k_proj, attention.v_proj


def _after_attention(block: Any) -> tuple[Any, ...]:
    if hasattr(block, "pre_feedforward_layernorm"):
        return block.pre_feedforward_layernorm, block.mlp, block.post_feedforward_layernorm
    return block.post_attention_layernorm, block.mlp


class FusedLlamaBlocks(Transform):
    """Unpacked input still takes the block's own code, with which the start-up comparison checks ours."""

    def __init__(self, lora_groups: GroupLoraLayers, tiles: Tiles) -> None:
        self._lora_groups, self._tiles, self.count = lora_groups, tiles, 0

    def apply(self, model: Any) -> None:
        groups = {tuple(group.layers): group for group in self._lora_groups.groups}
        for block in model.modules():
            family = type(block).__module__.rpartition(".")[0], type(block).__name__
            if family in _BLOCK_CLASSES:
                attention, kind, activation = block.self_attn, family[1], _activation_name(block.mlp)
                # Only Mistral's read their window from the configuration, and only Gemma 2 caps its scores.
                holder = attention.config if kind.startswith(("Mistral", "Mixtral")) else attention
                head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
                block.forward = _Block(
                    block,
                    activation,
                    getattr(holder, "sliding_window", None),
                    attention.attn_logit_softcapping if kind == "Gemma2DecoderLayer" else None,
                    groups.get(_projections(attention)),
                    groups.get((block.mlp.gate_proj, block.mlp.up_proj)) if activation else None,
                    _after_attention(block),
                    self._tiles,
                    head_norms=tuple(map(fast_norm, head_norms)),
                    has_output_norms=hasattr(block, "pre_feedforward_layernorm"),
                )
                self.count += 1
