"""One optimizer step: its micro-batches, and what to do when memory or fp16's range runs out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from utils.cpu import heap
from utils.data.batching.micro_batches import plan_micro_batches
from utils.data.batching.packing import MicroBatch, collate, count_labels
from utils.data.batching.prefixes import Prefixes, step_prefixes
from utils.data.batching.steps import split_by_length
from utils.data.examples import Examples
from utils.errors import UserError
from utils.machine.memory_plan import (
    BUCKET_ELEMENTS,
    MemoryPlan,
    ModelSize,
    Path,
    chunk_tokens,
    largest_batch,
)
from utils.machine.memory_search import tighter
from utils.machine.report import GIB
from utils.model.objective import Objective
from utils.training.distributed import Communicator
from utils.training.engine import step_engine
from utils.training.loss_scale import LossScale
from utils.training.planning import Planning
from utils.training.stopping import Stopping

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagedStep:
    examples: Examples
    chosen: Sequence[int]  # by all ranks together
    batches: list[MicroBatch]  # this rank's, on its device
    labels: int
    computed_tokens: int  # by all ranks, without filling
    plan: MemoryPlan


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    router_loss: float | None = None  # of a mixture of experts that balances its load; not part of `loss`

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Trainer:
    """`accumulate` only queues work on the device. `finish` is the one place in a step that waits for it."""

    def __init__(
        self, engine: Any, comm: Communicator, planning: Planning, max_grad_norm: float, stopping: Stopping
    ) -> None:
        self.engine, self.comm, self.planning, self.max_grad_norm = engine, comm, planning, max_grad_norm
        self.stopping = stopping
        self.dropout_seed = 0
        self.objective: Objective = engine.module
        self.parameters = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        self.loss_scale = LossScale(enabled=self.objective.dtype == torch.float16)
        self.follow(planning.plan)

    def follow(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.objective.follow(plan, self.comm.device.type)
        if self.comm.device.type == "cpu":
            planning = replace(self.planning, plan=plan)
            self.objective.blocks.between = heap.keep_within(planning.predicted_bytes, planning.limit_bytes)
        if self.objective.head is not None:
            self.objective.head.tokens_per_chunk = chunk_tokens(self.planning.size, self.planning.work, plan)

    def replan(self, path: Path, size: ModelSize) -> None:
        earlier, self.planning = self.plan, self.planning.as_loaded(path, size)
        self.follow(self.planning.plan)
        if self.plan != earlier:
            log.info(self.planning.describe())

    def groups(
        self, examples: Examples, chosen: Sequence[int], tokens: int, most: int | None = None
    ) -> list[list[Prefixes]]:
        """Each rank's micro-batches of the chosen examples."""
        objective, comm = self.objective, self.comm
        groups: list[list[Prefixes]] = [[] for _ in range(comm.ranks.world_size)]
        most = 1 if objective.one_by_one else most
        for part in split_by_length(np.asarray(chosen, np.int64), examples.lengths, objective.length_limits):
            step = step_prefixes(
                examples, part, objective.path.shares_prefixes, comm.device.type, objective.feeds_whole
            )
            planned = plan_micro_batches(step, len(groups), tokens, objective.path.packed, most)
            groups = [earlier + more for earlier, more in zip(groups, planned, strict=True)]
        return groups

    def batch(self, examples: Examples, group: Prefixes | Sequence[int]) -> MicroBatch:
        group = group if isinstance(group, Prefixes) else Prefixes.of(examples, group, share=False)
        return collate(examples, group, self.objective.path.packed, self.comm.device.type).to(
            self.comm.device
        )

    def stage(self, examples: Examples, chosen: Sequence[int]) -> StagedStep:
        groups = self.groups(examples, chosen, self.plan.tokens)
        batches = [self.batch(examples, group) for group in groups[self.comm.ranks.rank]]
        computed = sum(group.computed_tokens for of_rank in groups for group in of_rank)
        return StagedStep(examples, chosen, batches, count_labels(examples, chosen), computed, self.plan)

    def backward(self, batch: MicroBatch, weight: float, is_last: bool) -> Tensor:
        self.engine.set_gradient_accumulation_boundary(is_last)
        loss = self.engine(batch)
        self.engine.backward(loss * weight, scale_wrt_gas=False)
        router_loss = self.objective.last_router_loss if self.objective.router_loss else None
        return loss.detach()[None] if router_loss is None else torch.stack([loss.detach(), router_loss])

    def accumulate(self, step: StagedStep) -> Tensor:
        """Returns this rank's summed loss, and then its router's loss if there is one."""
        if not self.objective.training:
            self.objective.train()
        # DeepSpeed averages over the ranks, and we want the mean over the step's labels.
        weight = self.loss_scale.value * self.comm.ranks.world_size / step.labels
        while True:
            batches = (step if step.plan == self.plan else self.stage(step.examples, step.chosen)).batches
            self._seed_dropout()
            losses = []
            try:
                for batch in batches:
                    self.stopping.before_micro_batch()
                    losses.append(self.backward(batch, weight, batch is batches[-1]))
                return torch.stack(losses).sum(0)
            except torch.OutOfMemoryError:
                pass  # handled outside, once the traceback has let go of the activations
            self.use_less_memory(recoverable=self.plan.zero_stage == 0)

    def _seed_dropout(self) -> None:
        """For every attempt at a step, so that a resumed run needs no generator's state."""
        torch.default_generator.manual_seed(self.dropout_seed)
        if self.comm.device.type == "cuda":
            torch.cuda.manual_seed(self.dropout_seed)

    def use_less_memory(self, recoverable: bool) -> None:
        """Under ZeRO the other ranks wait in a collective, and part of the gradient is already sent."""
        plan = tighter(self.plan, self.planning.work, self.planning.size.blocks)
        if plan is None or not recoverable:
            cure = "Free the GPU of other programs, lower --max_seq_len, or add --zero_stage 3 --offload."
            if plan and plan.tiled:
                cure = f"Run again with --memory_limit_gb {0.8 * self.planning.predicted_bytes / GIB:.1f}."
            elif plan:
                cure = f"Run again with --max_tokens_per_micro_batch {plan.tokens}"
                cure += " --gradient_checkpointing." if plan.checkpointed_blocks else "."
            raise UserError(f"Memory ran out with micro-batches of {self.plan.tokens:,} tokens.", cure)
        self.objective.zero_grad()
        self.objective.transformed.graphs.release()
        heap.release_freed_memory()
        self.follow(plan)
        log.warning(
            "Memory is short: going on with %s tokens a micro-batch and gradient checkpointing on %d blocks.",
            f"{plan.tokens:,}",
            plan.checkpointed_blocks,
        )

    def finish(self, step: StagedStep, loss_sum: Tensor) -> StepResult:
        scale = self.loss_scale.state()
        while True:
            self.stopping.after_micro_batches()
            grad_norm = self._step()
            loss, *router_loss = (
                total / step.labels for total in self.comm.all_reduce_sum(loss_sum).tolist()
            )
            result = StepResult(loss, grad_norm, *router_loss)
            if not result.skipped:
                self.loss_scale.count_good_step()
                return result
            # An overflow that only the scale caused costs a repeat, not the step's examples.
            if not (math.isfinite(result.loss) and self.loss_scale.lower()):
                self.loss_scale.restore(scale)  # it was not the cause, and a low one loses small gradients
                return result
            loss_sum = self.accumulate(step)

    def _step(self) -> float:
        if self.plan.zero_stage:
            return step_engine(self.engine, self.loss_scale.value)
        if self.comm.ranks.world_size > 1:
            self.engine.allreduce_gradients(BUCKET_ELEMENTS)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if self.loss_scale.enabled:
            torch._foreach_mul_(gradients, 1 / self.loss_scale.value)
        norm = torch.nn.utils.get_total_norm(gradients)
        if self.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, norm)
        # The fused kernel skips the update on this flag, so the host need not wait to learn the norm first.
        self.engine.optimizer.found_inf = norm.isfinite().logical_not().float()
        self.engine.step()
        return float(norm)

    def worst_batch(self, examples: Examples) -> MicroBatch:
        """The longest examples, as many as the largest micro-batch could hold."""
        longest_first = np.argsort(-examples.lengths, kind="stable")
        lengths = examples.lengths[longest_first]
        sizes = np.cumsum(lengths if self.objective.path.packed else np.full_like(lengths, lengths[0]))
        count = np.searchsorted(sizes, largest_batch(self.planning.work, self.plan), side="right")
        return self.batch(examples, longest_first[: max(1, int(count))].tolist())
