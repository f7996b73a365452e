"""Everything that a finished run saves."""

import json
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utils.machine.memory import peak_bytes
from utils.machine.memory_plan import ModelSize
from utils.model.loading import DTYPES
from utils.output.adapter import save_adapter
from utils.output.curves import draw_curves
from utils.output.merged import save_merged
from utils.output.precision import choose_save_dtype, sample_start
from utils.output.staging import staged
from utils.settings import Settings

_TOKENIZER_BYTES = 2**25


@dataclass(frozen=True)
class Origin:
    """What saving needs to know of the model as it was before training."""

    narrow_dtypes: tuple[torch.dtype, ...]
    samples: dict[str, Tensor]

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype) -> "Origin":
        # fp16 has three more bits than bf16, but its range suits only a model that came in it.
        came_in_fp16 = dtype == torch.bfloat16 and model.dtype == torch.float16
        return cls((dtype, torch.float16) if came_in_fp16 else (dtype,), sample_start(model))


def bytes_to_save(size: ModelSize, settings: Settings) -> int:
    """At most. A tied head is stored twice in the adapter."""
    adapter = 4 * (size.trainable + 2 * size.head_parameters * size.head_trains) if settings.lora_dim else 0
    merged = (size.frozen + size.trainable) * DTYPES.get(settings.save_dtype, torch.float32).itemsize
    return adapter + merged * (not settings.save_adapter_only) + _TOKENIZER_BYTES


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


def export(
    model: Any,
    tokenizer: Any,
    stop_token_ids: Sequence[int],
    origin: Origin,
    summary: dict[str, Any],
    settings: Settings,
    device: torch.device,
    writes: bool,
) -> str:
    """Every rank calls this, and one `writes`. Returns what was saved, in words."""
    started, saved = time.perf_counter(), []
    with staged(settings.output_dir) if writes else nullcontext() as folder:
        if settings.lora_dim:
            save_adapter(model, settings.model_name_or_path, folder and folder / "adapter")
            saved.append("the PEFT adapter")
        if not settings.save_adapter_only:
            dtype = DTYPES.get(settings.save_dtype) or choose_save_dtype(
                model, origin.samples, origin.narrow_dtypes
            )
            _prepare_generation(model, stop_token_ids)
            save_merged(model, dtype, folder)
            summary["save_dtype"] = name = next(name for name, known in DTYPES.items() if known == dtype)
            widened = settings.save_dtype == "auto" and dtype != origin.narrow_dtypes[0]
            saved.insert(0, f"the model in {name}" + (" (rounding would eat its update)" if widened else ""))
        if folder:
            tokenizer.save_pretrained(folder / "adapter" if settings.save_adapter_only else folder)
            draw_curves(settings.output_dir, folder)
            summary["save_seconds"] = time.perf_counter() - started
            summary["peak_memory_bytes"] = max(summary["peak_memory_bytes"], peak_bytes(device))
            (folder / "summary.json").write_text(json.dumps(summary, indent=2))
    return " and ".join(saved)
