"""Refuses --init_adapter on a model that already has that adapter merged in, under any name."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from lora import LinearLayer_LoRA
from utils.errors import UserError
from utils.model.initial_adapter import WEIGHTS_NAME
from utils.model.transforms.pipeline import TransformedModel
from utils.output.ownership import ADAPTER, SUMMARY
from utils.settings import Settings
from utils.settings.adapter_config import CONFIG_NAME

_LAYERS_COMPARED = 4
_STANDARD_DEVIATIONS = 6  # of the overlap that two unrelated updates have by chance

Layers = dict[str, LinearLayer_LoRA]


def _local_folder(name: str) -> Path | None:
    """Never downloads."""
    with suppress(OSError, ValueError, TypeError):
        return Path(cached_file(name, "config.json", local_files_only=True)).parent.resolve()
    return None


def _base_name(adapter: Path) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((adapter / CONFIG_NAME).read_bytes()).get("base_model_name_or_path")
    return None


def _weights_in(folder: Path, model: Any, layers: Layers) -> list[Tensor] | None:
    """Through transformers, which knows how the files name them. They are mapped, and only these are read."""
    try:
        other = type(model).from_pretrained(folder, dtype="auto", local_files_only=True)
        weights = [other.get_parameter(f"{name}.weight").float() for name in layers]
    except Exception:  # any failure means that this is no model to compare with
        return None
    return (
        weights if [w.shape for w in weights] == [layer.weight.shape for layer in layers.values()] else None
    )


def _includes_update(layers: Layers, base: list[Tensor]) -> bool:
    """By projection, since rounding and further training add to the difference from the base."""
    overlap = update_square = difference_square = elements = 0.0
    for layer, before in zip(layers.values(), base, strict=True):
        update, difference = layer.merged_weight(torch.zeros_like(before)), layer.weight.float() - before
        overlap += float((update * difference).sum())
        update_square += float(update.square().sum())
        difference_square += float(difference.square().sum())
        elements += update.numel()
    by_chance = math.sqrt(update_square * difference_square / elements)
    return overlap > max(update_square / 2, _STANDARD_DEVIATIONS * by_chance)


def _was_merged_from(folder: Path, layers: Layers) -> bool:
    """Whether this is the output of a run that saved both a merged model and this adapter."""
    with suppress(OSError, ValueError, TypeError, SafetensorError):
        if "save_dtype" in json.loads((folder / SUMMARY).read_bytes()):
            lora_b = next(iter(layers.values())).adapter_parameters()[1].T.float()
            saved = load_file(folder / ADAPTER / WEIGHTS_NAME).values()
            return any(torch.equal(tensor.float(), lora_b) for tensor in saved)
    return False


def _evidence(model: Any, layers: Layers, own: Path, adapter: Path) -> Iterator[bool]:
    yield _was_merged_from(own, layers)
    if _was_merged_from(adapter.parent, layers) and (merged := _weights_in(adapter.parent, model, layers)):
        yield all(map(torch.equal, (layer.weight.float() for layer in layers.values()), merged))
    if (named := _base_name(adapter)) and _local_folder(named) == own:
        return  # it was trained on this very model, though its update may resemble an earlier one
    names = filter(None, map(_base_name, (adapter, own / ADAPTER)))
    for folder in set(map(_local_folder, names)) - {own}:
        if folder and (base := _weights_in(folder, model, layers)):
            yield _includes_update(layers, base)


@torch.no_grad()
def refuse_merged_adapter(transformed: TransformedModel, settings: Settings) -> None:
    """Call it once the adapter is loaded, and before the weights are placed."""
    adapter, name = settings.init_adapter, settings.model_name_or_path
    if adapter is None or (own := _local_folder(name)) is None:
        return
    trained = [item for item in transformed.adapters.layers.items() if item[1].adapter_parameters()[1].any()]
    layers = dict(trained[-_LAYERS_COMPARED:])
    if layers and any(_evidence(transformed.model, layers, own, adapter.resolve())):
        base = _base_name(adapter) or _base_name(own / ADAPTER)
        raise UserError(
            f"{name} already has the adapter in {adapter} merged in, so its update would be applied twice.",
            f"Give the adapter's base model{f' ({base})' if base else ''}, or leave out --init_adapter.",
        )
