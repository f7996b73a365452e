"""Which parameters train, and at which rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import (
    convert_linear_layer_to_lora,
    full_shape,
    is_linear,
    lora_layers,
    only_optimize_lora_parameters,
)
from utils.errors import UserError
from utils.model.blocks import find_blocks
from utils.model.initial_adapter import adapted_layers, load_adapter, read_adapter
from utils.model.quantized import choose_layers_to_pack
from utils.settings import Settings


@dataclass(frozen=True)
class ParameterGroup:
    name: str
    parameters: list[nn.Parameter]
    learning_rate: float
    weight_decay: float

    @property
    def size(self) -> int:
        return sum(full_shape(parameter).numel() for parameter in self.parameters)


def _forward_with_row(module: Any, forward: Any, *arguments: Any, **keywords: Any) -> Any:
    # An instance attribute hides the frozen parameter for the length of this call.
    vars(module)["weight"] = with_token_row(module)
    try:
        return forward(*arguments, **keywords)
    finally:
        del vars(module)["weight"]


def with_token_row(module: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The module's weight, with its one trained row in place."""
    weight = module.weight.to(dtype or module.weight.dtype, copy=True)
    weight[module.token_id] = module.token_row
    return weight


def attach_token_row(module: Any, token_id: int, row: nn.Parameter) -> None:
    module.token_id, module.token_row = token_id, row
    module.forward = partial(_forward_with_row, module, module.forward)


def _train_token_rows(model: Any, token_id: int) -> None:
    """Train one row of the frozen embeddings and head, without optimizer state for all the others."""
    rows: dict[int, nn.Parameter] = {}
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        if not module.weight.requires_grad and not hasattr(module, "lora_scaling"):
            row = nn.Parameter(module.weight[token_id].detach().to(torch.float32, copy=True))
            attach_token_row(module, token_id, rows.setdefault(id(module.weight), row))


def _adapters_only(settings: Settings, model: Any) -> bool:
    if settings.only_optimize_lora is not None:
        return settings.only_optimize_lora
    # DeepSpeed-Chat's users expect more to train; PEFT's do not.
    return model.config.model_type != "opt" and not settings.lora_module_name


def _wrap(model: Any, scope: Sequence[str], settings: Settings) -> None:
    # The layer divides by the rank.
    alpha = settings.lora_alpha * (math.sqrt(settings.lora_dim) if settings.use_rslora else 1)
    try:
        convert_linear_layer_to_lora(model, scope, settings.lora_dim, alpha, settings.lora_dropout)
    except ValueError as error:
        cure = "Change --lora_module_name, or leave it out to wrap every block."
        if settings.init_adapter and not settings.lora_module_name:
            cure = "The adapter wraps that layer. Merge it with PEFT, and use that model."
        raise UserError(str(error), cure) from error
    # The layers know only their quotient, and the saved adapter needs both.
    model.lora_scaling_options = {"lora_alpha": settings.lora_alpha, "use_rslora": settings.use_rslora}


def _add_adapters(model: Any, settings: Settings) -> None:
    if folder := settings.init_adapter:
        tensors = read_adapter(folder)
        _wrap(model, [*settings.lora_module_name, *adapted_layers(model, tensors, folder)], settings)
        load_adapter(model, tensors, folder)
    else:
        _wrap(model, settings.lora_module_name or [find_blocks(model)[0] + "."], settings)
    if _adapters_only(settings, model):
        only_optimize_lora_parameters(model)
        return
    embeddings = model.get_input_embeddings().weight
    for module in model.modules():
        # Matrices outside the scope stay frozen, those of mixture-of-experts layers too.
        if not isinstance(module, nn.Embedding):
            for name, parameter in module.named_parameters(recurse=False):
                is_matrix = (is_linear(module) and name == "weight") or parameter.dim() > 2
                if is_matrix and parameter is not embeddings:
                    parameter.requires_grad_(False)


def choose_trainable(model: Any, settings: Settings, eot_token_id: int | None) -> list[ParameterGroup]:
    """Add adapters and freeze the rest, as the flags ask. Returns the groups that are not empty."""
    rate, adapter_rate = settings.learning_rate, settings.lora_learning_rate
    if settings.lora_dim:
        _add_adapters(model, settings)
        if eot_token_id is not None:
            _train_token_rows(model, eot_token_id)
        if settings.load_in_4bit:
            choose_layers_to_pack(model)
        if adapter_rate is None:
            adapter_rate = rate if rate is not None and _adapters_only(settings, model) else 5e-4
    if rate is None:
        rate = 1e-3 if settings.lora_dim else 1e-5

    adapters = [
        p for layer in lora_layers(model).values() for p in (layer.lora_right_weight, layer.lora_left_weight)
    ]
    taken = set(map(id, adapters))
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in taken]
    # Told apart by shape, since every architecture names its norms differently.
    matrices, vectors = [p for p in others if p.dim() > 1], [p for p in others if p.dim() <= 1]
    only_rows = settings.lora_dim and _adapters_only(settings, model)
    groups = [
        ParameterGroup(
            f"adapters of rank {settings.lora_dim}", adapters, adapter_rate or 0.0, settings.weight_decay
        ),
        ParameterGroup(
            "embeddings" if settings.lora_dim else "weights", matrices, rate, settings.weight_decay
        ),
        ParameterGroup("the end token's rows" if only_rows else "biases and norms", vectors, rate, 0.0),
    ]
    return [group for group in groups if group.parameters]
