"""Finds a model's decoder blocks."""

import re

from torch import nn

from lora import full_shape
from utils.errors import UserError

_TOWER = re.compile(r"vision|visual|audio|image|vqmodel")


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds the most parameters, outside any vision or audio tower, and its name."""
    modules = model.named_modules()
    lists = [(name, m) for name, m in modules if isinstance(m, nn.ModuleList) and not _TOWER.search(name)]
    if not lists:
        raise UserError(
            f"{type(model).__name__} has no list of decoder blocks.", "Choose a transformer decoder."
        )
    return max(lists, key=lambda entry: sum(full_shape(p).numel() for p in entry[1].parameters()))
