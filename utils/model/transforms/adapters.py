"""Adds LoRA adapters and freezes the rest. Owns them, and every parameter that trains as it stands."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import (
    LinearLayer_LoRA,
    convert_linear_layer_to_lora,
    gathered,
    is_linear,
    lora_layers,
    only_optimize_lora_parameters,
    wrappable_layers,
)
from utils.errors import UserError
from utils.model.base_model import LoadedModel
from utils.model.blocks import find_blocks
from utils.model.initial_adapter import InitialAdapter, adapted_layers, load_adapter, read_initial
from utils.model.transforms.base import PeftAdapter, Transform, Update
from utils.settings import Settings

ALL_LINEAR = "all-linear"


def _all_linear(model: Any) -> list[str]:
    """As in PEFT, all but the head. A vision tower is left out too, since text gives it no gradient."""
    decoder, head = find_blocks(model)[0].rpartition(".")[0], model.get_output_embeddings()
    return [
        name
        for name, layer in wrappable_layers(model).items()
        if name.startswith(decoder) and layer is not head
    ]


def _freeze_matrices(model: Any) -> None:
    """Matrices outside the scope stay frozen, those of mixture-of-experts layers too."""
    embeddings = model.get_input_embeddings().weight
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            for name, parameter in module.named_parameters(recurse=False):
                is_matrix = (is_linear(module) and name == "weight") or parameter.dim() > 2
                if is_matrix and parameter is not embeddings:
                    parameter.requires_grad_(False)


def _value_of(parameter: Tensor, base: Tensor) -> Tensor:
    return parameter.detach()


class Adapters(Transform):
    def __init__(self, settings: Settings, adapters_only: bool, loaded: LoadedModel) -> None:
        self._settings, self._adapters_only, self._loaded = settings, adapters_only, loaded
        self.layers: dict[str, LinearLayer_LoRA] = {}
        self.initial: InitialAdapter | None = None
        # The base model's parameters that train, or that came with --init_adapter. A tied one has two names.
        self.changed: dict[str, nn.Parameter] = {}

    def apply(self, model: Any) -> None:
        self._model, base_parameters = model, dict(model.named_parameters(remove_duplicate=False))
        replaced: set[int] = set()
        if self._settings.lora_dim:
            if folder := self._settings.init_adapter:
                self.initial = read_initial(folder, self._loaded, self._settings)
            self._wrap(model)
            if self.initial:
                replaced = set(map(id, load_adapter(model, self.initial)))
            if self._adapters_only:
                only_optimize_lora_parameters(model)
            else:
                _freeze_matrices(model)
        self.changed = {n: p for n, p in base_parameters.items() if p.requires_grad or id(p) in replaced}
        self._linear_layers = {name for name, module in model.named_modules() if is_linear(module)}

    def _scope(self, model: Any) -> list[str]:
        parts = self._settings.lora_module_name
        scope = [name for part in parts for name in (_all_linear(model) if part == ALL_LINEAR else [part])]
        if self.initial:
            return scope + adapted_layers(model, self.initial)
        return scope or [find_blocks(model)[0] + "."]

    def _wrap(self, model: Any) -> None:
        settings, rank = self._settings, self._settings.lora_dim
        # The layer divides by the rank.
        alpha = settings.lora_alpha * (math.sqrt(rank) if settings.use_rslora else 1)
        torch.manual_seed(settings.seed)
        try:
            convert_linear_layer_to_lora(model, self._scope(model), rank, alpha, settings.lora_dropout)
        except ValueError as error:
            cure = "Change --lora_module_name, or leave it out to wrap every block."
            if settings.init_adapter and not settings.lora_module_name:
                cure = "The adapter wraps that layer. Merge it with PEFT, and use that model."
            raise UserError(str(error), cure) from error
        self.layers = lora_layers(model)
        is_peft_recipe = settings.lora_alpha != 1 or settings.use_rslora
        if settings.lora_init == "peft" or (settings.lora_init is None and is_peft_recipe):
            for layer in self.layers.values():  # from a bound of 1/sqrt(rank) to one of 1/sqrt(inputs)
                layer.adapter_parameters()[0].data.mul_(math.sqrt(rank / layer.in_features))

    def updates(self) -> Iterator[Update]:
        for name, parameter in self.changed.items():
            yield Update(name, [parameter], partial(_value_of, parameter))
        for name, layer in self.layers.items():
            yield Update(f"{name}.weight", layer.adapter_parameters(), layer.merged_weight)

    def add_to_adapter(self, adapter: PeftAdapter) -> None:
        for name, layer in self.layers.items():
            with gathered(factors := layer.adapter_parameters()):
                adapter.add(f"{name}.lora_A.weight", factors[0].T)
                adapter.add(f"{name}.lora_B.weight", factors[1].T)
        settings = self._settings
        adapter.config |= {
            "r": settings.lora_dim,
            "lora_alpha": int(settings.lora_alpha) if settings.lora_alpha % 1 == 0 else settings.lora_alpha,
            "use_rslora": settings.use_rslora,
            "lora_dropout": settings.lora_dropout,
            "fan_in_fan_out": next(iter(self.layers.values())).storage.fan_in_fan_out,
            "target_modules": list(self.layers),
        }
        self._add_base_parameters(adapter)

    def _add_base_parameters(self, adapter: PeftAdapter) -> None:
        """PEFT takes a linear layer's bias by itself, and any other parameter with its whole module."""
        model, whole_modules, has_biases = self._model, [], False
        for prefix in dict.fromkeys(name.rpartition(".")[0] for name in self.changed):
            module = model.get_submodule(prefix)
            own = dict(module.named_parameters(recurse=False))
            names = [name for name in own if f"{prefix}.{name}" in self.changed]
            if prefix in self.layers or (names == ["bias"] and prefix in self._linear_layers):
                has_biases |= "bias" in names
            else:
                names = list(own)
                whole_modules += [prefix] if next(module.children(), None) is None else []
            with gathered(own[name] for name in names):
                for name in names:
                    adapter.add(f"{prefix}{'.base_layer' * (prefix in self.layers)}.{name}", own[name])
        adapter.config |= {"bias": "all" if has_biases else "none", "modules_to_save": whole_modules or None}
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if embeddings.weight is head.weight and embeddings in map(model.get_submodule, whole_modules):
            adapter.config["ensure_weight_tying"] = True
