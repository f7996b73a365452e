"""The start-up comparison of the fast path with the model's own forward pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from utils.data.batching.packing import MicroBatch, collate
from utils.data.batching.prefixes import Prefixes
from utils.data.batching.steps import split_by_length
from utils.data.examples import Examples
from utils.errors import UserError, first_line
from utils.model.configuration import length_limits
from utils.model.faster_kernels import advice_for_padded
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.objective import Objective, find_decoder

# Of the size of the last hidden state. Rounding stays well under these, and a wrong position far over.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_TOKEN_SLACK = 3  # how much more a single token may be off than all of them together
_PROBE_LENGTH = 12
_LONG_PROBE_LENGTH, _SHORTEST_LONG_PROBE = 4096, 512
_LONG_PROBE_LABELS = 32
_REFUSALS = (TypeError, KeyError, ValueError, AttributeError, IndexError, RuntimeError)
# With more of the tokens scored than this, picking them out in the last block would cost what it saves.
_MOSTLY_SCORED = 0.75

Run = Callable[[MicroBatch], Tensor]


@dataclass(frozen=True)
class Room:
    """What the memory plan allows the comparison."""

    row_tokens: int = 0  # in the longest packed row
    spare_bytes: int = 2**40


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


def scores_few_tokens(examples: Examples) -> bool:
    """Decided for the whole run: ZeRO needs every rank to produce its gradients in the same order."""
    return bool(np.count_nonzero(examples.loss_mask) <= _MOSTLY_SCORED * len(examples.loss_mask))


def _long_probe(objective: Objective, examples: Examples, room_bytes: int) -> Examples:
    """The longest example, and a third of it backwards. Only their ends are scored."""
    length = _LONG_PROBE_LENGTH
    if objective.own_attention == "eager":  # it holds each head's scores, three times over
        heads = getattr(objective.model.config.get_text_config(), "num_attention_heads", 1)
        length = min(length, max(_SHORTEST_LONG_PROBE, math.isqrt(room_bytes // (12 * heads))))
    tokens = examples[int(examples.lengths.argmax())][0][:length].tolist()
    probe = Examples.from_lists([tokens, tokens[::-1][: max(2, len(tokens) // 3)]])
    for index in range(len(probe)):
        probe[index][1][:-_LONG_PROBE_LABELS] = False
    return probe


def _probe_batch(objective: Objective, probe: Examples, chosen: list[int]) -> MicroBatch:
    group = Prefixes.of(probe, chosen, objective.path.shares_prefixes, objective.feeds_whole)
    return collate(probe, group, objective.path.packed)


def _hidden(objective: Objective, run: Run, probe: Examples, chosen: list[int]) -> Tensor:
    """What reaches the head, for each label in turn."""
    head: Any = objective.head if objective.path.chunked else objective.model.get_output_embeddings()
    batch = _probe_batch(objective, probe, chosen)
    with _recording(head) as calls, _recording(objective.model) as outputs:
        run(batch)
    states = calls[0][0][0] if calls else None
    if states is None or not (objective.path.chunked or states.shape[:-1] == batch.input_ids.shape):
        states = outputs[0][1].logits  # the head is not given one row for each token
    states = states if objective.path.chunked else states.flatten(0, 1)[batch.predictors]
    return states[batch.label_order]


def _refusal(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return first_line(error)[:100]


def _transforms_logits_alike(objective: Objective, run: Run, batch: MicroBatch, head: ChunkedHead) -> bool:
    """Tried on large made-up logits in fp32, since a softcap hardly shows on a model's own in 16 bits."""
    made_up: list[Tensor] = []

    def make_up(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        made_up.append(torch.linspace(-60, 90, logits.shape[-1], device=logits.device).expand_as(logits))
        return made_up[0].clone()

    model = objective.model
    with model.get_output_embeddings().register_forward_hook(make_up), _recording(model) as calls:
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
    if len(head_calls) != 1 or find_decoder(model) is model:
        return "it does not apply its head once, to its decoder's output"
    if not _transforms_logits_alike(objective, run, batch, objective.head):
        objective.head.transform = LogitTransform()  # some wrappers ignore what their text model configures
        if not _transforms_logits_alike(objective, run, batch, objective.head):
            return "it changes its logits after the head"
    own_hidden, rounding = head_calls[0][0][0], max(4 * torch.finfo(objective.dtype).eps, 1e-5)
    objective.switch(chunked=True)
    try:
        with _recording(objective.head) as calls:
            loss = run(batch)
    except _REFUSALS as error:
        return f"its head does not take its decoder's output ({_refusal(error)})"
    hidden, expected = calls[0][0][0], own_hidden.flatten(0, 1)[batch.label_positions.to(own_hidden.device)]
    if hidden.shape != expected.shape or relative_error(hidden, expected) > rounding:
        return "it changes its decoder's output before the head"
    # Against at least 1 a token, since rounding the model's own logits matters even where the loss is tiny.
    if not abs(loss - own_loss) <= _TOLERANCE[objective.dtype] * (own_loss + len(batch.labels)):
        return "the chunked loss differs from its own"
    return None


def _check_router_loss(objective: Objective, run: Run, probe: Examples) -> bool:
    """Whether pooling gives the model's own value. A model that computes none gets none."""
    if (pooled := objective.router_loss) is None:
        return True
    batch = _probe_batch(objective, probe, [0])
    objective.router_loss, model = None, objective.model

    def ask(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        return arguments, keywords | {"output_router_logits": True}

    with model.register_forward_pre_hook(ask, with_kwargs=True), _recording(model) as calls:
        run(batch)
    outputs = calls[0][1]
    if not isinstance(getattr(outputs, "aux_loss", None), Tensor):
        return True
    objective.router_loss = pooled
    with suppress(*_REFUSALS):
        own = outputs.aux_loss * len(batch.label_order)
        error = relative_error(pooled.summed(outputs, batch.to(own.device)), own)
        return pooled.top_k is not None and error <= _TOLERANCE[objective.dtype]
    return False


class _Comparison:
    """The hidden states that reach the head, on the fast paths that are on, against the model's own."""

    def __init__(self, objective: Objective, run: Run, examples: Examples, room: Room) -> None:
        self.objective, self.run, self.row_tokens = objective, run, room.row_tokens
        self.probe, self.long_probe = (
            probe_examples(examples),
            _long_probe(objective, examples, room.spare_bytes),
        )
        # In the order that sharing gives them, so that the labels of both line up.
        self.chosen = Prefixes.of(self.probe, [0, 2, 3, 4, 5], True, objective.feeds_whole).chosen.tolist()
        self.own = self.expected = self.hidden(self.chosen)
        self.windows: list[int | None] = []
        # Our own blocks are for models whose code is known to depend on no length.
        self.is_known = any(fused.count for fused in objective.transformed.fused_blocks)
        self.alone = [] if self.is_known else [_hidden(objective, run, self.long_probe, [n]) for n in (0, 1)]

    def hidden(self, chosen: list[int]) -> Tensor:
        return _hidden(self.objective, self.run, self.probe, chosen)

    def change(self, first: list[int], second: list[int], labels: slice) -> float:
        """Between two batches of one shape, in which rounding is the same too."""
        with self.objective.transformed.experts.batch_invariant():
            return relative_error(self.hidden(first)[labels], self.hidden(second)[labels])

    def looks_ahead(self) -> bool:
        shared = slice(len(self.probe[0][0]) // 3)
        return self.change([0], [3], shared) > _TOLERANCE[self.objective.dtype]

    def depends_on_length(self) -> bool:
        """Whether the long probe's examples change in each other's company, or late in a long row."""
        objective, lengths = self.objective, self.long_probe.lengths
        copies = max(1, self.row_tokens // int(lengths[0]) - 1) if objective.path.packed else 1
        groups = split_by_length(np.array([0] * copies + [1]), lengths, objective.length_limits)
        for chosen in (group.tolist() for group in groups if self.alone):
            expected = [self.alone[n] for n in chosen]
            got = _hidden(objective, self.run, self.long_probe, chosen).split(list(map(len, expected)))
            if max(relative_error(got[n], expected[n]) for n in (0, -1)) > _TOLERANCE[objective.dtype]:
                return True
        return False

    def _differs_from_own(self) -> bool:
        try:
            return relative_error(self.hidden(self.chosen), self.own) > _TOLERANCE[self.objective.dtype]
        except _REFUSALS as error:
            return bool(_refusal(error))

    def changes_in_tiles(self) -> bool:
        tiles = self.objective.transformed.tiles
        planned, tiles.tokens = tiles.tokens, 5
        changes = not self.is_known and self._differs_from_own()
        tiles.tokens = planned
        return changes

    def changes_with_tiled_masks(self) -> bool:
        self.objective.switch(tiles_masks=True)
        return self._differs_from_own()

    def windows_seen(self) -> list[int | None]:
        return self.objective.last_packing.windows_seen if self.objective.last_packing else []

    def packing_fault(self, longest: int) -> str | None:
        objective = self.objective
        try:
            objective.switch(packed=True)
            self.expected = self.hidden(self.chosen)
        except _REFUSALS as error:
            return f"its attention cannot be replaced ({_refusal(error)})"
        self.windows = self.windows_seen()
        if len(self.windows) < objective.blocks.count:
            return "not all of its layers have an attention that can be replaced"
        # A limit that lives only in the model's masks would not show on examples this short.
        config = objective.model.config.get_text_config()
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
        chunk = getattr(config, "attention_chunk_size", None)
        if (window and window < longest and window not in self.windows) or (chunk and chunk < longest):
            return "it limits attention through masks"
        last = slice(len(self.probe[0][0]) - 1, None)
        if self.change([0, 2], [1, 2], last) > 1e-5:
            return "packed examples would affect each other"
        if relative_error(self.expected, self.own) > _TOLERANCE[objective.dtype]:
            return "packed examples give other outputs than its own forward pass"
        return "its outputs depend on the length of the row" if self.depends_on_length() else None

    def fault(self) -> str | None:
        """Of a path that builds on packing. Judged token by token, since it may affect only a few."""
        try:
            got = self.hidden(self.chosen).float()
        except _REFUSALS as error:
            return f"it fails with {_refusal(error)}"
        errors = (got - self.expected).norm(dim=1) / self.expected.float().norm(dim=1).clamp(min=1e-30)
        is_close = errors.max() <= _TOKEN_SLACK * _TOLERANCE[self.objective.dtype]
        return (
            None
            if is_close and self.windows_seen() == self.windows
            else "the outputs differ from plain packing's"
        )


def _unpacked(comparison: _Comparison, fault: str | None, any_rank: Callable[[bool], bool]) -> str:
    """Falls back to padding, or to single examples. Returns the line that says so."""
    objective, name = comparison.objective, type(comparison.objective.model).__name__
    objective.switch(packed=False)
    if objective.may_tile_masks and any_rank(comparison.changes_with_tiled_masks()):
        objective.switch(tiles_masks=False)
    if any_rank(comparison.looks_ahead()):
        raise UserError(
            f"{name} is not a causal language model as configured: its outputs change with later tokens.",
            "Choose a decoder-only model that predicts the next token, such as OPT, Llama or Qwen.",
        )
    if objective.one_by_one:
        return f"{name} takes one example at a time, because {fault}."
    if any_rank(comparison.depends_on_length()):
        objective.one_by_one = True
        return f"{name} takes one example at a time, because padding would change its outputs."
    reason = fault or "another rank must"
    return (
        f"{name} takes the padded, length-sorted path, because {reason}. {advice_for_padded(objective.model)}"
    )


@torch.no_grad()
def choose_path(
    objective: Objective,
    run: Run,
    examples: Examples,
    longest: int,
    any_rank: Callable[[bool], bool] = bool,
    room: Room = Room(),
) -> list[str]:
    """Turn on each fast path that proves exact. Returns a line for each that does not.

    `run` computes a micro-batch's loss, through the engine where ZeRO-3 needs that. `longest` is the length
    of the longest example.
    """
    objective.eval()
    probe, name, notes = probe_examples(examples), type(objective.model).__name__, []
    objective.length_limits = [limit for limit in length_limits(objective.model.config) if limit < longest]
    if any_rank(not _check_router_loss(objective, run, probe)) and objective.router_loss:
        objective.router_loss, objective.one_by_one = replace(objective.router_loss, top_k=None), True
        comparison = _Comparison(objective, run, examples, room)
        return [_unpacked(comparison, "its router's loss has a formula of its own", any_rank)]
    fault = _head_fault(objective, run, _probe_batch(objective, probe, [0, 2]))
    objective.switch(chunked=not any_rank(fault is not None))
    if not objective.path.chunked:
        notes.append(f"{name} computes its own full logits, because {fault or 'another rank must'}.")
    comparison = _Comparison(objective, run, examples, room)
    objective.switch(tiles_mlps=not any_rank(comparison.changes_in_tiles()))
    fault = comparison.packing_fault(longest)
    if any_rank(fault is not None):
        return [*notes, _unpacked(comparison, fault, any_rank)]
    # The router's loss reads every row, and so does a second attention in the same block.
    may_skip_rows = not objective.router_loss and len(comparison.windows) == objective.blocks.count
    paths = {
        "fused_blocks": (
            any(fused.count for fused in objective.transformed.fused_blocks),
            "runs its own blocks",
        ),
        "shares_prefixes": (True, "computes shared prefixes once for each example"),
        "scored_last_block": (
            scores_few_tokens(examples) and may_skip_rows,
            "computes its last block for every token",
        ),
    }
    for path, (is_wanted, fallback) in paths.items():
        objective.switch(**{path: is_wanted})
        if is_wanted and any_rank((fault := comparison.fault()) is not None):
            objective.switch(**{path: False})
            notes.append(f"{name} {fallback}, because otherwise {fault or 'another rank fails'}.")
    return notes
