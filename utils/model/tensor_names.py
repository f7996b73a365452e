"""How the tensors in a model's files become those of the loaded model, and the way back.

transformers renames, fuses and splits tensors as it loads. Only this file uses its rules for that.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from utils.model.configuration import loads_as_wrapper

natural_order = dot_natural_key  # layer 2 before layer 10


@dataclass(eq=False)
class StoredTensors:
    """Stored tensors that load together: one under another name, or all the experts of a layer."""

    first_name: str  # in the loaded model
    converter: Any = None
    # For each stored name, the converter's pattern that matches it, and the name that the converter sees.
    stored: dict[str, tuple[str, str]] = field(default_factory=dict)

    def load(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first_name: tensors[next(iter(self.stored))]}
        converter = copy.deepcopy(self.converter)
        for name, (pattern, _) in self.stored.items():
            converter.add_tensor(self.first_name, name, pattern, tensors[name])
        return _convert(converter, self.first_name, model)

    def store(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The inverse of `load`."""
        if self.converter is None:
            return dict.fromkeys(self.stored, tensors[self.first_name])
        converter = self.converter.reverse_transform()
        for name in sorted(tensors, key=natural_order):
            target, pattern = converter.rename_source_key(name)
            converter.add_tensor(target, name, pattern, tensors[name])
        prefix = f"{model.base_model_prefix}."
        names = {seen.removeprefix(prefix): name for name, (_, seen) in self.stored.items()}
        converted = _convert(converter, target, model)
        return {names.get(name.removeprefix(prefix), name): tensor for name, tensor in converted.items()}


def _convert(converter: Any, name: str, model: Any) -> dict[str, Tensor]:
    converted = converter.convert(name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def converts_in_loading(model: Any) -> bool:
    """Whether some tensors are made anew from the stored ones, and so are no maps of a file."""
    return any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(model))


class PeftRenaming:
    """PEFT puts an adapter's keys through the rules for the model's files, and some of those spoil a name
    that is new already. Such a key has to be saved under its old name."""

    def __init__(self, model: Any) -> None:
        self._rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

    def loaded(self, key: str) -> str:
        renamed = rename_source_key(key, self._rules, [])[0]
        return key if key.endswith(renamed) else renamed

    def stored(self, key: str) -> str:
        if self.loaded(key) == key:
            return key
        backwards = [rule.reverse_transform() for rule in reversed(self._rules)]
        ways = (rename_source_key(key, rules, [])[0] for rules in (backwards, *([r] for r in backwards)))
        return next((old for old in ways if self.loaded(old) == key), key)


def find_sources(model: Any, stored: Mapping[str, Tensor]) -> dict[str, StoredTensors]:
    """By the names in the model as it was loaded. `stored` may hold meta tensors."""
    rules, loaded, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, StoredTensors] = {}
    for key in sorted(stored, key=natural_order):
        renamed = rename_source_key(key, renamings, [])[0]
        name, pattern = rename_source_key(renamed, [], converters, prefix, loaded)
        if name not in loaded and key in loaded:
            name, pattern = key, None
        if name in loaded:
            sources.setdefault(name, StoredTensors(name, by_pattern.get(pattern))).stored[key] = (
                pattern,
                renamed,
            )
    return {name: source for source in sources.values() for name in source.load(stored, model)}


@dataclass(frozen=True)
class PublishedClass:
    """The class that config.json names, where we load only the language model inside it."""

    name: str
    prefixes: dict[str, str]  # from each child of the loaded model to its place in that class

    def their_name(self, name: str) -> str:
        return _with_prefix_replaced(name, self.prefixes)

    def our_name(self, name: str) -> str:
        return _with_prefix_replaced(name, {theirs: ours for ours, theirs in self.prefixes.items()})


def _with_prefix_replaced(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def find_published_class(model: Any, config: Any) -> PublishedClass | None:
    """`config` is the whole of config.json, of which `model.config` may be only the text part."""
    if loads_as_wrapper(config):  # loaded whole, but PEFT's auto class for causal models does not know it
        return PublishedClass(type(model).__name__, {})
    name = next(iter(config.architectures or ()), "")
    if type(model.config) is type(config) or (kind := getattr(transformers, name, None)) is None:
        return None
    if kind.config_class is not type(config):
        return None
    with torch.device("meta"):
        published = kind(copy.deepcopy(config))
    head = published.get_output_embeddings()
    prefixes: dict[str, str] = {}
    for ours, child in model.named_children():
        for theirs, module in published.named_modules():
            if module is head if child is model.get_output_embeddings() else type(module) is type(child):
                prefixes.setdefault(ours, theirs)
    return PublishedClass(name, prefixes)
