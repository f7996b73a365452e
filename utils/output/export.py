"""Everything that a finished run saves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from utils.machine.memory_plan import ModelSize
from utils.model.loading import DTYPES
from utils.model.transforms.pipeline import TransformedModel
from utils.output.adapter import save_adapter
from utils.output.merged import save_merged
from utils.settings import Settings

_TOKENIZER_BYTES = 2**25
_MODEL_FILES = {
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}


@dataclass(frozen=True)
class Result:
    transformed: TransformedModel
    tokenizer: Any
    stop_token_ids: Sequence[int]
    settings: Settings


@dataclass(frozen=True)
class Saved:
    description: str
    figures: dict[str, Any]  # for summary.json


def bytes_to_save(size: ModelSize, settings: Settings) -> int:
    """At most. A tied head is stored twice in the adapter."""
    adapter = 4 * (size.trainable + 2 * size.head_parameters * size.head_trains) if settings.lora_dim else 0
    merged = (size.frozen + size.trainable) * DTYPES.get(settings.save_dtype, torch.float32).itemsize
    return adapter + merged * (not settings.save_adapter_only) + _TOKENIZER_BYTES


def files_to_save(settings: Settings) -> set[str]:
    """The top-level names that `export` may write, other than the shards of the weights."""
    names = {"adapter"} if settings.lora_dim else set()
    return names if settings.save_adapter_only else names | _MODEL_FILES


def _prepare_generation(model: Any, stop_token_ids: Sequence[int]) -> None:
    generation = model.generation_config
    known = generation.eos_token_id
    stops = list(dict.fromkeys([*stop_token_ids, *([known] if isinstance(known, int) else known or [])]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    try:
        generation.validate(strict=True)
    except ValueError:
        # Some published models set a temperature without sampling, which loads but would not save.
        keep = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = type(generation)(**{k: v for k, v in keep.items() if v != -1})


def export(result: Result, folder: Path | None) -> Saved:
    """Every rank calls this, for ZeRO-3's sake; all but one give no folder."""
    settings, saved, figures = result.settings, [], {}
    if settings.lora_dim:
        save_adapter(result.transformed, settings.model_name_or_path, folder and folder / "adapter")
        saved.append("the PEFT adapter")
    if not settings.save_adapter_only:
        figures["save_dtype"] = name = "fp32" if settings.save_dtype == "auto" else settings.save_dtype
        _prepare_generation(result.transformed.model, result.stop_token_ids)
        save_merged(result.transformed, DTYPES[name], folder)
        saved.insert(0, f"the model in {name}")
    if folder:
        result.tokenizer.save_pretrained(folder / "adapter" if settings.save_adapter_only else folder)
    return Saved(" and ".join(saved), figures)
