"""Writes the base model's tensors, under their own names, with the updates of training applied."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lora import gathered
from utils.machine.memory_plan import SHARD_BYTES
from utils.model.base_model import LoadedModel
from utils.model.tensor_names import StoredTensors, natural_order
from utils.model.transforms.base import Update
from utils.model.transforms.pipeline import TransformedModel
from utils.output.rounding import round_stochastically
from utils.writing import write_json, write_tensors

log = logging.getLogger(__name__)

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
_MOST_ELEMENTS_ON_DEVICE = 2**28  # a larger tensor, in fp32, might not fit beside the model


class _Shards:
    """Holds one shard in memory at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._held_bytes = self._total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._tensors and self._held_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._tensors[name] = tensor
        self._held_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        write_tensors(self._tensors, self._folder / f"part-{len(self._written)}")
        self._written.append(list(self._tensors))
        self._tensors, self._held_bytes = {}, 0

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = WEIGHTS_NAME if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self._folder / f"part-{index}").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(index_file, self._folder / INDEX_NAME)


class _Merger:
    """Turns the updates of loaded tensors into stored ones."""

    def __init__(
        self, loaded: LoadedModel, changed: Sequence[str], dtype: torch.dtype | None, seed: int
    ) -> None:
        self._model, self._dtype, self._seed = loaded.model, dtype, seed
        assert loaded.files
        self._base = loaded.files
        self._base_dtype = self._base.dtype
        self._is_stored = {self._base.first_names[name] for name in self._base.sources}
        self._untouched = dict.fromkeys(self._base.tensors)
        # A stored tensor that loads as several is written once the last of those has its update.
        self._waiting: dict[StoredTensors | None, set[str]] = defaultdict(set)
        for name in changed:
            self._waiting[self._base.sources.get(name)].add(name)
        self._loaded: dict[StoredTensors, dict[str, Tensor]] = {}

    def _dtype_of(self, key: str, values: Tensor) -> torch.dtype:
        own = self._base.tensors[key].dtype if key in self._base.tensors else self._base_dtype
        # Buffers, and what the base keeps in a higher precision than its weights, need the dtype they have.
        is_weight = own.is_floating_point and 2 <= own.itemsize <= self._base_dtype.itemsize
        dtype = self._dtype if self._dtype and is_weight and key not in self._base.buffers else own
        if dtype == torch.float16 != values.dtype and values.numel():
            low, high = values.aminmax()
            if max(-float(low), float(high)) > torch.finfo(dtype).max:
                return torch.float32
        return dtype

    def _rounded(self, key: str, values: Tensor, seed_name: str) -> tuple[str, Tensor]:
        return key, round_stochastically(values, self._dtype_of(key, values), f"{self._seed} {seed_name}")

    def updated(self, name: str, steps: Sequence[Update]) -> Iterator[tuple[str, Tensor]]:
        base, model = self._base, self._model
        source, first_name = base.sources.get(name), base.first_names.get(name, name)
        if source is None:
            if first_name not in self._is_stored:  # else it is tied to one that is
                yield self._rounded(name, _apply(steps, model.get_parameter(name).detach()), first_name)
            return
        if source not in self._loaded:
            self._loaded[source] = source.load({key: base.read(key) for key in source.stored}, model)
        self._loaded[source][name] = _apply(steps, self._loaded[source][name])
        self._waiting[source].remove(name)
        if not self._waiting[source]:
            for key, values in self._stored(source, self._loaded.pop(source)).items():
                # Tied tensors that are both stored must be rounded alike.
                yield self._rounded(key, values, key if source.converter else first_name)
            for key in source.stored:
                del self._untouched[key]

    def _stored(self, source: StoredTensors, loaded: dict[str, Tensor]) -> dict[str, Tensor]:
        if source.converter is None:
            return source.store(loaded, self._model)
        loaded = {name: values.to("cpu", torch.float32) for name, values in loaded.items()}
        stored = source.store(loaded, self._model)
        shapes = {key: self._base.tensors[key].shape for key in source.stored}
        if {key: values.shape for key, values in stored.items()} == shapes:
            return stored
        log.warning(
            "transformers cannot give %s its stored form, so it is saved as loaded.", source.first_name
        )
        return loaded

    def untouched(self) -> Iterator[tuple[str, Tensor]]:
        for key in self._untouched:
            values = self._base.read(key)
            yield key, values.to(self._dtype_of(key, values))
        self._base.close()


def _apply(steps: Sequence[Update], values: Tensor) -> Tensor:
    if values.numel() <= _MOST_ELEMENTS_ON_DEVICE:
        values = values.to(steps[0].parameters[0].device)
    for step in steps:
        values = step.apply(values)
    return values


@torch.no_grad()
def save_merged(
    transformed: TransformedModel, dtype: torch.dtype | None, seed: int, folder: Path | None
) -> None:
    """Without a `dtype`, each tensor keeps its own. Every rank calls this; all but one give no folder."""
    updates = transformed.updates()
    names = sorted(updates, key=natural_order)
    merger = _Merger(transformed.loaded, names, dtype, seed)
    shards = _Shards(folder) if folder else None
    for name in names:
        parameters = {id(parameter): parameter for step in updates[name] for parameter in step.parameters}
        with gathered(parameters.values()):
            if shards:
                for key, tensor in merger.updated(name, updates[name]):
                    shards.add(key, tensor)
    if shards:
        for key, tensor in merger.untouched():
            shards.add(key, tensor)
        shards.finish()
