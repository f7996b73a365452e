"""Which layers get adapters: those in the scope that can train, and whose adapters PEFT loads."""

import dis
import inspect
import logging
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cache
from typing import Any, cast

from torch import nn

from lora import is_linear, wrappable_layers
from utils.errors import UserError
from utils.model.blocks import find_blocks

log = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
_ONLY_BY_NAME = ("router", "indexer", "encoder_attn", "crossattention", "cross_attn")
# PEFT refuses `out_proj` in these, since their kernels read its weight directly.
_MAMBAS_IN_PEFT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_MOST_NAMES = 7


@cache
def _weight_reads(kind: Any, splits_layers: bool) -> set[tuple[str, str]]:
    """("child", "dtype") for each `child.weight.dtype` in a class's methods; ("child", "") for other uses.

    From the code and not from a trial, since another device or a kernel library takes other branches.
    """
    found = set()
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        method = inspect.unwrap(method)
        if "init" in name or not inspect.isfunction(method) or method.__module__.startswith("torch."):
            continue
        if "pretraining_tp" in method.__code__.co_names and not splits_layers:
            continue
        loads = [step.argval if step.opname == "LOAD_ATTR" else "" for step in dis.get_instructions(method)]
        for child, attribute, detail in zip(loads, loads[1:], loads[2:], strict=False):
            if child and attribute == "weight" and detail != "device":
                found.add((child, detail if detail == "dtype" else ""))
    return found


def read_directly(model: Any, also_dtype: bool = False) -> set[str]:
    """The layers whose weight the model reads without calling them, which would bypass an adapter."""
    config, details = model.config.get_text_config(), ("", "dtype") if also_dtype else ("",)
    # Bloom and its like can imitate tensor parallelism, on slices of their weights.
    splits = (getattr(config, "pretraining_tp", None) or 1) > 1 and getattr(config, "slow_but_exact", True)
    return {
        f"{name}.{child}".lstrip(".")
        for name, module in model.named_modules()
        for child, layer in module.named_children()
        if hasattr(layer, "weight")
        and any((child, detail) in _weight_reads(cast(Hashable, type(module)), splits) for detail in details)
    }


def _only_by_name(model: nn.Module) -> Iterator[str]:
    """Routers, and the parts to which text gives no gradient."""
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for child in children.keys() & {*_ONLY_BY_NAME, *["gate"] * ("experts" in children)}:
            yield from (inner for inner, _ in children[child].named_modules(prefix=f"{name}.{child}"))


def _bypassed(model: Any) -> set[str]:
    names = read_directly(model)
    if model.config.model_type in _MAMBAS_IN_PEFT:
        names.update(name for name, _ in model.named_modules() if name.endswith(".out_proj"))
    return names


def _matching(part: str, names: Collection[str], model: Any) -> list[str]:
    if part == ALL_LINEAR:
        # As in PEFT, all but the head. Nor a vision tower, since text gives it no gradient.
        decoder, head = find_blocks(model)[0].rpartition(".")[0], model.get_output_embeddings()
        heads = [name for name, module in model.named_modules() if module is head]
        return [name for name in names if name.startswith(decoder) and name not in heads]
    # Experts hold their gate and up projections as one.
    return [name for name in names if part in name or part in name.replace("s.gate_up_proj", "s.gate_proj")]


def _kinds(names: Collection[str]) -> str:
    return ", ".join(dict.fromkeys(".".join(name.split(".")[-2:]) for name in names))


def resolve_scope(model: Any, parts: Sequence[str], experts: Collection[str], every_linear: bool) -> set[str]:
    """The linear layers and the `experts` whose names contain one of `parts`.

    With `every_linear`, it takes routers and layers that cannot train too, but no experts.
    """
    names = [*wrappable_layers(model), *(() if every_linear else experts)]
    by_name, bypassed = (set(), set()) if every_linear else (set(_only_by_name(model)), _bypassed(model))
    scope: set[str] = set()
    left_out: list[str] = []
    for part in parts:
        if not (found := _matching(part, names, model)):
            listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
            raise UserError(
                f"No linear layer with a weight of its own has {part!r} in its name. "
                f"Such layers here: {listed or 'none'}",
                "Change --lora_module_name, or leave it out to wrap every block.",
            )
        wanted = [name for name in found if name not in by_name or name.endswith(part)] or found
        scope.update(name for name in wanted if name not in bypassed)
        left_out += [name for name in wanted if name in bypassed]
    reason = f"{type(model).__name__} reads the weights of {_kinds(left_out)} directly"
    if parts and not scope:
        raise UserError(f"{reason}, so adapters there would not train.", "Change --lora_module_name.")
    if left_out and next(model.parameters()).is_meta:  # once, before the run loads anything
        log.info("%s, so those layers get no adapters.", reason)
    return scope


def report_unreachable(model: Any, experts: Collection[str]) -> None:
    """Says so if much of the blocks is in a form that takes no adapters."""
    prefix, blocks = find_blocks(model)
    reachable = {id(module.weight) for module in blocks.modules() if is_linear(module)}
    sizes = {name: p for name, p in blocks.named_parameters(prefix) if p.dim() > 1}
    others = {n: p.numel() for n, p in sizes.items() if id(p) not in reachable and n not in experts}
    if (share := sum(others.values()) / max(1, sum(p.numel() for p in sizes.values()))) > 0.2:
        log.warning(
            "%.0f%% of the blocks' weights are in neither linear layers nor fused experts, "
            "and get no adapters: %s",
            100 * share,
            _kinds(others),
        )
