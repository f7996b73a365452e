"""Finds a model's decoder blocks."""

from torch import nn

from lora import full_shape
from utils.errors import UserError


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds the most parameters, and its name."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError(
            f"{type(model).__name__} has no list of decoder blocks.", "Choose a transformer decoder."
        )
    return max(lists, key=lambda entry: sum(full_shape(p).numel() for p in entry[1].parameters()))
