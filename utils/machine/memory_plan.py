"""What a memory plan decides, and the facts about the model and the work that it is decided from."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

BUCKET_ELEMENTS = 2**25  # of gradients in one collective
ZERO3_LIVE_ELEMENTS = 2**28
ZERO3_STEP_ELEMENTS = 2**27
GATHERED_KEYS = 2**14  # the most that a GPU copies at once for examples that share, unless one is longer
SHARD_BYTES = 2**30  # of the saved model, held while it is written
# Above these a micro-batch is no faster; below the second pair, computing things twice is the lesser loss.
FULL_SPEED_TOKENS = {"cuda": 32768, "cpu": 2048}
EFFICIENT_TOKENS = {"cuda": 2048, "cpu": 512}
TILE_TOKENS = {"cuda": 2048, "cpu": 512}
INT8_ROWS = {"cuda": 8192, "cpu": 1024}  # in one matmul
_MUCH_SHARED = 0.25
_LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**26}
_LOGITS_PER_TILE = 2**25
_CHUNKS_PER_BUDGET = {"cuda": 4, "cpu": 2}  # a GPU holds its logits in fp32
_STORED_NAMES = {"checkpointed_blocks": "recomputed_blocks"}  # in checkpoints and summary.json


@dataclass(frozen=True)
class ModelSize:
    """Counts of elements."""

    frozen: int
    trainable: int
    largest_parameter: int
    blocks: int
    block_parameters: int
    largest_matrix: int  # of a block's linear layers
    vocabulary: int
    head_parameters: int
    head_trains: bool
    hidden: int
    frozen_embeddings: int = 0  # of `frozen`, a table that could stay on the host
    frozen_in_4bit: int = 0  # of `frozen`
    frozen_in_8bit: int = 0  # of `frozen`
    frozen_in_blocks: int = 0  # of `frozen`, the other matrices that the blocks multiply by
    # Of a mixture of experts:
    largest_experts: int = 0  # one projection of all those in a layer
    fused_in_loading: int = 0  # which transformers does in host memory, where the rest are maps of files
    dequantized_experts: int = 0  # that a GPU's grouped matmul needs at once
    expert_adapters: int = 0  # of `trainable`


@dataclass(frozen=True)
class Path:
    """Which fast paths a model takes. They are guessed for the plan, and decided once it is loaded."""

    packed: bool = False
    chunked: bool = False
    fused_blocks: bool = False  # this and the next two need packing
    scored_last_block: bool = False
    shares_prefixes: bool = False
    tiles_mlps: bool = True
    tiles_masks: bool = False  # on the padded path


@dataclass(frozen=True, kw_only=True)
class Keeping:
    """What a micro-batch keeps for its backward pass, and where. Each costs more time than the one before."""

    recomputes: bool = False  # norms, activations and attention weights
    checkpointed_blocks: int = 0
    tiled: bool = False  # the MLPs, and the head in smaller chunks
    host_inputs: int = 0  # of the checkpointed blocks


@dataclass(frozen=True)
class MemoryPlan(Keeping):
    tokens: int  # per micro-batch
    zero_stage: int = 0
    offload: bool = False
    pinned: bool = False  # whether what is offloaded is page-locked, for faster copies
    prepacked: bool = False  # whether the blocks' frozen matrices are held twice, for speed on a CPU
    host_embeddings: bool = False
    gathered_bytes: int = 0  # of frozen weights that ZeRO-3 leaves whole on every rank

    def to_json(self) -> dict[str, int]:
        return {_STORED_NAMES.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "MemoryPlan | None":
        """None if a later release stored it with other fields."""
        names = {_STORED_NAMES.get(field.name, field.name): field.name for field in fields(cls)}
        if not stored.keys() <= names.keys():
            return None
        return cls(**{names[key]: value for key, value in stored.items()})


@dataclass(frozen=True)
class Activations:
    """Bytes, for each block and then for the head. A peak leaves out what the blocks before it keep."""

    kept: np.ndarray
    peaks: np.ndarray


# From the tokens in a micro-batch. It tells only whether all the blocks are checkpointed, or none.
Meter = Callable[[Keeping, int], Activations]


@dataclass(frozen=True)
class Workload:
    device: str  # "cpu" or "cuda"
    value_bytes: int  # 2 or 4
    ranks: int
    longest: int  # example, in tokens
    step_tokens: int  # that one rank computes in the largest step
    process_bytes: int  # resident before any weight is loaded
    meter: Meter
    path: Path
    shared: float = 0.0  # the share of a step's tokens that is not computed, since examples have it in common
    budget_is_given: bool = False
    evaluation_meter: Meter | None = None  # where an evaluation example is longer than any that trains
    saves_model: bool = False

    def room_to_share(self, examples: int) -> int:
        """Each micro-batch computes a long prefix anew, so it should have room for more than one example."""
        return examples * self.longest if self.shared > _MUCH_SHARED else 0

    @property
    def most_tokens(self) -> int:
        return max(FULL_SPEED_TOKENS[self.device], self.room_to_share(4), self.longest)


def chunk_tokens(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    """How many tokens' logits exist at once."""
    logits = _LOGITS_PER_TILE if plan.tiled else _LOGITS_PER_CHUNK[work.device]
    efficient = max(128, min(plan.tokens // _CHUNKS_PER_BUDGET[work.device], logits // size.vocabulary))
    return min(efficient, largest_batch(work, plan))


def largest_batch(work: Workload, plan: MemoryPlan) -> int:
    """The tokens that memory is planned for. A small step does not fill the budget."""
    return max(work.longest, min(plan.tokens, work.step_tokens))


def holds_a_step(work: Workload, plan: MemoryPlan) -> bool:
    """Whether one micro-batch is sure to. Where much is shared, the size of a step is only an estimate."""
    return plan.tokens >= work.step_tokens and not work.room_to_share(1)


def evaluation_tokens(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    """Evaluation holds about two blocks' activations at most, so it can spend what training keeps."""
    room = largest_batch(work, plan) * max(1, (size.blocks - plan.checkpointed_blocks) // 3)
    return min(plan.tokens if work.budget_is_given else max(plan.tokens, work.room_to_share(8)), room)
