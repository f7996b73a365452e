"""Choose the narrowest dtype in which the saved weights still hold what was learned."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from lora import gathered, lora_layers
from utils.model.quantized import unpacked

# Rounding noise of this size, relative to the update, costs about 1% of the fall in loss.
_MOST_ROUNDING = 0.1
_SAMPLE_ELEMENTS = 4096
_SAMPLE_ROWS = slice(16)


def _sample(tensor: Tensor) -> Tensor:
    # One span, since a stride would read the whole of a mapped file. The first rows are special tokens'.
    start = max(0, tensor.numel() - _SAMPLE_ELEMENTS) // 2
    return tensor.detach().flatten()[start : start + _SAMPLE_ELEMENTS].to("cpu", torch.float32, copy=True)


def sample_start(model: nn.Module) -> dict[str, Tensor]:
    """A few starting values of each weight that trains directly, from which to tell its update later."""
    return {n: _sample(p) for n, p in model.named_parameters() if p.requires_grad and ".lora_" not in n}


def _survives(pairs: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> bool:
    update = sum(float((after - before).square().sum()) for before, after in pairs)
    rounding = sum(float((after.to(dtype).float() - after).square().sum()) for _, after in pairs)
    return rounding <= _MOST_ROUNDING**2 * update


@torch.no_grad()
def choose_save_dtype(
    model: nn.Module, start: dict[str, Tensor], candidates: Iterable[torch.dtype]
) -> torch.dtype:
    merged, direct = [], []
    for layer in lora_layers(model).values():
        with gathered(layer.parameters()), unpacked(layer):
            merged.append(
                (layer.weight[_SAMPLE_ROWS].to(torch.float32, copy=True), layer.merged_weight(_SAMPLE_ROWS))
            )
    for name, before in start.items():
        parameter = model.get_parameter(name)
        with gathered([parameter]):
            direct.append((before, _sample(parameter)))
    # Judged apart, or the embeddings' large update would hide the loss of the adapters' small one.
    return next((d for d in candidates if _survives(merged, d) and _survives(direct, d)), torch.float32)
