"""Choose the token budget, the blocks to checkpoint and offloading. Arithmetic only: no device is touched."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from utils.errors import UserError
from utils.machine.report import GIB
from utils.settings import Settings

BUCKET_ELEMENTS = 2**25  # of gradients in one collective
ZERO3_LIVE_ELEMENTS = 2**28
ZERO3_STEP_ELEMENTS = 2**27
GATHERED_KEYS = 2**14  # the most that a GPU copies at once for examples that share, unless one is longer
# Above these a micro-batch is no faster; below the second pair, gradient checkpointing is the lesser loss.
FULL_SPEED_TOKENS = {"cuda": 32768, "cpu": 2048}
EFFICIENT_TOKENS = {"cuda": 2048, "cpu": 512}
_PREPACKED_TOKENS = 1024
_MUCH_SHARED = 0.25
_LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**26}
_CHUNKS_PER_BUDGET = {"cuda": 4, "cpu": 2}  # a GPU holds its logits in fp32
# What an allocator holds beyond what is in use, as a share of the memory that comes and goes.
_FRAGMENTATION = 1.05
_ONEDNN_FRAGMENTATION = 1.2  # a CPU's 16-bit matmuls take scratch buffers of many sizes
_STORED_NAMES = {"checkpointed_blocks": "recomputed_blocks"}  # in checkpoints and summary.json
_USABLE = 0.96
_LOADED_LATER_BYTES = GIB // 5  # DeepSpeed's modules, and the kernels that training pages in


@dataclass(frozen=True)
class ModelSize:
    """Counts of elements."""

    frozen: int
    trainable: int
    largest_parameter: int
    blocks: int
    block_parameters: int
    hidden: int
    inner: int
    heads: int
    values_per_block: int  # kept for the backward pass, per token
    dropout: bool
    attention_dropout: bool
    own_attention: bool
    vocabulary: int
    head_parameters: int
    head_trains: bool
    frozen_in_4bit: int = 0  # of `frozen`
    frozen_in_blocks: int = 0  # of `frozen`, the other matrices that the blocks multiply by
    # Of a mixture of experts:
    dequantized_experts: int = 0  # that a GPU's grouped matmul needs at once
    expert_adapters: int = 0  # of `trainable`
    passing_in_experts: int = 0  # per token, held only while one layer's experts run
    experts_per_active: int = 1  # an expert's matmul has this many times fewer rows than a micro-batch


@dataclass(frozen=True)
class Workload:
    device: str  # "cpu" or "cuda"
    value_bytes: int  # 2 or 4
    ranks: int
    longest: int  # example, in tokens
    typical: int  # length of the example that a token is in
    step_tokens: int  # that one rank computes in the largest step
    process_bytes: int  # resident before any weight is loaded
    shared: float = 0.0  # the share of a step's tokens that is not computed, since examples have it in common
    budget_is_given: bool = False

    def room_to_share(self, examples: int) -> int:
        """Each micro-batch computes a long prefix anew, so it should have room for more than one example."""
        return examples * self.longest if self.shared > _MUCH_SHARED else 0


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int  # per micro-batch
    checkpointed_blocks: int
    zero_stage: int
    offload: bool
    pinned: bool = False  # whether what is offloaded is page-locked, for faster copies
    prepacked: bool = False  # whether the blocks' frozen matrices are held twice, for speed on a CPU

    def to_json(self) -> dict[str, int]:
        return {_STORED_NAMES.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "MemoryPlan | None":
        """None if a release with other fields stored it."""
        names = {_STORED_NAMES.get(field.name, field.name): field.name for field in fields(cls)}
        return (
            cls(**{names[key]: value for key, value in stored.items()})
            if stored.keys() == names.keys()
            else None
        )


def chunk_tokens(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    """How many tokens' logits exist at once."""
    share = plan.tokens // _CHUNKS_PER_BUDGET[work.device]
    efficient = max(128, min(share, _LOGITS_PER_CHUNK[work.device] // size.vocabulary))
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
    return min(plan.tokens if work.budget_is_given else max(plan.tokens, work.room_to_share(4)), room)


def _frozen_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    # A 4-bit weight has an fp32 scale for every 64 elements, and one matrix at a time is dequantized.
    at_once = 2 * size.hidden * size.inner
    quantized = size.frozen_in_4bit * 9 // 16 + min(size.frozen_in_4bit, at_once) * work.value_bytes
    whole = size.frozen - size.frozen_in_4bit + size.frozen_in_blocks * plan.prepacked
    return whole * work.value_bytes + quantized


def _state_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> tuple[int, int]:
    """Weights, gradients and optimizer state: on the device, and offloaded to the host."""
    frozen, fp32 = _frozen_bytes(size, work, plan), size.trainable * 4
    shard = fp32 // work.ranks
    bucket = 4 * min(size.trainable, max(BUCKET_ELEMENTS, size.largest_parameter * size.head_trains))
    if plan.zero_stage == 0:
        return frozen + 4 * fp32 + bucket * (work.ranks > 1), 0
    if plan.zero_stage < 3:
        # A copy of this rank's shard, two moments and the gradient, which the step flattens once more.
        optimizer = (6 if plan.offload else 5) * shard
        weights = frozen + fp32 + 2 * bucket + (fp32 - shard if plan.zero_stage == 1 else 0)
        return (
            (weights + shard * (plan.zero_stage == 1), optimizer)
            if plan.offload
            else (weights + optimizer, 0)
        )
    gathered_bytes = 4 if size.trainable > size.frozen else work.value_bytes
    live = min(size.frozen + size.trainable, 2 * size.block_parameters + ZERO3_LIVE_ELEMENTS) * gathered_bytes
    # Offloaded, the weights no longer double as the optimizer's, and are always pinned.
    shards = frozen // work.ranks + (5 + 2 * plan.offload) * shard + min(shard, 4 * ZERO3_STEP_ELEMENTS)
    return (live + 2 * bucket, shards) if plan.offload else (live + 2 * bucket + shards, 0)


def _working_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    """The most that one micro-batch holds at once."""
    value, on_gpu = work.value_bytes, work.device == "cuda"
    tokens = largest_batch(work, plan)
    block = size.values_per_block * value + 2 * size.hidden * size.dropout
    if size.own_attention or (not on_gpu and (value == 2 or size.attention_dropout or work.shared)):
        per_weight = value + (value + 1) * size.attention_dropout + 4 * size.own_attention
        # A GPU must hold the batch of the longest examples, on which the plan is tried.
        block += size.heads * (work.longest if on_gpu else work.typical) * per_weight
    kept = (size.blocks - plan.checkpointed_blocks) * block + (
        plan.checkpointed_blocks + 4
    ) * size.hidden * value
    head_gradient = 4 * size.head_parameters * size.head_trains
    logits = chunk_tokens(size, work, plan) * size.vocabulary * (8 + value if on_gpu else value)
    in_loss = logits + value * size.head_parameters * (size.head_trains and value == 2)
    in_block = tokens * (
        block * (plan.checkpointed_blocks == size.blocks)
        + max(2 * (size.inner + size.hidden), size.passing_in_experts) * value
    )
    if on_gpu and work.shared:  # keys and values for every head, their gradients, and those again in fp32
        in_block += (
            min(max(GATHERED_KEYS, work.longest), int(tokens / (1 - work.shared)))
            * size.hidden
            * (4 * value + 4)
        )
    adapters = max(0, size.trainable - size.head_parameters * size.head_trains) * (
        size.frozen > size.trainable
    )
    cast_adapters = value * max(0, adapters - size.expert_adapters) * (plan.zero_stage < 3)
    in_block += (4 + value) * size.expert_adapters // size.blocks  # one layer's cast, and its gradient
    in_block += value * size.dequantized_experts * on_gpu
    peak = max(tokens * kept + cast_adapters + max(in_loss, in_block), head_gradient) + head_gradient
    if plan.zero_stage == 0 and holds_a_step(work, plan):
        # With one micro-batch a step, the gradients appear only as the activations go.
        peak = max(peak - 4 * size.trainable, head_gradient)
    return int(peak * (_FRAGMENTATION if on_gpu or value == 4 else _ONEDNN_FRAGMENTATION))


def predict(size: ModelSize, work: Workload, plan: MemoryPlan) -> tuple[int, int]:
    """Peak bytes per rank, on the device and on the host. On a CPU they are the same memory."""
    state, offloaded = _state_bytes(size, work, plan)
    device = state + _working_bytes(size, work, plan)
    if work.device == "cuda" and plan.offload and plan.zero_stage < 3:
        # DeepSpeed clones this rank's shard on the GPU, before it moves it to the host.
        at_start = _frozen_bytes(size, work, plan) + 4 * (size.trainable + size.trainable // work.ranks)
        device = max(device, at_start)
    # torch rounds each pinned block up to a power of two.
    host = offloaded * (1 + plan.pinned) + work.process_bytes + _LOADED_LATER_BYTES
    return (device, host) if work.device == "cuda" else (device + host, device + host)


def _fit(
    size: ModelSize, work: Workload, settings: Settings, start: MemoryPlan, limit: int
) -> MemoryPlan | None:
    def fits(plan: MemoryPlan) -> bool:
        return predict(size, work, plan)[0] <= limit * _USABLE

    by_hand = settings.max_tokens_per_micro_batch
    efficient = max(EFFICIENT_TOKENS[work.device], work.room_to_share(2))
    enough = by_hand or max(work.longest, min(work.step_tokens, efficient))
    budgets = [by_hand] if by_hand else range(work.longest, max(work.longest, start.tokens) + 1)
    for checkpointed in range(start.checkpointed_blocks, size.blocks + 1):
        plan = replace(start, checkpointed_blocks=checkpointed)
        if fits(replace(plan, tokens=budgets[-1])):
            return replace(plan, tokens=budgets[-1])
        if fits(replace(plan, tokens=enough if checkpointed < size.blocks else budgets[0])):
            count = bisect_right(budgets, False, key=lambda tokens: not fits(replace(plan, tokens=tokens)))
            return replace(plan, tokens=budgets[count - 1] if count else enough)
    return None


def _cures(
    size: ModelSize, work: Workload, settings: Settings, least: MemoryPlan, limits: tuple[int, int]
) -> Iterator[str]:
    def fits(size: ModelSize, work: Workload, plan: MemoryPlan) -> bool:
        device, host = predict(size, work, plan)
        return device <= limits[0] * _USABLE and host <= limits[1]

    smallest = replace(least, tokens=work.longest)
    if fits(size, work, smallest):
        yield "leave out --max_tokens_per_micro_batch"
    for length in (2048, 1024, 512, 256, 128):
        short = replace(work, longest=length, typical=min(length, work.typical))
        if length < work.longest and fits(size, short, replace(least, tokens=length)):
            yield f"--max_seq_len {length}"
            break
    # Rank 16 on square-ish matrices is about 43/hidden of their size.
    total = size.frozen + size.trainable
    light = replace(size, frozen=total, trainable=total * 43 // size.hidden // 2, head_trains=False)
    if light.trainable < size.trainable and fits(light, work, replace(smallest, offload=False)):
        yield "--lora_dim 8 --only_optimize_lora"
    if work.device == "cuda" and fits(size, work, replace(smallest, zero_stage=3, offload=True)):
        yield "--zero_stage 3 --offload"
    for ranks in (2**power for power in range(1, 9) if work.device == "cuda" and 2**power > work.ranks):
        if fits(size, replace(work, ranks=ranks), replace(smallest, zero_stage=3, offload=False)):
            yield f"--zero_stage 3 on {ranks} GPUs"
            break
    if settings.memory_limit_gb and limits[0] >= settings.memory_limit_gb * GIB - 1:
        yield "a higher --memory_limit_gb"


def make_plan(
    size: ModelSize, work: Workload, settings: Settings, device_limit: int, host_limit: int
) -> MemoryPlan:
    """The fastest plan that fits: fewer tokens first, then gradient checkpointing, then offloading."""
    tokens = max(FULL_SPEED_TOKENS[work.device], work.room_to_share(4))
    asked = MemoryPlan(
        # What a step shares is only estimated, so the budget must hold a step that shares less.
        min(tokens, work.step_tokens) if work.room_to_share(1) else tokens,
        size.blocks * settings.gradient_checkpointing,
        settings.zero_stage,
        settings.offload,
    )
    layouts = [asked]
    if work.device == "cuda" and not settings.offload and not settings.deepspeed_config:
        layouts.append(replace(asked, zero_stage=max(2, asked.zero_stage), offload=True))
    for layout in layouts:
        plan = _fit(size, work, settings, layout, device_limit)
        if plan and predict(size, work, plan)[1] <= host_limit:
            pinned = replace(plan, pinned=plan.offload and work.device == "cuda")
            return pinned if predict(size, work, pinned)[1] <= host_limit else plan
    tokens = settings.max_tokens_per_micro_batch or work.longest
    least = replace(plan or layout, tokens=tokens, checkpointed_blocks=size.blocks)
    device, host = predict(size, work, least)
    if plan or work.device == "cpu":
        needed, limit, place = (
            host / _USABLE,
            min(host_limit, device_limit) if not plan else host_limit,
            "host",
        )
    else:
        needed, limit, place = device / _USABLE, device_limit, "GPU"
    cures = list(_cures(size, work, settings, least, (device_limit, host_limit)))
    raise UserError(
        f"This run needs at least {needed / GIB:.1f} GiB of {place} memory per rank, "
        f"but has {limit / GIB:.1f} GiB.",
        f"It would fit with any of: {'; '.join(cures)}." if cures else "Use a smaller model, or more memory.",
    )


def prepack_if_roomy(
    size: ModelSize, work: Workload, settings: Settings, plan: MemoryPlan, limit: int
) -> MemoryPlan:
    faster = replace(plan, prepacked=True)
    if (
        not settings.max_tokens_per_micro_batch
        and plan.tokens < work.step_tokens
        and size.experts_per_active == 1
    ):
        # Prepacked matmuls are almost as fast on fewer tokens, and that pays for a large second copy.
        least, allowed = (
            max(work.longest, _PREPACKED_TOKENS, work.room_to_share(4)),
            predict(size, work, plan)[0] + GIB // 4,
        )
        while faster.tokens - 64 >= least and predict(size, work, faster)[0] > allowed:
            faster = replace(faster, tokens=faster.tokens - 64)
    # There must be room for the stored weights too, in case they are not a map of their file.
    roomy = predict(size, work, faster)[0] + 4 * size.frozen_in_blocks <= limit * _USABLE
    return faster if roomy and size.frozen_in_blocks else plan


def tighter(plan: MemoryPlan, work: Workload, blocks: int) -> MemoryPlan | None:
    """The next plan to try when this one ran out of memory, if there is one."""
    tokens = min(plan.tokens, work.step_tokens)
    enough = max(work.longest, EFFICIENT_TOKENS[work.device])
    if tokens > enough:
        return replace(plan, tokens=max(enough, tokens * 2 // 3))
    if plan.checkpointed_blocks < blocks:
        return replace(plan, checkpointed_blocks=min(blocks, plan.checkpointed_blocks + max(1, blocks // 3)))
    return replace(plan, tokens=max(work.longest, tokens // 2)) if tokens > work.longest else None
