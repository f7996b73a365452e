"""Before the first step: prove the fast paths exact, and the memory plan sufficient."""

import logging
import math
from collections.abc import Mapping

import torch

from utils.data.batching.packing import MicroBatch
from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.errors import Fp16Overflow, first_line
from utils.machine import kernel_check, memory
from utils.machine.memory_plan import holds_a_step
from utils.model.comparison import choose_path, probe_examples, relative_error
from utils.model.configuration import has_dropout
from utils.settings import Settings
from utils.training.int8_checks import settle_int8
from utils.training.train_state import TrainState
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)

# On a CPU the trial costs seconds, so it is kept for plans that use more than this share of the memory.
_TIGHT = 0.8
_RANGE_TOKENS = 128
# In parameters times tokens. Our kernels take seconds to compile, once, and are kept from smoke tests
# only. torch.compile takes up to a minute and gains 7%, which a quarter of an hour on an H100 repays.
_WORK_FOR_KERNELS = 1e14
_WORK_FOR_COMPILING = 1e17
# In a block's parameters times tokens. Above it, an H200 takes longer over a block than a slow host does.
_WORK_FOR_GRAPHS = 4e11


@torch.no_grad()
def _require_fp16_range(trainer: Trainer, examples: Examples) -> None:
    """First of all, because every comparison would fail on such a model, and blame something else."""
    trainer.objective.eval()
    starts = Examples.from_lists(
        [examples[i][0][:_RANGE_TOKENS].tolist() for i in range(min(4, len(examples)))]
    )
    loss = sum(trainer.engine(trainer.batch(starts, [index])) for index in range(len(starts)))
    if trainer.comm.all_reduce_any(not math.isfinite(loss)):
        raise Fp16Overflow(
            "This model's activations overflow fp16 before any training.", "Use --dtype auto, bf16 or fp32."
        )


def _try_worst_batch(trainer: Trainer, examples: Examples) -> bool:
    """Its weight is zero, so it adds nothing to the first step."""
    plan, device = trainer.plan, trainer.comm.device
    # Adam's two moments appear only at the first step.
    moments = 2 * trainer.planning.size.trainable // (trainer.comm.ranks.world_size if plan.zero_stage else 1)
    try:
        ballast = torch.zeros(0 if plan.offload else moments, device=device)
        if plan.zero_stage == 0 and not holds_a_step(trainer.planning.work, plan):
            for parameter in trainer.parameters:
                parameter.grad = torch.zeros_like(parameter)
        trainer.backward(trainer.worst_batch(examples), weight=0.0, is_last=False)
        del ballast
    except torch.OutOfMemoryError:
        return False
    finally:
        if plan.zero_stage == 0:
            trainer.objective.zero_grad()
    return True


def _confirm_memory(trainer: Trainer, examples: Examples) -> None:
    planning, comm = trainer.planning, trainer.comm
    on_gpu = comm.device.type == "cuda"
    if not on_gpu and planning.predicted_bytes < _TIGHT * planning.limit_bytes:
        return
    trainer.objective.train()
    # Restored afterwards, so that dropout does not depend on whether there was a trial.
    with torch.random.fork_rng([comm.device] if on_gpu else []):
        while not _try_worst_batch(trainer, examples):
            trainer.use_less_memory(recoverable=trainer.plan.zero_stage == 0)
    # A CPU raises no error; the kernel would just end the run.
    if not on_gpu and comm.all_reduce_any(memory.peak_bytes(comm.device) > planning.limit_bytes):
        trainer.use_less_memory(recoverable=True)


def _has_all(feature: str, needs: Mapping[str, object]) -> bool:
    if lacking := next((need for need, is_met in needs.items() if not is_met), None):
        log.info("Not using %s: they need %s.", feature, lacking)
    return not lacking


def _may_compile(trainer: Trainer) -> bool:
    # The first two would cut the compiled graph to pieces, and the compiler decides by itself what it keeps.
    needs = {
        "a ZeRO stage below 3": trainer.plan.zero_stage < 3,
        "a base that is not in 8 bits": not trainer.objective.transformed.eight_bit.layers,
        "a plan that does not recompute norms and activations": not trainer.plan.recomputes,
    }
    return _has_all("compiled blocks", needs)


def _compile(trainer: Trainer, examples: Examples) -> None:
    objective = trainer.objective
    batch = trainer.batch(probe_examples(examples), [0, 2])

    def gradient(compiled: bool) -> torch.Tensor:
        objective.blocks.compiled = compiled
        # The small parameters of a few blocks say enough, and bypass the engine's hooks.
        wanted = [p for p in trainer.parameters if p.numel() < 2**23][:64] or trainer.parameters[:1]
        parts = torch.autograd.grad(objective(batch), wanted, allow_unused=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    # Dropout would make the two differ. Without it, stay in the mode for which training needs the code.
    objective.train(not has_dropout(objective.model))
    expected = gradient(compiled=False)
    log.info("Compiling the blocks; --no-compile skips this.")
    try:
        error = relative_error(gradient(compiled=True), expected)
        fault = (
            None if error < max(16 * torch.finfo(objective.dtype).eps, 1e-3) else "they give other gradients"
        )
    except Exception as error:  # the compiler has many ways to be missing or to fail
        fault = first_line(error)
    if fault:
        gradient(compiled=False)
        log.warning("Not using compiled blocks: %s", fault)


def _start_graphs(trainer: Trainer) -> None:
    planning, objective, plan = trainer.planning, trainer.objective, trainer.plan
    size, is_half = planning.size, objective.dtype.itemsize == 2
    # They hold their activations apart from all other memory, and copies of the gradients.
    needed = planning.predicted_bytes + 3 * planning.room.spare_bytes + 16 * size.trainable
    needs = {
        "the Triton kernels, and 16 bits": is_half and kernel_check.triton_serves(trainer.parameters[0]),
        "ZeRO stage 0": not plan.zero_stage,
        "fused blocks that are not compiled": objective.path.fused_blocks and not objective.blocks.compiled,
        "a model without experts": not size.largest_experts,
        "a plan that keeps all activations": not (plan.recomputes or plan.checkpointed_blocks or plan.tiled),
        "more free memory": needed < planning.limit_bytes,
    }
    if _has_all("CUDA graphs", needs):
        objective.transformed.graphs.start(int(_WORK_FOR_GRAPHS / size.block_parameters))


def take_fastest_path(trainer: Trainer, examples: Examples, longest: int) -> None:
    comm, room = trainer.comm, trainer.planning.room

    def run(batch: MicroBatch) -> torch.Tensor:
        return trainer.engine(batch.to(comm.device))

    with trainer.objective.transformed.eight_bit.inputs_unquantized():
        for note in choose_path(trainer.objective, run, examples, longest, comm.all_reduce_any, room):
            log.info(note)
    trainer.replan(trainer.objective.path, trainer.planning.size)


def run_startup_checks(trainer: Trainer, data: PreparedData, state: TrainState, settings: Settings) -> None:
    comm, size, compile_blocks = trainer.comm, trainer.planning.size, settings.compile
    work = (size.frozen + size.trainable) * state.steps * trainer.planning.work.step_tokens
    repays_kernels = work > _WORK_FOR_KERNELS or settings.cuda_graphs
    kernel_check.allow_triton(repays_kernels if compile_blocks is None else compile_blocks)
    if trainer.objective.dtype == torch.float16:
        _require_fp16_range(trainer, data.train)
    longest = max(trainer.planning.work.longest, int(data.eval.lengths.max(initial=0)))
    take_fastest_path(trainer, data.train, longest)
    state.unquantized_layers = settle_int8(
        trainer, data.train, state.unquantized_layers if state.step else None
    )
    if compile_blocks is None:
        already_fused = trainer.objective.path.fused_blocks
        compile_blocks = comm.device.type == "cuda" and work > _WORK_FOR_COMPILING and not already_fused
    if compile_blocks and _may_compile(trainer):
        _compile(trainer, data.train)
    _confirm_memory(trainer, data.train)
    if settings.cuda_graphs:
        _start_graphs(trainer)
