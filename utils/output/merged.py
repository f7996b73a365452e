"""Write the transformers model, merging and saving one shard at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lora import gathered
from utils.model.blocks import find_blocks
from utils.model.transforms.pipeline import TransformedModel

SHARD_BYTES = 2**30
_OURS = ("lora_right_weight", "lora_left_weight", "token_row", "weight_scales")


def _shards(transformed: TransformedModel, dtype: torch.dtype, keep: bool) -> Iterator[dict[str, Tensor]]:
    """Cut between blocks, because transformers may rearrange the tensors within one as it saves."""
    model, updates = transformed.model, transformed.updates()
    blocks = set(find_blocks(model)[1])
    saved, seen = set(model.state_dict(keep_vars=True)), set()
    shard: dict[str, Tensor] = {}
    for prefix, module in model.named_modules():
        if module in blocks and sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard.clear()
        own = dict(module.named_parameters(recurse=False))
        with gathered(own.values()):
            for name, tensor in (own | dict(module.named_buffers(recurse=False))).items():
                key = f"{prefix}.{name}".lstrip(".")
                # A tied weight is saved once.
                if keep and key in saved and name not in _OURS and id(tensor) not in seen:
                    seen.add(id(tensor))
                    value = tensor.detach()
                    for update in updates.get(key, ()):
                        value = update.apply(value)
                    shard[key] = value.to("cpu", dtype if name in own else value.dtype, copy=True)
    yield shard


@torch.no_grad()
def save_merged(transformed: TransformedModel, dtype: torch.dtype, folder: Path | None) -> None:
    """Every rank calls this, for ZeRO-3's sake; all but one give no folder."""
    model = transformed.model
    parts: list[Path] = []
    for shard in _shards(transformed, dtype, keep=folder is not None):
        if folder:
            scratch = folder / "shard"
            model.save_pretrained(scratch, state_dict=dict(shard), max_shard_size="1000GB")
            parts.append((scratch / "model.safetensors").rename(folder / f"part-{len(parts)}"))
    if folder is None:
        return
    # save_pretrained records the dtype that the model has in memory.
    model.config.dtype = dtype
    model.config.save_pretrained(scratch)
    for path in scratch.iterdir():
        path.rename(folder / path.name)
    scratch.rmdir()
    if len(parts) == 1:
        parts[0].rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    size = sum(part.stat().st_size for part in parts)
    for number, part in enumerate(parts, start=1):
        path = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        with safe_open(path, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), path.name)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
