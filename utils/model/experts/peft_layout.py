"""PEFT's form of the adapters of fused experts, which it calls `target_parameters`."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from utils.model.experts.stack import ExpertStack


def wrapper_names(stacks: Mapping[str, ExpertStack]) -> dict[str, str]:
    """PEFT wraps a module once for each of its adapted parameters, the first of them innermost."""
    names = {}
    for name, stack in stacks.items():
        order = [key for key, _ in stack.module.named_parameters(recurse=False)]
        later = order[order.index(stack.name) + 1 :]
        depth = sum(other.module is stack.module and other.name in later for other in stacks.values())
        names[name] = name.rpartition(".")[0] + ".base_layer" * depth
    return names


def _is_mirrored(stack: ExpertStack) -> bool:
    """Llama 4 does not declare its layout, so PEFT takes its inputs for outputs, and A for B."""
    return stack.storage.fan_in_fan_out != getattr(stack.module, "is_transposed", False)


def to_peft(stack: ExpertStack, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """A as [experts x rank, in], and B as [out, rank x experts]."""
    if _is_mirrored(stack):
        lora_a, lora_b = lora_b.mT, lora_a.mT
    return lora_a.mT.flatten(0, 1), lora_b.permute(2, 1, 0).flatten(1)


def from_peft(stack: ExpertStack, factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    lora_a = factors[0].unflatten(0, (stack.experts, -1)).mT
    lora_b = factors[1].unflatten(1, (-1, stack.experts)).permute(2, 1, 0)
    return (lora_b.mT, lora_a.mT) if _is_mirrored(stack) else (lora_a, lora_b)
