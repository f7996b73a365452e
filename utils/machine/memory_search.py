"""Finds the fastest memory plan that fits, and says what would help if none does."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from utils.errors import UserError
from utils.machine.memory_plan import EFFICIENT_TOKENS, MemoryPlan, ModelSize, Workload
from utils.machine.memory_prediction import Peak, frozen_bytes, predict
from utils.machine.report import GIB
from utils.settings import Settings

_PREPACKED_TOKENS = 1024
_USABLE = 0.96


def _keeping_less(start: MemoryPlan, blocks: int, device: str) -> Iterator[MemoryPlan]:
    """Each step is exact, and costs more time than the one before."""
    yield start
    for checkpointed in range(start.checkpointed_blocks, blocks + 1):
        yield (plan := replace(start, recomputes=True, checkpointed_blocks=checkpointed))
    yield (plan := replace(plan, tiled=True))
    for count in range(2, blocks + 1) if device == "cuda" else ():
        yield replace(plan, host_inputs=count)


def tighter(plan: MemoryPlan, work: Workload, blocks: int) -> MemoryPlan | None:
    """The next plan to try when this one ran out of memory, if there is one."""
    tokens, third = min(plan.tokens, work.step_tokens), max(1, blocks // 3)
    enough = max(work.longest, EFFICIENT_TOKENS[work.device])
    if tokens > enough:
        return replace(plan, tokens=max(enough, tokens * 2 // 3))
    if plan.checkpointed_blocks < blocks:
        return replace(
            plan, recomputes=True, checkpointed_blocks=min(blocks, plan.checkpointed_blocks + third)
        )
    if tokens > work.longest:
        return replace(plan, tokens=max(work.longest, tokens // 2))
    return None if plan.tiled else replace(plan, recomputes=True, tiled=True)


@dataclass(frozen=True)
class PlanSearch:
    size: ModelSize
    work: Workload
    settings: Settings
    limit: Peak

    def fits(self, plan: MemoryPlan) -> bool:
        peak = predict(self.size, self.work, plan)
        return peak.device <= self.limit.device * _USABLE and peak.host <= self.limit.host

    def _fits_device(self, plan: MemoryPlan) -> bool:
        return predict(self.size, self.work, plan).device <= self.limit.device * _USABLE

    def _start(self, layout: MemoryPlan) -> MemoryPlan:
        work = self.work
        # What a step shares is only estimated, so the budget must hold a step that shares less.
        most = min(work.most_tokens, work.step_tokens) if work.room_to_share(1) else work.most_tokens
        return replace(
            layout,
            tokens=self.settings.max_tokens_per_micro_batch or max(work.longest, most),
            checkpointed_blocks=self.size.blocks * self.settings.gradient_checkpointing,
            recomputes=False,
            tiled=False,
            host_inputs=0,
        )

    def _fewest_tokens(self) -> int:
        return self.settings.max_tokens_per_micro_batch or self.work.longest

    def _least(self, layout: MemoryPlan) -> MemoryPlan:
        *_, plan = _keeping_less(self._start(layout), self.size.blocks, self.work.device)
        return replace(plan, tokens=self._fewest_tokens())

    def within(self, layout: MemoryPlan) -> MemoryPlan | None:
        """The best micro-batches for the device, with the weights and the optimizer as in `layout`."""
        work, start, fewest = self.work, self._start(layout), self._fewest_tokens()
        efficient = min(work.step_tokens, max(EFFICIENT_TOKENS[work.device], work.room_to_share(2)))
        for plan in _keeping_less(start, self.size.blocks, work.device):
            if self._fits_device(plan):
                return plan
            is_last_resort = plan.checkpointed_blocks == self.size.blocks
            enough = fewest if is_last_resort else min(start.tokens, max(fewest, efficient))
            if self._fits_device(replace(plan, tokens=enough)):
                budgets = [replace(plan, tokens=tokens) for tokens in range(enough, start.tokens, 16)]
                return budgets[bisect_right(budgets, False, key=lambda p: not self._fits_device(p)) - 1]
        return None

    @property
    def _may_leave_whole(self) -> bool:
        """Under ZeRO-3. These flags say where the weights are to be."""
        return not (self.settings.offload or self.settings.deepspeed_config)

    def _layouts(self) -> Iterator[MemoryPlan]:
        """In the order in which they are tried."""
        settings, on_gpu = self.settings, self.work.device == "cuda"
        asked = MemoryPlan(0, settings.zero_stage, settings.offload)
        layouts = [asked]
        if self._may_leave_whole and asked.zero_stage == 3 and self.work.ranks == 1:
            layouts = [replace(asked, zero_stage=0)]  # it would gather only its own weights
        if on_gpu and not (settings.offload or settings.deepspeed_config):
            layouts.append(replace(asked, zero_stage=max(2, asked.zero_stage), offload=True))
        for layout in layouts:
            yield layout
            if on_gpu and self.size.frozen_embeddings and layout.zero_stage < 3:
                yield replace(layout, host_embeddings=True)

    def _with_frozen_gathered(self, plan: MemoryPlan) -> MemoryPlan:
        """All of them if that costs only tokens, and else as many as the plan has room for."""
        if plan.zero_stage < 3 or plan.offload or not self._may_leave_whole:
            return plan
        frozen = frozen_bytes(self.size, self.work, plan)
        whole = self.within(replace(plan, gathered_bytes=frozen))
        if whole and replace(whole, tokens=plan.tokens, gathered_bytes=0) == plan:
            return whole
        shares = [replace(plan, gathered_bytes=frozen * share // 64) for share in range(64)]
        return shares[bisect_right(shares, False, key=lambda p: not self._fits_device(p)) - 1]

    def best(self) -> MemoryPlan:
        fits_device = None
        for layout in self._layouts():
            if (plan := self.within(layout)) and self.fits(plan):
                pinned = replace(plan, pinned=plan.offload and self.work.device == "cuda")
                return self._with_frozen_gathered(pinned if self.fits(pinned) else plan)
            fits_device = fits_device or plan
        raise self.refusal(fits_device or layout)

    def refusal(self, layout: MemoryPlan) -> UserError:
        least, on_gpu = self.within(layout) or self._least(layout), self.work.device == "cuda"
        peak = predict(self.size, self.work, least)
        if self._fits_device(least):
            needed, limit, place = float(peak.host), self.limit.host, "host"
        else:
            needed, limit, place = peak.device / _USABLE, self.limit.device, "GPU" if on_gpu else "host"
        cures = "; ".join(self._cures(self._least(layout)))
        return UserError(
            f"This run needs at least {needed / GIB:.1f} GiB of {place} memory per rank, "
            f"but has {limit / GIB:.1f} GiB.",
            f"It would fit with any of: {cures}." if cures else "Use a smaller model, or more memory.",
        )

    def _cures(self, least: MemoryPlan) -> Iterator[str]:
        size, work = self.size, self.work
        smallest = replace(least, tokens=work.longest)
        if self.settings.max_tokens_per_micro_batch and self.fits(smallest):
            yield "leave out --max_tokens_per_micro_batch"
        for length in (2**power for power in range((work.longest - 1).bit_length() - 1, 6, -1)):
            short = replace(work, longest=length, evaluation_meter=None)
            if replace(self, work=short).fits(replace(least, tokens=length)):
                yield f"--max_seq_len {length}"
                break
        # Rank 16 on square-ish matrices is about 43/hidden of their size.
        total = size.frozen + size.trainable
        light = replace(size, frozen=total, trainable=total * 43 // size.hidden // 2, head_trains=False)
        if light.trainable < size.trainable and replace(self, size=light).fits(
            replace(smallest, offload=False)
        ):
            yield "--lora_dim 8 --only_optimize_lora"
        divided = replace(smallest, zero_stage=3, host_embeddings=False)
        if work.device == "cuda" and self.fits(replace(divided, offload=True)):
            yield "--zero_stage 3 --offload"
        for ranks in (2**power for power in range(1, 9) if work.device == "cuda" and 2**power > work.ranks):
            if replace(self, work=replace(work, ranks=ranks)).fits(replace(divided, offload=False)):
                yield f"--zero_stage 3 on {ranks} GPUs"
                break
        if self.settings.memory_limit_gb and self.limit.device >= self.settings.memory_limit_gb * GIB - 1:
            yield "a higher --memory_limit_gb"

    def prepacked_if_roomy(self, plan: MemoryPlan) -> MemoryPlan:
        size, work, faster = self.size, self.work, replace(plan, prepacked=True)
        # An expert's matmul has few rows as it is.
        if (
            not (self.settings.max_tokens_per_micro_batch or size.largest_experts)
            and plan.tokens < work.step_tokens
        ):
            # Prepacked matmuls are almost as fast on fewer tokens, and that pays for a large second copy.
            least = max(work.longest, _PREPACKED_TOKENS, work.room_to_share(4))
            allowed = predict(size, work, plan).device + GIB // 4
            while faster.tokens - 64 >= least and predict(size, work, faster).device > allowed:
                faster = replace(faster, tokens=faster.tokens - 64)
        # There must be room for the stored weights too, in case they are not a map of their file.
        roomy = predict(size, work, faster).device + 4 * size.frozen_in_blocks <= self.limit.device * _USABLE
        return faster if roomy and size.frozen_in_blocks else plan
