"""Runs fused experts as grouped matmuls in half precision, whatever their storage and adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import compute_dtype, operand
from utils.model.experts.grouped import Projection, Routing, has_grouped_kernel, suits_grouped_kernel
from utils.model.experts.stack import ExpertStack
from utils.model.gated_mlp import ACTIVATIONS, gated
from utils.model.tiles import Tiles
from utils.model.transforms.base import Transform

_LLAMA4_MOE = "Llama4TextMoe"


def _follows_interface(module: Any) -> bool:
    """transformers' experts interface, through which a module declares its layout."""
    return hasattr(module, "is_transposed") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


def _gate(module: Any, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _fused_gate(activation: str, rows: Tensor) -> Tensor:
    return gated(activation, [rows])


def _activation(module: Any) -> Any:
    """The module's own, or ours if that gives the same: it keeps less for the backward pass."""
    if not getattr(module, "has_gate", True):
        return module.act_fn
    own = getattr(module, "_apply_gate", partial(_gate, module))
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return own
    x = (5 * torch.arange(256.0).sin()).sinh().view(4, 64)  # far enough out to meet a clamp
    for name, (function, _) in ACTIVATIONS.items():
        if torch.allclose(own(x), function(x[:, :32]) * x[:, 32:], atol=1e-5):
            return partial(_fused_gate, name)
    return own


class _Experts:
    """The forward pass of one layer's experts."""

    def __init__(self, module: Any, tiles: Tiles, fan_in_fan_out: bool, weighs_inputs: bool = False) -> None:
        self._tiles = tiles
        self._module, self._weighs_inputs, self.batch_invariant = module, weighs_inputs, False
        up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        self.up, self.down = (ExpertStack(module, name, fan_in_fan_out) for name in (up, "down_proj"))
        self._activation = _activation(module)

    def _route(self, x: Tensor, chosen: Tensor) -> Routing:
        if self.batch_invariant:
            return Routing.batch_invariant(chosen, self.up.experts)
        suits = suits_grouped_kernel(self.up) and suits_grouped_kernel(self.down)
        return Routing.of(chosen, self.up.experts, suits and has_grouped_kernel(x))

    @torch.compiler.disable  # the shapes change with every micro-batch
    def forward(self, hidden_states: Tensor, *arguments: Tensor, **keywords: Tensor) -> Tensor:
        """The others, under whichever names, are each token's experts and its weights for them."""
        chosen, weights = sorted([*arguments, *keywords.values()], key=Tensor.is_floating_point)
        x = operand(hidden_states, compute_dtype(hidden_states))
        if not len(x):
            return hidden_states
        with torch.autocast(x.device.type, enabled=False):
            inputs = x, chosen.long(), weights.to(x.dtype)
            return self._tiles.run(self._compute, inputs, self._module).to(hidden_states.dtype)

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        routing, up, down = self._route(x, chosen), self.up, self.down
        row_weights = routing.per_row(weights)[:, None]

        def with_bias(rows: Tensor, stack: ExpertStack) -> Tensor:
            if stack.bias is None:
                return rows
            return rows + stack.bias.index_select(0, routing.per_row(chosen)).to(x.dtype)

        rows = with_bias(Projection(up, routing, from_tokens=True)(x), up)
        if self._weighs_inputs:  # the filling has the weight 0, and so stays 0 through the gate
            return Projection(down, routing, to_tokens=True)(self._activation(rows * row_weights))
        rows = self._activation(rows).to(x.dtype)
        if getattr(self._module, "has_post_expert_norm", False):
            rows = with_bias(Projection(down, routing)(rows), down)
            rows = self._module._apply_post_expert_norm(rows, routing.per_row(chosen))
            return routing.result(rows * row_weights, by_token=True)
        # Weighted before the linear projection, where the rows are narrow and are kept anyway.
        out = Projection(down, routing, to_tokens=True)(rows * row_weights)
        if down.bias is None:
            return out
        return out + weights.new_zeros(len(x), down.experts).scatter_add(1, chosen, weights) @ down.bias.to(
            x.dtype
        )


def _llama4_forward(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Its own code gives every token to every expert, most of them with the weight 0."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = layer.router(x)
    weights, chosen = scores.topk(layer.top_k, dim=1)
    return layer.shared_expert(x) + layer.experts(x, chosen, weights), logits


class GroupedExperts(Transform):
    """Owns no parameter. Later transforms give its stacks their adapters and their storage."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self.stacks: dict[str, ExpertStack] = {}  # by the names of their weights
        self._layers: list[_Experts] = []

    def apply(self, model: nn.Module) -> None:
        modules: dict[str, Any] = dict(model.named_modules())
        for name, module in modules.items():
            parent = modules[name.rpartition(".")[0]]
            if _follows_interface(module):
                layer = _Experts(module, self._tiles, module.is_transposed)
            elif type(parent).__name__ == _LLAMA4_MOE and module is parent.experts:
                layer = _Experts(module, self._tiles, fan_in_fan_out=True, weighs_inputs=True)
                parent.forward = partial(_llama4_forward, parent)
            else:
                continue
            module.forward = layer.forward
            self._layers.append(layer)
            self.stacks |= {f"{name}.{stack.name}": stack for stack in (layer.up, layer.down)}

    @contextmanager
    def batch_invariant(self) -> Iterator[None]:
        """Slow, and for the start-up comparison only."""
        for layer in self._layers:
            layer.batch_invariant = True
        try:
            yield
        finally:
            for layer in self._layers:
                layer.batch_invariant = False
