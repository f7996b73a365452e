"""The base model as it lies on disk, which the export starts from."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from utils.cpu.heap import drop_file_pages
from utils.model.four_bit import STATE_KEY, Quantized, described_by
from utils.model.model_folder import weight_files
from utils.model.side_files import local_folder, side_files
from utils.model.tensor_names import PublishedClass, find_sources
from utils.printable import listed, printable

_MOST_NAMES = 12


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _open(file: Path) -> Callable[[str], Tensor]:
    if file.suffix == ".safetensors":
        return safe_open(file, "pt").get_tensor
    # torch's format from before version 1.6 cannot be mapped, so such a file is read whole.
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).__getitem__


def _vocabulary_sizes(model: Any) -> dict[str, int]:
    values = vars(model.config.get_text_config())
    return {key: size for key, size in values.items() if "vocab" in key and isinstance(size, int)}


def _listed(names: Iterable[str]) -> str:
    return printable(listed(sorted(set(names)), _MOST_NAMES))


class BaseModel:
    """Made right after loading, while `model` still has its own modules, and holds none of its weights."""

    def __init__(self, name: str, model: Any, named_in_config: str | None = None) -> None:
        self.folder, self.side_files = local_folder(name), side_files(name)
        files = weight_files(self.folder, named_in_config)
        self._stamps = {file: _stamp(file) for file in (*files, self.folder / "config.json")}
        self.tensors: dict[str, Tensor] = {}  # on the meta device, by their stored names
        self._files: dict[str, Path] = {}
        for file in files:
            stored = load_state_dict(str(file), map_location="meta")
            stored = {key: tensor for key, tensor in stored.items() if isinstance(tensor, Tensor)}
            self.tensors |= stored
            self._files |= dict.fromkeys(stored, file)
        self._opened: dict[Path, Callable[[str], Tensor]] = {}
        self._states = self._present_dequantized()
        self.sources = find_sources(model, self.tensors)
        # The first name of each loaded tensor, which differs from its own where it is tied.
        first: dict[int, str] = {}
        self.first_names = {
            n: first.setdefault(id(t), n) for n, t in model.state_dict(keep_vars=True).items()
        }
        self._loaded = {key for source in set(self.sources.values()) for key in source.stored}
        buffers = (self.sources[name] for name, _ in model.named_buffers() if name in self.sources)
        self.buffers = {key for source in buffers for key in source.stored}
        self._vocabulary_sizes = _vocabulary_sizes(model)

    def _present_dequantized(self) -> dict[str, list[str]]:
        """A 4-bit weight appears as its values. Returns for each the stored tensors that decode it."""
        described = {key.partition(STATE_KEY)[0]: key for key in self.tensors if STATE_KEY in key}
        states: dict[str, list[str]] = {weight: [] for weight in described}
        for key in list(self.tensors):
            if weight := next((prefix for prefix in _prefixes(key) if prefix in states), None):
                states[weight].append(key)
                del self.tensors[key]
        self.tensors |= {weight: described_by(self._read_stored(key)) for weight, key in described.items()}
        self.close()
        return states

    def grown_sizes(self, model: Any) -> dict[str, int]:
        """The vocabulary sizes in the text configuration that have changed since loading."""
        return dict(sorted(_vocabulary_sizes(model).items() - self._vocabulary_sizes.items()))

    @property
    def dtype(self) -> torch.dtype:
        """That of most of the weights."""
        counts: Counter[torch.dtype] = Counter()
        for key in self._loaded - self.buffers:
            counts[self.tensors[key].dtype] += self.tensors[key].numel()
        return max(counts, key=lambda dtype: (counts[dtype], str(dtype)))

    def require_unchanged(self) -> None:
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise OSError(f"{file} changed during the run, and the result is made from it.")

    def read(self, key: str) -> Tensor:
        """A copy of the stored tensor."""
        if key not in self._states:
            return self._read_stored(key)
        state = {name: self._read_stored(name) for name in self._states[key]}
        return Quantized.from_file(self._read_stored(key), state).values()

    def _read_stored(self, key: str) -> Tensor:
        """Only one file is open at a time."""
        file = self._files[key]
        if file not in self._opened:
            self.close()
            self._opened[file] = _open(file)
        mapped = self._opened[file](key).detach()
        tensor = mapped.clone(memory_format=torch.contiguous_format)
        drop_file_pages(mapped)
        return tensor

    def close(self) -> None:
        self._opened.clear()

    def describe(self) -> str:
        """One line on what the model has beside that which was loaded."""
        unused = self.tensors.keys() - self._loaded
        in_use = {prefix for key in self._loaded for prefix in _prefixes(key)}
        # Each by its shortest prefix that no loaded tensor shares, such as that of a vision tower.
        parts = (next((f"{p}.*" for p in _prefixes(key) if p not in in_use), key) for key in unused)
        tensors = f"{len(unused):,} tensors that are not loaded ({_listed(map(_any_layer, parts))}) and "
        taken = {*self._stamps, *self.side_files.values()}
        taken |= {path.parent for path in taken}
        others = [
            path.name
            for path in self.folder.glob("[!.]*")
            if path not in taken and not path.name.endswith(".index.json")
        ]
        line = f"Carried over from the base model: {tensors if unused else ''}{_listed(self.side_files)}."
        return f"{line} Left out: {_listed(others)}." if others else line


@dataclass(frozen=True)
class LoadedModel:
    """A transformers model, and what is known of where it came from."""

    model: Any
    published: PublishedClass | None = None
    files: BaseModel | None = None  # only for a model that will be saved
    # The layers that the checkpoint has in 4 bits. A meta model knows only their names.
    in_4bit: Mapping[str, Quantized | None] = field(default_factory=dict)


def _prefixes(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


def _any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.(?!\*$)", ".N.", name)
