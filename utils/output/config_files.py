"""Brings the copies of the base's config.json and generation_config.json up to date.

They are edited as JSON, since transformers would save them in a form that its older versions misread.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from utils.writing import editing_json

GENERATION_CONFIG = "generation_config.json"
_DTYPE_KEYS = ("torch_dtype", "dtype")
# Where transformers looks for a wrapper's language model.
_TEXT_KEYS = ("text_config", "decoder", "generator", "llm_config", "language_config")


def _as_list(token_ids: int | Sequence[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    if not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None  # the spelling that every version reads
    for section in _sections(config):
        for key in _DTYPE_KEYS:
            if key in section and (section is config or section[key]):
                section[key] = str(dtype).removeprefix("torch.")


def update_config(
    folder: Path, vocabulary_sizes: dict[str, int], end_token_id: int | None, dtype: torch.dtype | None
) -> None:
    """Each argument is given only if it differs from the base's."""
    with editing_json(folder / "config.json") as config:
        text = next((config[key] for key in _TEXT_KEYS if isinstance(config.get(key), dict)), config)
        config.pop("transformers_weights", None)  # the weights now have the usual names
        for section in (config, text):  # a 4-bit base is saved dequantized
            section.pop("quantization_config", None)
        text |= vocabulary_sizes
        config |= {key: size for key, size in vocabulary_sizes.items() if key in config}
        if end_token_id is not None:
            # One number, since llama.cpp's converter passes over a list.
            config["eos_token_id"] = text["eos_token_id"] = end_token_id
        if dtype:
            _set_dtype(config, dtype)


def stops_at(folder: Path, model: Any, token_id: int) -> bool:
    """Whether config.json has this end token already."""
    with editing_json(folder / "config.json") as config:
        own = config.get("eos_token_id")
    text_config = model.config.get_text_config()
    return token_id in _as_list(getattr(text_config, "eos_token_id", None) if own is None else own)


def update_generation_config(
    folder: Path, model: Any, stop_token_ids: Sequence[int], is_new_end: bool
) -> None:
    """The base's end tokens go on stopping too."""
    path, loaded = folder / GENERATION_CONFIG, model.generation_config
    known = _as_list(loaded.eos_token_id)
    if set(stop_token_ids) <= set(known) and (path.exists() or not is_new_end):
        return
    with editing_json(path) as config:
        if not path.exists():  # transformers took these from config.json, and would no longer
            config |= {
                k: v for k, v in loaded.to_diff_dict().items() if not k.startswith(("_", "transformers"))
            }
        known = known or _as_list(getattr(model.config.get_text_config(), "eos_token_id", None))
        stops = list(dict.fromkeys([*stop_token_ids, *known]))
        config["eos_token_id"] = stops[0] if len(stops) == 1 else stops
