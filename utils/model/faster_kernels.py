"""What would make a model faster that cannot be packed."""

import sys
from importlib.util import find_spec
from typing import Any

# A part of the name of a function in the model's code, the module that speeds it up, and its package.
_LIBRARIES = (
    ("delta_rule", "fla", "flash-linear-attention"),
    ("chunk_kda", "fla", "flash-linear-attention"),
    ("mamba", "mamba_ssm", "mamba-ssm"),
    ("causal_conv1d", "causal_conv1d", "causal-conv1d"),
)


def advice_for_padded(model: Any) -> str:
    sources = {type(module).__module__ for module in model.modules()}
    names = [name for source in sources for name in getattr(sys.modules.get(source), "__dict__", ())]
    missing = dict.fromkeys(
        package
        for part, module, package in _LIBRARIES
        if any(part in name for name in names) and find_spec(module) is None
    )
    if missing:
        return f"On a GPU, `pip install {' '.join(missing)}` would give transformers faster kernels for it."
    return "More examples in a step would leave less padding, since they are sorted by length."
