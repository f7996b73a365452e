"""This process's place among the ranks, as its launcher describes it."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        # torchrun says LOCAL_WORLD_SIZE and deepspeed LOCAL_SIZE. Without either, assume the fewest possible.
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        local_world_size = int(
            os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or local_rank + 1
        )
        return cls(
            int(os.environ.get("RANK", "0")),
            int(os.environ.get("WORLD_SIZE", "1")),
            local_rank,
            local_world_size,
        )

    @property
    def is_first(self) -> bool:
        return self.rank == 0
