"""Adds LoRA adapters and freezes the rest. Owns them, and every parameter that trains as it stands."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import (
    LinearLayer_LoRA,
    gathered,
    is_linear,
    lora_layers,
    wrap_layers,
    wrappable_layers,
)
from utils.errors import UserError
from utils.model.base_model import LoadedModel
from utils.model.blocks import find_blocks
from utils.model.experts.peft_layout import to_peft, wrapper_names
from utils.model.experts.stack import ExpertStack
from utils.model.initial_adapter import InitialAdapter, adapted_layers, load_adapter, read_initial
from utils.model.scope import report_unreachable, resolve_scope
from utils.model.transforms.base import PeftAdapter, Transform, Update
from utils.model.transforms.choices import Choices
from utils.model.transforms.experts import GroupedExperts
from utils.settings import Settings


def _matrices(model: Any) -> Iterator[nn.Parameter]:
    """Those outside the scope stay frozen too, and so do the matrices of mixture-of-experts layers."""
    embeddings = model.get_input_embeddings().weight
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            for name, parameter in module.named_parameters(recurse=False):
                is_matrix = (isinstance(module, nn.Linear) or is_linear(module)) and name == "weight"
                if (is_matrix or parameter.dim() > 2) and parameter is not embeddings:
                    yield parameter


def _value_of(parameter: Tensor, base: Tensor) -> Tensor:
    return parameter.detach()


class Adapters(Transform):
    def __init__(
        self, settings: Settings, choices: Choices, loaded: LoadedModel, experts: GroupedExperts
    ) -> None:
        self._settings, self._choices, self._loaded, self._experts = settings, choices, loaded, experts
        self.stacks: dict[str, ExpertStack] = {}  # those that have adapters
        self.layers: dict[str, LinearLayer_LoRA] = {}
        self.initial: InitialAdapter | None = None
        # The base model's parameters that train, or that came with --init_adapter. A tied one has two names.
        self.changed: dict[str, nn.Parameter] = {}

    def apply(self, model: Any) -> None:
        self._model, base_parameters = model, dict(model.named_parameters(remove_duplicate=False))
        replaced: set[int] = set()
        if self._settings.lora_dim:
            if folder := self._settings.init_adapter:
                self.initial = read_initial(folder, self._loaded, self._settings, self._experts.stacks)
            self._wrap(model)
            if self.initial:
                replaced = set(map(id, load_adapter(model, self.initial)))
            self._freeze(model, base_parameters.values())
        self.changed = {n: p for n, p in base_parameters.items() if p.requires_grad or id(p) in replaced}
        self._linear_layers = {name for name, module in model.named_modules() if is_linear(module)}

    def _freeze(self, model: Any, base_parameters: Iterable[nn.Parameter]) -> None:
        frozen = set(map(id, _matrices(model)))
        if not self._choices.as_in_0_1:  # PEFT could save the experts' biases only with their weights
            frozen |= {id(stack.bias) for stack in self._experts.stacks.values()}
        for parameter in base_parameters:
            if self._choices.adapters_only or id(parameter) in frozen:
                parameter.requires_grad_(False)

    def _scope(self, model: Any) -> set[str]:
        parts, stacks = self._settings.lora_module_name, self._experts.stacks
        if not (parts or self.initial):
            parts = (find_blocks(model)[0] + ".",)
            if next(model.parameters()).is_meta:
                report_unreachable(model, stacks)
        scope = resolve_scope(model, parts, stacks, self._choices.as_in_0_1)
        if self.initial:
            given = adapted_layers(model, self.initial, stacks)
            if others := set(given) - wrappable_layers(model).keys() - stacks.keys():
                raise UserError(
                    f"The adapter in {self.initial.folder} wraps {min(others)}, "
                    "which is no linear layer with a weight of its own.",
                    "Merge it with PEFT, and use that model.",
                )
            scope.update(given)
        return scope

    def _wrap(self, model: Any) -> None:
        settings, rank, scope = self._settings, self._settings.lora_dim, self._scope(model)
        # The layer divides by the rank.
        alpha = settings.lora_alpha * (math.sqrt(rank) if settings.use_rslora else 1)
        torch.manual_seed(settings.seed)
        linear = [name for name in wrappable_layers(model) if name in scope]
        self.layers = lora_layers(wrap_layers(model, linear, rank, alpha, settings.lora_dropout))
        self.stacks = {name: stack for name, stack in self._experts.stacks.items() if name in scope}
        added: list[Any] = [
            stack.add_adapters(rank, alpha, settings.lora_dropout) for stack in self.stacks.values()
        ]
        is_peft_recipe = settings.lora_alpha != 1 or settings.use_rslora
        if settings.lora_init == "peft" or (settings.lora_init is None and is_peft_recipe):
            for layer in (*self.layers.values(), *added):  # from a bound of 1/sqrt(rank) to 1/sqrt(inputs)
                layer.adapter_parameters()[0].data.mul_(math.sqrt(rank / layer.in_features))

    def updates(self) -> Iterator[Update]:
        for name, parameter in self.changed.items():
            yield Update(name, [parameter], partial(_value_of, parameter))
        for name, layer in self.layers.items():
            yield Update(f"{name}.weight", layer.adapter_parameters(), layer.merged_weight)
        for name, stack in self.stacks.items():
            yield Update(name, stack.factors, stack.merged_weight)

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
            "fan_in_fan_out": any(layer.storage.fan_in_fan_out for layer in self.layers.values()),
            "target_modules": list(self.layers),
        }
        if self.stacks:
            self._add_experts(adapter)
        self._add_base_parameters(adapter)

    def _add_experts(self, adapter: PeftAdapter) -> None:
        for name, wrapper in wrapper_names(self.stacks).items():
            with gathered(factors := self.stacks[name].factors):
                for letter, factor in zip("AB", to_peft(self.stacks[name], *factors), strict=True):
                    adapter.add(f"{wrapper}.lora_{letter}.weight", factor)
        # PEFT matches the ends of names, and these ends also fit a class that wraps the language model.
        decoder = find_blocks(self._model)[0].rpartition(".")[0]
        adapter.config["target_parameters"] = [name.removeprefix(f"{decoder}.") for name in self.stacks]
        adapter.config["lora_dropout"] = 0.0  # PEFT refuses any other beside target_parameters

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
