"""This process's place among the ranks, as its launcher describes it."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        count = os.environ.get("WORLD_SIZE", "1")
        # torchrun says LOCAL_WORLD_SIZE; deepspeed says LOCAL_SIZE.
        local_count = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or count
        return cls(
            int(os.environ.get("RANK", "0")),
            int(count),
            int(os.environ.get("LOCAL_RANK", "0")),
            int(local_count),
        )

    @property
    def is_first(self) -> bool:
        return self.rank == 0
