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


def _libraries(model: Any) -> dict[str, bool]:
    """Each package that transformers would use for this model on a GPU, and whether it is installed."""
    sources = {type(module).__module__ for module in model.modules()}
    names = [name for source in sources for name in getattr(sys.modules.get(source), "__dict__", ())]
    used = ((module, package) for part, module, package in _LIBRARIES if any(part in name for name in names))
    return {package: find_spec(module) is not None for module, package in used}


def has_faster_kernels(model: Any) -> bool:
    libraries = _libraries(model)
    return bool(libraries) and all(libraries.values())


def advice_for_padded(model: Any) -> str:
    missing = [package for package, is_installed in _libraries(model).items() if not is_installed]
    if missing:
        return f"On a GPU, `pip install {' '.join(missing)}` would give transformers faster kernels for it."
    return "More examples in a step would leave less padding, since they are sorted by length."
