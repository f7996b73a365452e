"""Replays the blocks' two passes as CUDA graphs, where the host would take longer than the GPU.

The model calls its blocks one by one. All but the last only note the call and hand their input on, and the
last first replays them together. A row is filled up to one of a few sizes, which depends on its length
alone, so a resumed run rounds as an uninterrupted one does.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from utils.errors import first_line
from utils.model.attention.block_sparse import Tables, make_tables
from utils.model.attention.layout import Packing
from utils.model.blocks import find_blocks
from utils.model.transforms.base import Transform
from utils.model.transforms.lora_groups import GroupLoraLayers, LoraGroup

log = logging.getLogger(__name__)

_LEAST_MULTIPLE = 256
_SIZES_AN_OCTAVE = 8
_MOST_ERROR = 0.01


def filled_size(tokens: int) -> int:
    multiple = max(_LEAST_MULTIPLE, 2 ** (tokens.bit_length() - 1) // _SIZES_AN_OCTAVE)
    return tokens + -tokens % multiple


class _Call(NamedTuple):
    forward: Callable[..., Tensor]
    keywords: dict[str, Any]

    @property
    def rotary(self) -> Sequence[Tensor]:
        return self.keywords.get("position_embeddings", ())


def _rotary_tables(calls: Sequence[_Call]) -> list[Tensor]:
    return list({id(table): table for call in calls for table in call.rotary}.values())


class _AnyRow(Packing):
    """Stands for every row of a size, of which the kernels may know only what the tables say."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(np.zeros(tables.keys, dtype=np.int64), tables.values.device)
        self.fused_blocks, self.needs_gathering, self.cache = True, True, {Tables: tables}

    def _branches(self) -> Any:
        raise NotImplementedError("its attention is not our kernel's")


class Recorder:
    """Graphs that never run at once, and so share their memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """On a stream that can be recorded, and leaving dropout's generator as it is."""
        own = torch.cuda.current_stream()
        self._stream.wait_stream(own)
        try:
            with torch.cuda.stream(self._stream), torch.random.fork_rng([own.device]):
                yield
        finally:
            own.wait_stream(self._stream)

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Relaxed, since NCCL's threads go on, and a kernel may still have to be loaded.
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        try:
            function()
        finally:
            graph.capture_end()
        return graph.replay


class _Trainable:
    """The blocks' parameters that train, and one buffer for all their gradients."""

    def __init__(self, blocks: nn.Module, groups: Sequence[LoraGroup]) -> None:
        self._blocks, self._groups = blocks, groups
        self.parameters = [parameter for parameter in blocks.parameters() if parameter.requires_grad]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.gradients = self.parameters[0].new_empty(sum(self.sizes))

    def _exchange(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        others = dict(zip(map(id, old), new, strict=True))
        for module in self._blocks.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, others.get(id(parameter), parameter))
        for group in self._groups:
            group.parameters = [others.get(id(parameter), parameter) for parameter in group.parameters]

    @contextmanager
    def aliased(self) -> Iterator[Sequence[Tensor]]:
        """Autograd may tie the parameters themselves to the default stream, which no graph can wait for."""
        self._exchange(self.parameters, aliases := [nn.Parameter(p.detach()) for p in self.parameters])
        try:
            yield aliases
        finally:
            self._exchange(aliases, self.parameters)


class _Passes:
    """For rows of one size. A graph reads and writes fixed addresses, which are this one's tensors."""

    def __init__(self, x: Tensor, calls: Sequence[_Call], trainable: _Trainable) -> None:
        size, rotary = filled_size(x.shape[1]), _rotary_tables(calls)
        self.x, self.out, self.d_out, self.d_x, *self._rotary = (
            like.new_zeros(1, size, like.shape[2]) for like in [x] * 4 + rotary
        )
        own = dict(zip(map(id, rotary), self._rotary, strict=True))
        self._blocks = [(call.forward, [own[id(table)] for table in call.rotary]) for call in calls]
        layout = Tables(torch.empty(0), size, size)
        self._tables = replace(layout, values=x.new_zeros(sum(layout.sizes), dtype=torch.int32))
        self.trainable, self._needs_x = trainable, x.requires_grad
        self.windows: list[int] = []
        self.forward, self.backward = self._forward, self._backward

    @torch.no_grad()
    def load(self, x: Tensor, calls: Sequence[_Call], packing: Packing) -> None:
        """Each token of filling is an example of its own."""
        tokens = x.shape[1]
        for target, source in zip([self.x, *self._rotary], [x, *_rotary_tables(calls)], strict=True):
            target[:, :tokens] = source
        self.x[:, tokens:] = 1  # a norm's gradient is huge at zero
        filled = Packing(np.pad(packing.positions, (0, self._tables.keys - tokens)), packing.device)
        values = make_tables(filled).values
        self._tables.values[: len(values)] = values

    def _forward(self) -> None:
        packing, x = _AnyRow(self._tables), self.x.detach().requires_grad_(self._needs_x)
        out = x
        torch.clear_autocast_cache()  # a cast that it had kept would be missing from the graph
        with torch.enable_grad(), self.trainable.aliased() as parameters:
            for forward, rotary in self._blocks:
                out = forward(out, packing=packing, position_embeddings=rotary)
        self.out.copy_(out.detach())
        self._ends = [out, *parameters, *[x] * self._needs_x]
        self.windows = [window for window in packing.windows_seen if window]

    def _backward(self) -> None:
        (out, *inputs), self._ends = self._ends, []
        with torch.autocast(out.device.type, enabled=False):
            found = torch.autograd.grad(out, inputs, self.d_out, materialize_grads=True)
            parts = [part.flatten() for part in found[: len(self.trainable.sizes)]]
            torch.cat(parts, out=self.trainable.gradients)
        if self._needs_x:
            self.d_x.copy_(found[-1])

    def _results(self, recorder: Recorder) -> list[Tensor]:
        with recorder.aside():
            self.d_out.normal_(std=1e-3)
            self.forward()
            self.backward()
        written = self.out, self.d_x, self.trainable.gradients
        results = [tensor.nan_to_num().float() for tensor in written]
        for tensor in written:
            tensor.zero_()
        return results

    def record(self, recorder: Recorder) -> None:
        """The check also lets the libraries set themselves up, which they cannot while being recorded."""
        expected = self._results(recorder)
        with recorder.aside():
            self.forward, self.backward = recorder.record(self._forward), recorder.record(self._backward)
        for got, want in zip(self._results(recorder), expected, strict=True):
            if not (got - want).norm() <= _MOST_ERROR * want.norm():
                raise RuntimeError("they give other results")


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.passes = passes
        passes.forward()
        return passes.out[:, : x.shape[1]].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        passes, trainable, tokens = ctx.passes, ctx.passes.trainable, grad.shape[1]
        passes.d_out[:, :tokens], passes.d_out[:, tokens:] = grad, 0
        passes.backward()
        parts = trainable.gradients.clone().split(trainable.sizes)
        d_x = passes.d_x[:, :tokens].clone() if ctx.needs_input_grad[1] else None
        return None, d_x, *(part.view(p.shape) for part, p in zip(parts, trainable.parameters, strict=True))


class GraphedBlocks(Transform):
    """For fused blocks that keep their activations, with fp32 parameters that stay where they are."""

    def __init__(self, lora_groups: GroupLoraLayers) -> None:
        self._lora_groups, self.replays = lora_groups, 0
        self.release()

    def apply(self, model: Any) -> None:
        *self._blocks, last = find_blocks(model)[1]
        if not getattr(model.config, "layerdrop", 0):
            for index, block in enumerate(self._blocks):
                block.forward = partial(self._note, index, block.forward)
            last.forward = partial(self._last, last.forward)

    def release(self) -> None:
        self._most_tokens, self._calls, self._passes = 0, list[_Call](), dict[int, _Passes]()
        self._shared: tuple[Recorder, _Trainable] | None = None
        self._lora_groups.replay_copies = None

    def start(self, most_tokens: int) -> None:
        """Rows of up to that many tokens are replayed from now on."""
        blocks = nn.ModuleList(self._blocks)
        if any(parameter.requires_grad for parameter in blocks.parameters()):
            self._most_tokens = most_tokens
            self._shared = Recorder(), _Trainable(blocks, self._lora_groups.groups)

    def _serves(self, packing: Packing | None) -> bool:
        if packing is None or not (packing.fused_blocks and torch.is_grad_enabled()):
            return False
        return len(packing.positions) <= self._most_tokens

    def _note(self, index: int, forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        if not self._serves(keywords.get("packing")):
            return forward(*arguments, **keywords)
        self._calls[index:] = [_Call(forward, keywords)]
        return arguments[0]

    def _last(self, forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        if not self._serves(packing := keywords.get("packing")):
            return forward(*arguments, **keywords)
        (x,), calls, self._calls = arguments, self._calls, []
        passes = self._loaded(x, calls, keywords["packing"])
        # The graphs were recorded as if no window were reached.
        if passes and packing and all(window >= packing.longest for window in passes.windows):
            self.replays += 1
            x = _Replay.apply(passes, x, *passes.trainable.parameters)
        else:
            for call in calls:
                x = call.forward(x, **call.keywords)
        return forward(x, **keywords)

    def _loaded(self, x: Tensor, calls: Sequence[_Call], packing: Packing) -> _Passes | None:
        assert self._shared
        (recorder, trainable), size = self._shared, filled_size(x.shape[1])
        passes = self._passes.get(size) or _Passes(x, calls, trainable)
        passes.load(x, calls, packing)
        if size not in self._passes:
            try:
                passes.record(recorder)
                if self._lora_groups.groups and not self._passes:
                    with recorder.aside():
                        self._lora_groups.replay_copies = recorder.record(self._lora_groups.copy_parameters)
            except Exception as error:  # too little memory, or a layer that cannot be recorded
                log.info("Not using CUDA graphs: %s", first_line(error))
                self.release()
                return None
            self._passes[size] = passes
        return passes
