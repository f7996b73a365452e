"""bitsandbytes' 4-bit format, and checkpoints that are stored in it."""

import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from lora import is_linear
from utils.errors import UserError

BLOCK = 64  # elements that share one scale
STATE_KEY = ".quant_state.bitsandbytes__"  # in a file, after the weight's name


@cache
def bitsandbytes() -> Any:
    # On some CPUs the import fetches and runs an inference kernel from the Hub, which is of no use here.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise UserError(
            f"Weights in 4 bits need bitsandbytes, which cannot be imported: {error}",
            "Install it with `pip install bitsandbytes`.",
        ) from error
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    return functional


def _dequantize(
    codes: Tensor, scales: Tensor, shape: list[int], kind: str, block: int, dtype: torch.dtype
) -> Tensor:
    functional = bitsandbytes()
    state = functional.QuantState(scales, torch.Size(shape), blocksize=block, quant_type=kind, dtype=dtype)
    return functional.dequantize_4bit(codes.view(-1, 1), state).view(shape)


# Opaque to torch.compile, and dependent on the other operand. It would otherwise dequantize once, and keep
# the result for the backward pass.
@torch.library.custom_op("step1_qlora::dequantize", mutates_args=())
def _dequantize_op(
    codes: Tensor, scales: Tensor, like: Tensor, shape: list[int], kind: str, block: int, dtype: torch.dtype
) -> Tensor:
    return _dequantize(codes, scales, shape, kind, block, dtype).to(like.dtype)


_dequantize_op.register_fake(lambda codes, scales, like, shape, *_: like.new_empty(shape))


@dataclass(frozen=True)
class Format:
    shape: tuple[int, ...]
    dtype: torch.dtype  # to which the values are rounded
    kind: str = "nf4"
    block: int = BLOCK

    def values(self, codes: Tensor, scales: Tensor, like: Tensor | None = None) -> Tensor:
        """In the dtype of `like`, the tensor that they will be multiplied with."""
        form = list(self.shape), self.kind, self.block, self.dtype
        if like is not None and torch.compiler.is_compiling():
            return _dequantize_op(codes, scales, like, *form)
        return _dequantize(codes, scales, *form).to(self.dtype if like is None else like.dtype)


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # two to a byte
    scales: Tensor  # in fp32
    format: Format

    @classmethod
    def of(cls, matrix: Tensor) -> "Quantized":
        try:
            codes, state = bitsandbytes().quantize_4bit(
                matrix.contiguous(), blocksize=BLOCK, quant_type="nf4"
            )
        except RuntimeError as error:
            # It imports without its native library, and says so only at the first call.
            if "bitsandbytes" not in str(error):
                raise
            raise UserError(
                f"bitsandbytes cannot run on {matrix.device}: {' '.join(str(error).split())[:300]}",
                "`python -m bitsandbytes` shows more. Install a build for torch's CUDA version.",
            ) from error
        return cls.from_state(codes, state)

    @classmethod
    def from_state(cls, codes: Tensor, state: Any) -> "Quantized":
        scales = state.absmax
        if state.nested:  # the scales are quantized too
            scales = bitsandbytes().dequantize_blockwise(scales, state.state2) + state.offset
        form = Format(tuple(state.shape), state.dtype, state.quant_type, state.blocksize)
        return cls(codes.view(torch.uint8), scales.float(), form)

    @classmethod
    def from_file(cls, codes: Tensor, state: Mapping[str, Tensor]) -> "Quantized":
        return cls.from_state(codes, bitsandbytes().QuantState.from_dict(dict(state), codes.device))

    def values(self) -> Tensor:
        return self.format.values(self.codes, self.scales)


def described_by(state: Tensor) -> Tensor:
    """A meta tensor like the weight that has this entry under `STATE_KEY`."""
    fields = json.loads(state.numpy().tobytes())
    return torch.empty(fields["shape"], dtype=getattr(torch, fields["dtype"]), device="meta")


def quantization_of(config: Any) -> dict[str, Any]:
    """Empty for a model that is not quantized."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def is_in_4bit(config: Any) -> bool:
    stored = quantization_of(config)
    return bool(stored.get("load_in_4bit")) and stored.get("quant_method", "bitsandbytes") == "bitsandbytes"


def expected_layers(model: Any, config: Any) -> dict[str, None]:
    """The layers of a meta model that its checkpoint will have in 4 bits."""
    skipped = quantization_of(config).get("llm_int8_skip_modules")
    return {n: None for n, m in model.named_modules() if is_linear(m) and should_convert_module(n, skipped)}


def take_quantized(model: Any, needed_whole: set[str]) -> dict[str, Quantized]:
    """Puts plain layers in place of bitsandbytes' own, and returns their weights.

    Until it is placed, such a layer holds a NaN in its weight's shape. Those `needed_whole` get their values.
    """
    taken = {}
    for name, layer in list(model.named_modules()):
        if (state := getattr(getattr(layer, "weight", None), "quant_state", None)) is None:
            continue
        quantized, (outputs, inputs) = Quantized.from_state(layer.weight.data, state), state.shape
        if name in needed_whole or layer is model.get_output_embeddings():
            weight = quantized.values()
        else:
            weight, taken[name] = torch.tensor(torch.nan, dtype=state.dtype).expand(state.shape), quantized
        is_transposed = layer.source_cls is Conv1D
        with torch.device("meta"):
            plain = Conv1D(outputs, inputs) if is_transposed else nn.Linear(inputs, outputs)
        plain.weight = nn.Parameter(weight.T if is_transposed else weight)
        plain.bias = None if layer.bias is None else nn.Parameter(layer.bias.data)
        model.set_submodule(name, plain.train(layer.training))
    model.hf_quantizer = None
    return taken
