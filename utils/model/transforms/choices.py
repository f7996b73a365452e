"""What follows from the model and the data. A checkpoint keeps it, so that a run resumes as it began."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choices:
    adapters_only: bool
    untrained_token_ids: tuple[int, ...] = ()
    # As in release 0.1.0: every linear layer in the scope has an adapter, experts have neither adapters nor
    # 4 bits, the router's loss is left out, and token rows have no rate of their own.
    as_in_0_1: bool = False

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any]) -> "Choices":
        if stored := state.get("choices"):
            ids = tuple(stored["untrained_token_ids"])
            return cls(stored["adapters_only"], ids, stored["as_in_0_1"])
        # Release 0.1.0 stored none, but the names of its trainable parameters tell.
        names: Collection[str] = state["updates"]
        ends = ("lora_right_weight", "lora_left_weight", "token_row")
        return cls(all(name.endswith(ends) for name in names), as_in_0_1=True)
