"""Everything that a finished run saves: the base model's own files, with what training changed."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from utils.data.tokenizing.prompt_form import recall_system_prompt
from utils.machine.memory_plan import ModelSize
from utils.model.base_model import BaseModel
from utils.model.loading import DTYPES
from utils.model.model_folder import weight_files
from utils.model.side_files import side_files, tokenizer_files
from utils.model.transforms.pipeline import TransformedModel
from utils.output.adapter import gather_adapter, save_adapter
from utils.output.config_files import GENERATION_CONFIG, stops_at, update_config, update_generation_config
from utils.output.merged import INDEX_NAME, WEIGHTS_NAME, save_merged
from utils.output.tokenizer_files import (
    NEW_TOKENIZER_FILES,
    TokenizerChanges,
    find_changes,
    name_tokenizer_class,
    update_tokenizer_files,
)
from utils.settings import Settings

_SPARE_BYTES = 2**25  # for new rows, headers and reformatted JSON


@dataclass(frozen=True)
class ExportJob:
    transformed: TransformedModel  # of a model from `open_model`
    tokenizer: Any
    stop_token_ids: Sequence[int]  # first the one that ends an ordinary final reply
    settings: Settings

    @property
    def base(self) -> BaseModel:
        assert self.transformed.loaded.files
        return self.transformed.loaded.files

    @property
    def end_token_id(self) -> int | None:
        return next(iter(self.stop_token_ids), None)

    @cached_property
    def tokenizer_changes(self) -> TokenizerChanges:
        return find_changes(
            self.tokenizer, self.base.folder, self.end_token_id, self.settings.trust_remote_code
        )


@dataclass(frozen=True)
class Saved:
    description: str
    figures: dict[str, Any]  # for summary.json


def _merged_bytes(parameters: int, config_file: Path, save_dtype: str) -> int:
    """The base's files may hold more than is loaded. Those of a Hub model may not be here yet."""
    config = json.loads(config_file.read_bytes())
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), torch.float32)
    files = weight_files(config_file.parent, config.get("transformers_weights"))
    stored = sum(file.stat().st_size for file in files if file.is_file())
    if save_dtype == "auto":
        return max(stored, parameters * (2 if stored else named.itemsize))
    return max(parameters, stored // named.itemsize) * DTYPES[save_dtype].itemsize


def bytes_to_save(size: ModelSize, settings: Settings) -> int:
    """At most. A tied head is stored twice in the adapter, and so is the tokenizer in the folder."""
    files = side_files(settings.model_name_or_path)
    total = _SPARE_BYTES + 2 * sum(path.stat().st_size for path in files.values())
    if settings.lora_dim:
        total += 4 * (size.trainable + 2 * size.head_parameters * size.head_trains)
    if not settings.save_adapter_only:
        total += _merged_bytes(size.frozen + size.trainable, files["config.json"], settings.save_dtype)
    return total


def files_to_save(settings: Settings) -> set[str]:
    """The top-level names that `export` may write, other than the shards of the weights."""
    names = {"adapter"} if settings.lora_dim else set()
    if settings.save_adapter_only:
        return names
    names |= {name.partition("/")[0] for name in side_files(settings.model_name_or_path)}
    return names | NEW_TOKENIZER_FILES | {WEIGHTS_NAME, INDEX_NAME, GENERATION_CONFIG}


def _copy(files: dict[str, Path], folder: Path) -> None:
    """The contents alone: the base's files may be links, or read-only."""
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def _export_adapter(result: ExportJob, folder: Path | None) -> None:
    settings, adapter = result.settings, gather_adapter(result.transformed, keeps_tensors=folder is not None)
    if folder is None:
        return
    save_adapter(adapter, settings.model_name_or_path, folder)
    has_own = result.tokenizer_changes or recall_system_prompt(result.tokenizer)
    if settings.save_adapter_only or "trainable_token_indices" in adapter.config or has_own:
        _copy(tokenizer_files(result.base.side_files), folder)
        update_tokenizer_files(folder, result.tokenizer, result.tokenizer_changes)
        name_tokenizer_class(folder, result.tokenizer)


def _export_model(result: ExportJob, folder: Path | None) -> None:
    model, end, dtype = result.transformed.model, result.end_token_id, DTYPES.get(result.settings.save_dtype)
    if folder:
        result.base.require_unchanged()
    save_merged(result.transformed, dtype, result.settings.seed, folder)
    if folder is None:
        return
    _copy(result.base.side_files, folder)
    changes = result.tokenizer_changes
    update_tokenizer_files(folder, result.tokenizer, changes)
    is_new_end = end is not None and bool(changes.eos_token or not stops_at(folder, model, end))
    update_generation_config(folder, model, result.stop_token_ids, is_new_end)
    update_config(folder, result.base.grown_sizes(model), end if is_new_end else None, dtype)


def export(result: ExportJob, folder: Path | None) -> Saved:
    """Every rank calls this, for ZeRO-3's sake; all but one give no folder."""
    settings, saved, figures = result.settings, [], {}
    if settings.lora_dim:  # first, so that it can be rescued if the larger part fails
        _export_adapter(result, folder and folder / "adapter")
        saved.append("the PEFT adapter")
    if not settings.save_adapter_only:
        _export_model(result, folder)
        dtype = DTYPES.get(settings.save_dtype) or result.base.dtype
        name = next((name for name in DTYPES if DTYPES[name] == dtype), str(dtype).removeprefix("torch."))
        figures["save_dtype"] = name
        saved.insert(0, f"the model in {name}")
    return Saved(" and ".join(saved), figures)
