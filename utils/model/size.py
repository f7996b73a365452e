"""The sizes of a model's weights and matmuls, read off its meta model."""

from typing import Any

from torch import nn

from lora import LinearLayer_LoRA
from utils.machine.memory_plan import ModelSize
from utils.machine.report import MatmulShape
from utils.model.blocks import find_blocks
from utils.model.experts.stack import ExpertStack
from utils.model.tensor_names import converts_in_loading
from utils.model.transforms.fast_layers import StoredLayer
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.quantize import dequantized_at_once

_PROBE_ROWS = 8192  # DeepSpeed-Chat's 16 examples of 512 tokens


def _matrices(module: nn.Module) -> list[tuple[int, int, Any]]:
    """Inputs, outputs and the layer, for each linear layer."""
    layers: list[Any] = list(module.modules())
    linear = (layer for layer in layers if isinstance(layer, nn.Linear | StoredLayer))
    return [(layer.in_features, layer.out_features, layer) for layer in linear]


def matmul_shapes(model: nn.Module, rank: int) -> tuple[MatmulShape, ...]:
    matmuls = []
    for inputs, outputs, layer in _matrices(model):
        # A head only ever sees a chunk of the rows.
        rows = min(_PROBE_ROWS, max(256, 2**25 // outputs // 256 * 256))
        matmuls.append(MatmulShape(rows, inputs, outputs, layer.bias is not None))
        if isinstance(layer, LinearLayer_LoRA):
            matmuls += [
                MatmulShape(rows, inputs, rank, False),
                MatmulShape(rows, rank, outputs, layer.bias is not None),
            ]
    return tuple(dict.fromkeys(matmuls))


def _elements(layers: list[StoredLayer | ExpertStack]) -> int:
    return sum(layer.weight.numel() for layer in layers)


def measure(transformed: TransformedModel) -> ModelSize:
    model, quantize = transformed.model, transformed.quantize
    blocks, head, parameters = find_blocks(model)[1], model.get_output_embeddings(), list(model.parameters())
    stacks: list[Any] = list(transformed.experts.stacks.values())
    table = transformed.host_embeddings.table
    return ModelSize(
        frozen=sum(p.numel() for p in parameters if not p.requires_grad),
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        largest_parameter=max(p.numel() for p in parameters),
        blocks=len(blocks),
        block_parameters=max(sum(p.numel() for p in block.parameters()) for block in blocks),
        largest_matrix=max((inputs * outputs for inputs, outputs, _ in _matrices(blocks)), default=0),
        vocabulary=len(head.weight),
        head_parameters=head.weight.numel(),
        head_trains=head.weight.requires_grad,
        hidden=head.weight.shape[1],
        frozen_embeddings=table.weight.numel() if table else 0,
        frozen_in_4bit=_elements([*quantize.layers.values(), *quantize.stacks.values()]),
        frozen_in_8bit=_elements(list(transformed.eight_bit.layers.values())),
        frozen_in_blocks=_elements([*transformed.prepack.layers, *transformed.prepack.stacks]),
        largest_experts=max((stack.weight.numel() for stack in stacks), default=0),
        fused_in_loading=_elements(stacks) if stacks and converts_in_loading(model) else 0,
        dequantized_experts=max(map(dequantized_at_once, quantize.stacks.values()), default=0),
        expert_adapters=sum(factor.numel() for stack in stacks for factor in stack.factors),
    )
