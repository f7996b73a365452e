"""The figures that a model's memory and speed follow from, read off its meta model."""

from typing import Any

from torch import nn

from lora import LinearLayer_LoRA, lora_layers
from utils.machine.memory_plan import ModelSize
from utils.machine.report import MatmulShape
from utils.model.blocks import find_blocks
from utils.model.experts.stack import ExpertStack
from utils.model.transforms.fast_layers import StoredLayer
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.quantize import dequantized_at_once

_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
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


def _active_experts(block: nn.Module, config: Any) -> int:
    """How many a token is routed to."""
    found = (getattr(holder, key, None) for holder in (config, *block.modules()) for key in _ACTIVE_EXPERTS)
    return next((count for count in found if isinstance(count, int)), 2)


def _expert_values(stacks: list[ExpertStack], active: int, rank: int) -> tuple[int, int]:
    """For each token: what a layer's experts keep for the backward pass, and what they hold for a moment."""
    if not stacks:
        return 0, 0
    up, down = stacks[:2]
    # The up projection's output, the gate's before and after weighting, and the steps of an unusual gate.
    kept = up.out_features + down.in_features * (2 if up.bias is None else 7)
    kept += sum(rank for stack in (up, down) if stack.adapters)
    return active * kept + up.experts * 4, active * 2 * (up.in_features + up.out_features)


def measure(transformed: TransformedModel, rank: int) -> ModelSize:
    model = transformed.model
    config = model.config.get_text_config()
    blocks = find_blocks(model)[1]
    # The largest, in a model that mixes kinds of block.
    block = max(reversed(blocks), key=lambda block: sum(p.numel() for p in block.parameters()))
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    stacks, inside = transformed.experts.stacks.values(), set(block.modules())
    of_block = [stack for stack in stacks if stack.module in inside]
    kept_by_experts, passing = _expert_values(of_block, _active_experts(block, config), rank)
    matrices = _matrices(block)
    inner = max((inputs for inputs, _, _ in matrices), default=4 * hidden)
    gated = any("gate" in name for name, _ in block.named_modules())
    relu = any(isinstance(module, nn.ReLU) for module in block.modules())
    norms = sum("Norm" in type(module).__name__ for module in block.children())
    projections = max(3 * hidden // 2, sum(out for _, out, _ in matrices) - 2 * hidden - inner * (1 + gated))
    fused_gate = any(fused.count for fused in transformed.fused_blocks)
    # Each norm's input, the inputs of attention and of the feed-forward layers, attention's operands and
    # output, the feed-forward layers' inner values (ReLU keeps only its output), and the adapters' own.
    values = (norms + 3) * hidden + projections + inner * (4 - fused_gate if gated else 1 if relu else 2)
    values += rank * len(lora_layers(block)) + kept_by_experts
    # Dropout gives an adapter its own copy of the input, and a mask.
    dropped = sum(layer.in_features for layer in lora_layers(block).values() if layer.lora_dropout.p)
    values += 3 * dropped // 2
    rates = {
        name: rate for name, rate in config.to_dict().items() if "drop" in name and isinstance(rate, float)
    }
    head = model.get_output_embeddings()
    parameters, quantize = list(model.parameters()), transformed.quantize
    return ModelSize(
        frozen=sum(p.numel() for p in parameters if not p.requires_grad),
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        largest_parameter=max(p.numel() for p in parameters),
        blocks=len(blocks),
        block_parameters=sum(p.numel() for p in block.parameters()),
        hidden=hidden,
        inner=inner,
        heads=heads,
        values_per_block=values,
        dropout=bool(dropped) or any(rate for name, rate in rates.items() if "att" not in name),
        attention_dropout=any(rate for name, rate in rates.items() if "att" in name),
        # Without transformers' attention interface, the model keeps its attention weights.
        own_attention=not model.is_backend_compatible()
        or bool(getattr(config, "attn_logit_softcapping", None))
        or any(name.endswith(".sinks") for name, _ in block.named_parameters()),
        vocabulary=len(head.weight),
        head_parameters=head.weight.numel(),
        head_trains=head.weight.requires_grad,
        frozen_in_4bit=_elements([*quantize.layers.values(), *quantize.stacks.values()]),
        frozen_in_blocks=_elements([*transformed.prepack.layers, *transformed.prepack.stacks]),
        dequantized_experts=max(map(dequantized_at_once, quantize.stacks.values()), default=0),
        expert_adapters=sum(factor.numel() for stack in stacks for factor in stack.factors),
        passing_in_experts=passing,
        experts_per_active=of_block[0].experts // _active_experts(block, config) if of_block else 1,
    )
