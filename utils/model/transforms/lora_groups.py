"""Runs adapted layers that read one input, such as the query, key and value, as one operation.

A step of few tokens is bound by the host, so each group's operands are prepared ahead, and those of all
groups are brought up to date together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lora import (
    BaseWeight,
    LinearLayer_LoRA,
    LoraOperands,
    WeightStorage,
    lora_backward,
    lora_forward,
    lora_linears,
    operand,
)
from utils.cpu.heap import drop_file_pages
from utils.cpu.prepack import PrepackedStorage
from utils.model.blocks import find_blocks
from utils.model.transforms.base import Placement, Transform

_FAMILIES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Up to this sum of ranks, a matmul by their block-diagonal B is bound by memory, and so its zeros are free.
# A CPU reaches that sum sooner, and in fp32 at once.
_MOST_FUSED_RANK = {"cpu": 48, "cuda": 96}


class _Prepared(torch.autograd.Function):
    """The parameters are inputs only so that autograd hands them their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "LoraGroup", *parameters: Tensor) -> tuple[Tensor, ...]:
        assert group.operands
        hidden, outputs = lora_forward(x, x, group.operands)
        ctx.group = group
        ctx.save_for_backward(x, hidden)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, (x, hidden) = ctx.group, ctx.saved_tensors
        found = lora_backward(grads, x, hidden, group.operands, ctx.needs_input_grad[0])
        return found.x, None, *group.per_parameter(found.lora_a, found.lora_bs, found.biases)


class LoraGroup:
    def __init__(self, layers: Sequence[LinearLayer_LoRA]) -> None:
        self.layers, self.widths = layers, [layer.out_features for layer in layers]
        self.operands: LoraOperands | None = None
        self.fused = False  # into one weight, and one block-diagonal B
        self._rank = layers[0].adapter_parameters()[0].shape[1]
        self._columns = [slice(*ends) for ends in pairwise(accumulate([0, *self.widths]))]
        self._trains_biases = any(layer.bias is not None and layer.bias.requires_grad for layer in layers)
        self._waiting: dict[LinearLayer_LoRA, tuple[Tensor, Tensor]] = {}  # input and output
        self.parameters: list[Tensor] = [
            layer.adapter_parameters()[side] for side in (0, 1) for layer in layers
        ]
        self.parameters += [layer.bias for layer in layers if layer.bias is not None]

    def per_parameter(self, lora_a: Tensor, lora_bs: Sequence[Tensor], biases: Sequence[Any]) -> list[Any]:
        """Views of the group's tensors, or of their gradients, in the order of `parameters`."""
        if self.fused:
            lora_bs = [
                rows[:, at] for rows, at in zip(lora_bs[0].split(self._rank), self._columns, strict=True)
            ]
            biases = [None if biases[0] is None else biases[0][at] for at in self._columns]
        present = (bias for bias, layer in zip(biases, self.layers, strict=True) if layer.bias is not None)
        return [*(lora_a.split(self._rank, dim=1) if len(self.layers) > 1 else [lora_a]), *lora_bs, *present]

    def prepare(self, placement: Placement) -> list[Tensor]:
        """Makes the operands, and returns the views of them that the parameters are to be copied to."""
        layers, first = self.layers, self.layers[0]
        is_dense = all(
            type(layer.storage) is WeightStorage and not layer.storage.fan_in_fan_out for layer in layers
        )
        is_fast = placement.dtype.itemsize == 2 or placement.device.type == "cuda"
        is_low_rank = len(layers) * self._rank <= _MOST_FUSED_RANK[placement.device.type]
        self.fused = len(layers) > 1 and is_dense and is_fast and is_low_rank

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=placement.dtype, device=placement.device)

        if self.fused:
            bases: list[Any] = [_fuse_weights(layers, placement)]
            shapes = [
                (len(layers) * self._rank, sum(self.widths), any(layer.bias is not None for layer in layers))
            ]
        else:
            bases, shapes = list(layers), [(self._rank, x.out_features, x.bias is not None) for x in layers]
        self.operands = LoraOperands(
            bases,
            zeros(first.in_features, len(layers) * self._rank),
            [zeros(rank, outputs) for rank, outputs, _ in shapes],
            [zeros(outputs) if has_bias else None for _, outputs, has_bias in shapes],
            first.lora_scaling,
            self._trains_biases,
        )
        return self.per_parameter(self.operands.lora_a, self.operands.lora_bs, self.operands.biases)

    def parts(self, x: Tensor) -> Sequence[Tensor]:
        """The layers' outputs, side by side in one tensor if they are fused."""
        if self.operands is None:
            return lora_linears(self.layers, x)
        rows = operand(x, self.operands.lora_a.dtype)
        if x.dim() == 2:
            return _Prepared.apply(rows, self, *self.parameters)
        outputs = _Prepared.apply(rows.view(-1, x.shape[-1]), self, *self.parameters)
        return [output.view(*x.shape[:-1], output.shape[1]) for output in outputs]

    def output_of(self, layer: LinearLayer_LoRA, x: Tensor) -> Tensor:
        """The first layer to be called computes for all. The others collect, if their input is the same."""
        if len(self.layers) == 1:
            return self.parts(x)[0]
        if layer not in self._waiting or self._waiting[layer][0] is not x:
            parts = self.parts(x)
            # With a plain split, autograd would refuse a model that clamps these in place, as OLMo does.
            outputs = parts[0].unsafe_split_with_sizes(self.widths, dim=-1) if len(parts) == 1 else parts
            self._waiting = {member: (x, out) for member, out in zip(self.layers, outputs, strict=True)}
        return self._waiting.pop(layer)[1]


def _fuse_weights(layers: Sequence[LinearLayer_LoRA], placement: Placement) -> BaseWeight:
    stored = [layer.weight.data for layer in layers]
    weight = torch.cat([matrix.to(placement.device).to(placement.dtype) for matrix in stored])
    for matrix in stored:
        drop_file_pages(matrix)
    if placement.prepack:
        storage = PrepackedStorage(weight, placement.dtype, fan_in_fan_out=False, backward=placement.backward)
        return BaseWeight(torch.empty(0), storage)
    for layer, rows in zip(layers, weight.split([len(matrix) for matrix in stored]), strict=True):
        layer.weight.data = rows
    return BaseWeight(weight, WeightStorage())


@dataclass(frozen=True)
class _Member:
    """Its bound method replaces a layer's. torch.compile would compile a closure anew for each block."""

    layer: LinearLayer_LoRA
    group: LoraGroup

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return LinearLayer_LoRA.forward(self.layer, input)
        return self.group.output_of(self.layer, input)


def _siblings(model: nn.Module) -> Iterator[list[LinearLayer_LoRA]]:
    # The last block computes queries for fewer positions than keys.
    last_block = set(find_blocks(model)[1][-1].modules())
    for module in model.modules():
        # With dropout, each layer needs a mask of its own.
        free = {
            n: m for n, m in module.named_children() if type(m) is LinearLayer_LoRA and not m.lora_dropout.p
        }
        for family in _FAMILIES:
            names = [
                name for name in family if name in free and not (name == "q_proj" and module in last_block)
            ]
            if len({free[name].in_features for name in names}) == 1:
                yield [free.pop(name) for name in names]
        yield from ([layer] for layer in free.values())


class GroupLoraLayers(Transform):
    def __init__(self) -> None:
        self.groups: list[LoraGroup] = []
        # Copies and their parameters, by kind: a GPU copies a list at once only if it is dense and alike.
        self._copies: dict[tuple[bool, bool], tuple[list[Tensor], list[Tensor]]] = {}
        self.replay_copies: Callable[[], None] | None = None  # a CUDA graph of them

    def apply(self, model: Any) -> None:
        self.groups = [LoraGroup(layers) for layers in _siblings(model)]
        for group in self.groups:
            for layer in group.layers:
                layer.forward = _Member(layer, group).forward  # type: ignore[method-assign]

    def place(self, placement: Placement) -> list[nn.Parameter]:
        if placement.partition:  # ZeRO-3 has a block's parameters only while that block runs
            return []
        for group in self.groups:
            for copy, parameter in zip(group.prepare(placement), group.parameters, strict=True):
                copies, parameters = self._copies.setdefault(
                    (copy.is_contiguous(), parameter.requires_grad), ([], [])
                )
                copies.append(copy)
                parameters.append(parameter)
        return [layer.weight for layer in self.fused_layers]

    @property
    def fused_layers(self) -> list[LinearLayer_LoRA]:
        return [layer for group in self.groups if group.fused for layer in group.layers]

    def before_forward(self) -> None:
        (self.replay_copies or self.copy_parameters)()

    def copy_parameters(self) -> None:
        with torch.no_grad():
            for copies, parameters in self._copies.values():
                torch._foreach_copy_(copies, parameters)

    def release(self) -> None:
        self._copies = {}
        for group in self.groups:
            group.operands = None
