"""The start-up comparison of the fast path with the model's own forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from utils.data.batching.packing import MicroBatch, collate
from utils.data.batching.prefixes import Prefixes
from utils.data.examples import Examples
from utils.errors import first_line
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.objective import Objective

# Of the size of the last hidden state. Rounding stays well under these, and a wrong position far over.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_TOKEN_SLACK = 3  # how much more a single token may be off than all of them together
_PROBE_LENGTH = 12
_REFUSALS = (TypeError, KeyError, ValueError, NotImplementedError)
# With more of the tokens scored than this, picking them out in the last block would cost what it saves.
_MOSTLY_SCORED = 0.75

Run = Callable[[MicroBatch], Tensor]


@contextmanager
def _recording(module: nn.Module) -> Iterator[list[tuple[Any, Any]]]:
    calls: list[tuple[Any, Any]] = []
    handle = module.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
    try:
        yield calls
    finally:
        handle.remove()


def relative_error(got: Tensor, want: Tensor) -> float:
    """Infinite in place of NaN, which would pass every test of being too large."""
    error = (got.float() - want.float()).norm() / want.float().norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf))


def probe_examples(examples: Examples) -> Examples:
    """Six short examples, of which the first two have one length and differ in every token.

    The last three branch off the first. The fifth is scored only in part, and the sixth is a prefix.
    """
    first, last = (np.resize(examples[index][0], _PROBE_LENGTH) for index in (0, len(examples) - 1))
    length = min(_PROBE_LENGTH, int(examples.lengths.max()))
    first, other = first[:length], np.where(first > 0, first - 1, 1)[:length]
    branches = [np.concatenate([first[:at], other[at:]]) for at in (length // 3, 2 * length // 3)]
    rows = [first, other, last[: max(2, length - 3)], *branches, first[: max(2, length // 2)]]
    probe = Examples.from_lists([row.tolist() for row in rows])
    probe[4][1][: length - 2] = False
    return probe


def probe_batch(probe: Examples, chosen: list[int], packed: bool, share: bool = False) -> MicroBatch:
    return collate(probe, Prefixes.of(probe, chosen, share), packed)


def _transforms_logits_alike(objective: Objective, run: Run, batch: MicroBatch, head: ChunkedHead) -> bool:
    """Tried on large made-up logits in fp32, since a softcap hardly shows on a model's own in 16 bits."""
    made_up: list[Tensor] = []

    def replace(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        made_up.append(torch.linspace(-60, 90, logits.shape[-1], device=logits.device).expand_as(logits))
        return made_up[0].clone()

    model = objective.model
    with model.get_output_embeddings().register_forward_hook(replace), _recording(model) as calls:
        run(batch)
    logits = calls[0][1].logits
    rounding = max(torch.finfo(logits.dtype).eps, 1e-5)
    return logits.shape == made_up[0].shape and relative_error(head.transform(made_up[0]), logits) <= rounding


def _head_fault(objective: Objective, run: Run, batch: MicroBatch) -> str | None:
    model = objective.model
    if objective.head is None:
        return "its head is not a plain linear layer"
    with _recording(model.get_output_embeddings()) as head_calls:
        own_loss = run(batch)
    if len(head_calls) != 1 or model.base_model is model:
        return "it does not apply its head once, to its decoder's output"
    if not _transforms_logits_alike(objective, run, batch, objective.head):
        objective.head.transform = LogitTransform()  # some wrappers ignore what their text model configures
        if not _transforms_logits_alike(objective, run, batch, objective.head):
            return "it changes its logits after the head"
    own_hidden, rounding = head_calls[0][0][0], max(4 * torch.finfo(objective.dtype).eps, 1e-5)
    objective.chunked = True
    with _recording(objective.head) as calls:
        loss = run(batch)
    hidden, expected = calls[0][0][0], own_hidden.flatten(0, 1)[batch.label_positions.to(own_hidden.device)]
    if hidden.shape != expected.shape or relative_error(hidden, expected) > rounding:
        return "it changes its decoder's output before the head"
    # Against at least 1 a token, since rounding the model's own logits matters even where the loss is tiny.
    if not abs(loss - own_loss) <= _TOLERANCE[objective.dtype] * (own_loss + len(batch.labels)):
        return "the chunked loss differs from its own"
    return None


class _Comparison:
    """The hidden states that reach the head, on the fast paths that are on, against the model's own."""

    def __init__(self, objective: Objective, run: Run, probe: Examples) -> None:
        self.objective, self.run, self.probe = objective, run, probe
        # In the order that sharing gives them, so that the labels of both line up.
        self.chosen = Prefixes.of(probe, [0, 2, 3, 4, 5], share=True).chosen.tolist()
        self.expected = self.hidden(self.chosen)
        self.windows: list[int | None] = []

    def hidden(self, chosen: list[int]) -> Tensor:
        objective = self.objective
        head: Any = objective.head if objective.chunked else objective.model.get_output_embeddings()
        batch = probe_batch(self.probe, chosen, objective.packed, objective.shares_prefixes)
        with _recording(head) as calls:
            self.run(batch)
        states = calls[0][0][0]
        states = states if objective.chunked else states.flatten(0, 1)[batch.predictors]
        return states[batch.label_order]

    def windows_seen(self) -> list[int | None]:
        return self.objective.last_packing.windows_seen if self.objective.last_packing else []

    def packing_fault(self, longest: int) -> str | None:
        objective = self.objective
        try:
            objective.set_packed(True)
            self.expected, own = self.hidden(self.chosen), self.expected
        except _REFUSALS as error:
            return f"its attention cannot be replaced ({first_line(error)[:100]})"
        self.windows = self.windows_seen()
        if len(self.windows) < objective.blocks.count:
            return "its attention cannot be replaced"
        # A limit that lives only in the model's masks would not show on examples this short.
        config = objective.model.config.get_text_config()
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
        chunk = getattr(config, "attention_chunk_size", None)
        if (window and window < longest and window not in self.windows) or (chunk and chunk < longest):
            return "it limits attention through masks"
        last = slice(len(self.probe[0][0]) - 1, None)
        if relative_error(self.hidden([0, 2])[last], self.hidden([1, 2])[last]) > 1e-5:
            return "packed examples would affect each other"
        if relative_error(self.expected, own) > _TOLERANCE[objective.dtype]:
            return "packed examples give other outputs than its own forward pass"
        return None

    def fault(self) -> str | None:
        """Of a path that builds on packing. Judged token by token, since it may affect only a few."""
        try:
            got = self.hidden(self.chosen).float()
        except (*_REFUSALS, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"it fails with {first_line(error)[:100]}"
        errors = (got - self.expected).norm(dim=1) / self.expected.float().norm(dim=1).clamp(min=1e-30)
        is_close = errors.max() <= _TOKEN_SLACK * _TOLERANCE[self.objective.dtype]
        return (
            None
            if is_close and self.windows_seen() == self.windows
            else "the outputs differ from plain packing's"
        )


@torch.no_grad()
def choose_path(
    objective: Objective, run: Run, examples: Examples, longest: int, any_rank: Callable[[bool], bool] = bool
) -> list[str]:
    """Turn on each fast path that proves exact. Returns a line for each that does not.

    `run` computes a micro-batch's loss, through the engine where ZeRO-3 needs that.
    """
    objective.eval()
    probe, name, notes = probe_examples(examples), type(objective.model).__name__, []
    fault = _head_fault(objective, run, probe_batch(probe, [0, 2], packed=False))
    objective.chunked = not any_rank(fault is not None)
    if not objective.chunked:
        notes.append(f"{name} computes its own full logits, because {fault or 'another rank must'}.")
    comparison = _Comparison(objective, run, probe)
    fault = comparison.packing_fault(longest)
    if any_rank(fault is not None):
        objective.set_packed(False)
        return [
            *notes,
            f"{name} takes the padded, length-sorted path, because {fault or 'another rank must'}.",
        ]
    # Decided for the whole run: ZeRO needs every rank to produce its gradients in the same order.
    few_scored = np.count_nonzero(examples.loss_mask) <= _MOSTLY_SCORED * len(examples.loss_mask)
    paths = {
        "fused_blocks": (
            any(fused.count for fused in objective.transformed.fused_blocks),
            "runs its own blocks",
        ),
        "shares_prefixes": (True, "computes shared prefixes once for each example"),
        "scored_last_block": (few_scored, "computes its last block for every token"),
    }
    for path, (is_wanted, fallback) in paths.items():
        setattr(objective, path, is_wanted)
        if is_wanted and any_rank((fault := comparison.fault()) is not None):
            setattr(objective, path, False)
            notes.append(f"{name} {fallback}, because otherwise {fault or 'another rank fails'}.")
    return notes
