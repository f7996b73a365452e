"""The peak memory of a plan. Weights and optimizer state are counted, and activations are measured."""

from dataclasses import dataclass

import numpy as np

from utils.cpu.heap import KERNELS_CACHED, KERNELS_FOR_EXPERTS
from utils.machine.memory_plan import (
    BUCKET_ELEMENTS,
    INT8_ROWS,
    SHARD_BYTES,
    ZERO3_LIVE_ELEMENTS,
    ZERO3_STEP_ELEMENTS,
    Keeping,
    MemoryPlan,
    Meter,
    ModelSize,
    Workload,
    chunk_tokens,
    holds_a_step,
    largest_batch,
)
from utils.machine.report import GIB

# What an allocator holds beyond what is in use, as a share of the memory that comes and goes.
_FRAGMENTATION = 1.05
_ONEDNN_FRAGMENTATION = 1.15  # a CPU's 16-bit matmuls take scratch buffers of many sizes
_ROUTED_FRAGMENTATION = 1.3  # on a CPU, since every expert's tensors have a size of their own
_KERNEL_BYTES = 2**19
_LOADED_LATER_BYTES = GIB // 5  # DeepSpeed's modules, and the kernels that training pages in


@dataclass(frozen=True)
class Peak:
    """Bytes per rank. On a CPU the two are the same memory."""

    device: int
    host: int


def frozen_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> int:
    """On the device, before ZeRO-3 divides them."""
    whole = size.frozen - size.frozen_in_4bit - size.frozen_in_8bit + size.frozen_in_blocks * plan.prepacked
    whole -= size.frozen_embeddings * plan.host_embeddings
    # A 4-bit weight has an fp32 scale for every 64 elements.
    return whole * work.value_bytes + size.frozen_in_4bit * 9 // 16 + size.frozen_in_8bit


def _state_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> Peak:
    """Weights, gradients and optimizer state: on the device, and offloaded to the host."""
    frozen, fp32 = frozen_bytes(size, work, plan), size.trainable * 4
    bucket_elements = min(size.trainable, max(BUCKET_ELEMENTS, size.largest_parameter * size.head_trains))
    if plan.zero_stage == 0:
        return Peak(frozen + 4 * fp32 + 4 * bucket_elements * (work.ranks > 1), 0)
    shard, weights = fp32 // work.ranks, size.trainable * work.value_bytes
    buckets, in_fp32 = 2 * bucket_elements * work.value_bytes, work.value_bytes == 4
    if plan.zero_stage < 3:
        # The master weights and two moments. The gradient is summed on the device, and at stage 1 is whole.
        gradient = fp32 + shard if plan.zero_stage == 1 else shard * (not (in_fp32 and plan.offload))
        on_device = frozen + weights + buckets + gradient
        if plan.offload:
            return Peak(on_device, (4 + in_fp32) * shard + weights // work.ranks)
        return Peak(on_device + (3 + in_fp32) * shard, 0)  # in fp32, the step flattens the gradient again
    divided = max(0, frozen - plan.gathered_bytes)
    live = min(divided + weights, (2 * size.block_parameters + ZERO3_LIVE_ELEMENTS) * work.value_bytes)
    on_device = live + buckets + frozen - divided
    # The master weights, two moments and the gradient. In fp32 on the device, the weights are the masters.
    shards = divided // work.ranks + (4 + plan.offload) * shard + min(shard, 4 * ZERO3_STEP_ELEMENTS)
    shards += weights // work.ranks * (plan.offload or not in_fp32)
    return Peak(on_device, shards) if plan.offload else Peak(on_device + shards, 0)


def _activation_bytes(meter: Meter, plan: MemoryPlan, blocks: int, tokens: int, in_loss: int) -> Peak:
    """Whichever block is running, with all that the blocks before it keep."""
    checkpointed = np.arange(blocks + 1) < plan.checkpointed_blocks
    checkpointed[-1] = checkpointed[-2]
    kept, peaks = np.zeros(blocks + 1), np.zeros(blocks + 1)
    for kind in np.unique(checkpointed):
        keeping = Keeping(
            recomputes=plan.recomputes, checkpointed_blocks=blocks * int(kind), tiled=plan.tiled
        )
        measured, where = meter(keeping, tokens), checkpointed == kind
        kept[where], peaks[where] = measured.kept[where], measured.peaks[where]
    # A block's output is the next one's input. One of those on the host is always on its way.
    on_host = int(kept[0] * plan.host_inputs)
    kept[1 : plan.host_inputs] = 0
    peaks[-1] += in_loss
    return Peak(int((peaks + kept.cumsum() - kept).max()), on_host)


def working_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> Peak:
    """The most that one micro-batch holds at once."""
    value, on_gpu = work.value_bytes, work.device == "cuda"
    casts = value == 2 and plan.zero_stage == 0
    in_loss = head_gradient = 0
    if work.path.chunked:  # the meter leaves out the vocabulary
        in_loss = chunk_tokens(size, work, plan) * size.vocabulary * (8 + value if on_gpu else value)
        in_loss += value * size.head_parameters * (size.head_trains and casts)
        head_gradient = 4 * size.head_parameters * size.head_trains
    activations = _activation_bytes(work.meter, plan, size.blocks, largest_batch(work, plan), in_loss)
    adapters = (size.trainable - size.head_parameters * size.head_trains) * (size.frozen > size.trainable)
    peak = activations.device + value * max(0, adapters - size.expert_adapters) * (plan.zero_stage < 3)
    peak = max(peak, head_gradient) + head_gradient
    if plan.zero_stage == 0 and holds_a_step(work, plan):
        # With one micro-batch a step, the gradients appear only as the activations go.
        peak = max(peak - 4 * size.trainable, head_gradient)
    if work.evaluation_meter:
        peak = max(peak, _activation_bytes(work.evaluation_meter, plan, size.blocks, 0, in_loss).device)
    if size.frozen_in_4bit:  # one matrix at a time is dequantized
        peak += value * max(size.largest_matrix, size.dequantized_experts * on_gpu)
    if size.frozen_in_8bit:  # an input's codes, some rows' sums in int32 and in the dtype, and a transpose
        tokens = largest_batch(work, plan)
        peak += (tokens + 8 * min(tokens, INT8_ROWS[work.device])) * (size.largest_matrix // size.hidden)
        peak += size.largest_matrix * on_gpu
    slack = _FRAGMENTATION if on_gpu or value == 4 else _ONEDNN_FRAGMENTATION
    slack *= _ROUTED_FRAGMENTATION if size.largest_experts and not on_gpu else 1
    # Those of a CPU's 16-bit matmuls: six for each tile of attention, and as many as there are for experts.
    kernels = KERNELS_FOR_EXPERTS if size.largest_experts else min(KERNELS_CACHED, 6 * work.longest // 128)
    return Peak(int(peak * slack) + kernels * _KERNEL_BYTES * (value == 2 and not on_gpu), activations.host)


def _saving_bytes(size: ModelSize, work: Workload, plan: MemoryPlan) -> Peak:
    """The model, and beside it one file, and one tensor in fp32 as it is merged and rounded."""
    held = frozen_bytes(size, work, plan) + 4 * size.trainable
    largest = size.largest_parameter if size.head_trains else max(size.largest_matrix, size.largest_experts)
    file = min(SHARD_BYTES, (size.frozen + size.trainable) * work.value_bytes)
    return Peak(held // work.ranks if plan.zero_stage == 3 else held, (file + 8 * largest) * work.saves_model)


def predict(size: ModelSize, work: Workload, plan: MemoryPlan) -> Peak:
    """The highest of loading, training and saving."""
    state, working = _state_bytes(size, work, plan), working_bytes(size, work, plan)
    device, process = state.device + working.device, work.process_bytes + _LOADED_LATER_BYTES
    # torch rounds each pinned block up to a power of two.
    host = state.host * (1 + plan.pinned) + working.host
    host += size.frozen_embeddings * work.value_bytes * plan.host_embeddings
    loading, saving = size.fused_in_loading * work.value_bytes, _saving_bytes(size, work, plan)
    if work.device == "cpu":
        # Until the experts are fused, the pages of their files are resident too.
        total = process + max(device + host, 2 * loading, saving.device + saving.host)
        return Peak(total, total)
    if plan.zero_stage in (1, 2):  # DeepSpeed makes a flat copy of the trainable weights
        device = max(device, frozen_bytes(size, work, plan) + 2 * size.trainable * work.value_bytes)
    return Peak(device, process + max(host, loading, saving.host))
