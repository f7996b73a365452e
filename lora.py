"""LoRA for linear layers. Stands alone, and replaces the file of this name in DeepSpeed-Chat.

First come the layer and DeepSpeed-Chat's functions, then how a base weight is stored, then the arithmetic.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


class LinearLayer_LoRA(nn.Module):
    """x @ weight.T + bias + lora_scaling * dropout(x) @ lora_a @ lora_b, with the weight frozen.

    The names of the arguments and parameters are DeepSpeed-Chat's, its misspelling too: `lora_right_weight`
    is A, of shape [in, rank], and `lora_left_weight` is B, of shape [rank, out].
    """

    def __init__(
        self,
        weight: Tensor,
        lora_dim: int = 0,
        lora_scaling: float = 1,
        lora_droppout: float = 0,
        bias: Tensor | None = None,
        *,
        fan_in_fan_out: bool = False,
        layer_name: str = "LinearLayer_LoRA",
    ) -> None:
        super().__init__()
        if lora_dim <= 0:
            raise ValueError(f"LoRA needs a rank of at least 1, but lora_dim is {lora_dim}.")
        shape = full_shape(weight)
        if len(shape) != 2:
            raise OperandError(f"Layer {layer_name}: the weight must be a matrix, not {list(shape)}.")
        self.in_features, self.out_features = shape if fan_in_fan_out else shape[::-1]
        self.storage, self.layer_name = WeightStorage(fan_in_fan_out), layer_name
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        self.weight.requires_grad_(False)
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        # Drawn on the CPU, so that a seed gives the same adapters on every device.
        lora_a = torch.empty(self.in_features, lora_dim, device="meta" if weight.is_meta else "cpu")
        lora_a.uniform_(-1 / math.sqrt(lora_dim), 1 / math.sqrt(lora_dim))
        self.lora_right_weight = nn.Parameter(lora_a.to(weight.device))
        self.lora_left_weight = nn.Parameter(torch.zeros(lora_dim, self.out_features, device=weight.device))
        self.lora_scaling = lora_scaling / lora_dim
        self.lora_dropout = nn.Dropout(lora_droppout)
        self._unfused_weight: Tensor | None = None

    @property
    def fuse_lora(self) -> bool:
        return self._unfused_weight is not None

    def adapter_parameters(self) -> tuple[nn.Parameter, nn.Parameter]:
        """A and B."""
        return self.lora_right_weight, self.lora_left_weight

    def forward(self, input: Tensor) -> Tensor:
        if self.fuse_lora:
            return base_linear(self, input, self.storage)
        return lora_linears([self], input)[0]

    @torch.no_grad()
    def merged_weight(self, base: Tensor | None = None) -> Tensor:
        """The weight, or `base` in its place, with the adapter added. In fp32."""
        weight = (self.storage.values(self.weight) if base is None else base).to(torch.float32, copy=True)
        if self.fuse_lora:
            return weight
        lora_a, lora_b = (factor.to(weight) for factor in self.adapter_parameters())
        factors = (lora_a, lora_b) if self.storage.fan_in_fan_out else (lora_b.T, lora_a.T)
        return weight.addmm_(*factors, alpha=self.lora_scaling)

    def fuse_lora_weight(self) -> None:
        if not self.fuse_lora:
            merged = self.merged_weight()
            # Subtracting the adapter again would not undo 16-bit rounding.
            self._unfused_weight = self.weight.detach().to("cpu", copy=True)
            self.weight.data.copy_(merged)

    def unfuse_lora_weight(self) -> None:
        if self._unfused_weight is not None:
            self.weight.data.copy_(self._unfused_weight)
            self._unfused_weight = None

    def extra_repr(self) -> str:
        rank = full_shape(self.lora_right_weight)[1]
        return f"in_features={self.in_features}, out_features={self.out_features}, rank={rank}"


def convert_linear_layer_to_lora(
    model: Model,
    part_module_name: str | Sequence[str],
    lora_dim: int = 0,
    lora_scaling: float = 1,
    lora_droppout: float = 0,
) -> Model:
    """Wrap the linear layers whose names contain `part_module_name`, or any of several."""
    parts = [part_module_name] if isinstance(part_module_name, str) else list(part_module_name)
    layers = wrappable_layers(model)
    chosen = [name for name in layers if any(part in name for part in parts)]
    if unmatched := [part for part in parts if not any(part in name for name in chosen)]:
        raise ValueError(
            f"No linear layer with a weight of its own has {unmatched[0]!r} in its name. "
            f"Such layers here: {', '.join(list(layers)[:7]) or 'none'}{', ...' if len(layers) > 7 else ''}"
        )
    return wrap_layers(model, chosen, lora_dim, lora_scaling, lora_droppout)


def wrap_layers(
    model: Model, names: Iterable[str], lora_dim: int, lora_scaling: float = 1, lora_droppout: float = 0
) -> Model:
    """Wrap the linear layers of exactly these names."""
    for name in names:
        old: Any = model.get_submodule(name)
        new = LinearLayer_LoRA(
            old.weight,
            lora_dim,
            lora_scaling,
            lora_droppout,
            old.bias,
            fan_in_fan_out=is_conv1d(old),
            layer_name=name,
        )
        model.set_submodule(name, new.train(old.training))
    return model


def convert_lora_to_linear_layer(model: Model) -> Model:
    """Merge each adapter into its weight, keeping the weight's dtype, and put a plain layer back."""
    for name, layer in lora_layers(model).items():
        with gathered(layer.parameters(), modify=True):
            layer.weight.data.copy_(layer.merged_weight())
        with torch.device("meta"):
            if layer.storage.fan_in_fan_out:
                from transformers.pytorch_utils import Conv1D

                plain = Conv1D(layer.out_features, layer.in_features)
            else:
                plain = nn.Linear(layer.in_features, layer.out_features)
        plain.weight, plain.bias = layer.weight, layer.bias
        model.set_submodule(name, plain.train(layer.training))
    return model


def only_optimize_lora_parameters(model: Model, force_optimize_params: Sequence[str] = ()) -> Model:
    """Freeze everything but the adapters and the parameters named in `force_optimize_params`."""
    adapters = set(map(id, lora_parameters(model)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(id(parameter) in adapters or name in force_optimize_params)
    return model


def make_model_gradient_checkpointing_compatible(model: Model) -> Model:
    """Reentrant checkpointing gives no gradients inside a block whose inputs need none."""
    # DeepSpeed-Chat's reward model has no embeddings of its own, and holds the model that does.
    owners: Any = (module for module in model.modules() if hasattr(module, "get_input_embeddings"))
    if (owner := next(owners, None)) is not None:
        owner.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_(True))
    return model


def lora_layers(model: nn.Module) -> dict[str, LinearLayer_LoRA]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LinearLayer_LoRA)}


def lora_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for layer in lora_layers(model).values() for parameter in layer.adapter_parameters()]


def wrappable_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers that share no weight. Merging into a tied head would change the embeddings too."""
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {name: m for name, m in model.named_modules() if is_linear(m) and owners[id(m.weight)] == 1}


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]. Matched by name, so as not to import transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    """Whether the module computes x @ weight.T + bias and nothing else, which a subclass may not."""
    if not isinstance(module, nn.Linear):
        return is_conv1d(module)
    return type(module).forward is nn.Linear.forward or _acts_as_linear(module)


def _acts_as_linear(module: nn.Linear) -> bool:
    """Tried on a small twin, in fp64 so that a cast shows too."""
    if not module.weight.is_floating_point() or {*dict(module.named_parameters())} - {"weight", "bias"}:
        return False
    values = torch.arange(96, dtype=torch.float64, device="cpu").sin().view(12, 8)
    x, weight, bias = 100 * values[:3], values[3:11], None if module.bias is None else values[11]
    twin = copy.copy(module)
    vars(twin).update(weight=weight, bias=bias)
    try:
        output = type(module).forward(twin, x)
        return output.shape == x.shape and torch.allclose(output, nn.functional.linear(x, weight, bias))
    except Exception:  # it needs other arguments or shapes, or returns something else
        return False


# How a base weight is stored.


class LowRank(NamedTuple):
    """left @ right + bias, still to be computed, which a kernel may do without writing it."""

    left: Tensor
    right: Tensor
    bias: Tensor | None = None


Start = Tensor | LowRank | None  # what a matmul adds to


class WeightStorage:
    """A plain matrix. A subclass keeps it in another form, such as 4 bits, under the same adapter code."""

    def __init__(self, fan_in_fan_out: bool = False) -> None:
        self.fan_in_fan_out = fan_in_fan_out  # [in, out], as in GPT-2

    def describe(self, weight: Tensor) -> tuple[int, int, torch.dtype]:
        """The inputs, the outputs, and the dtype that matmuls have without autocast."""
        rows, columns = full_shape(weight)
        return (rows, columns, weight.dtype) if self.fan_in_fan_out else (columns, rows, weight.dtype)

    def values(self, weight: Tensor) -> Tensor:
        """The matrix as a plain layer would hold it."""
        return weight

    def addmm(self, start: Start, x: Tensor, weight: Tensor, backward: bool, beta: float = 1) -> Tensor:
        """beta * start + x times the weight, from inputs to outputs or else `backward`. See `addmm_`."""
        matrix = operand(weight, x.dtype)
        return addmm_(start, x, matrix if self.fan_in_fan_out != backward else matrix.T, beta)


def full_shape(parameter: Tensor) -> torch.Size:
    """The shape of a parameter, even while ZeRO-3 has it partitioned."""
    return getattr(parameter, "ds_shape", parameter.shape)


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def gathered(parameters: Iterable[Tensor], modify: bool = False) -> AbstractContextManager[Any]:
    """Make ZeRO-3 parameters whole inside the block. Every rank must enter it."""
    partitioned = [parameter for parameter in parameters if is_partitioned(parameter)]
    if not partitioned:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=0 if modify else None)


# The layer's forward and backward passes.


class OperandError(ValueError):
    """A layer was given operands that no conversion can make consistent."""


def base_linear(layer: Any, x: Tensor, storage: WeightStorage) -> Tensor:
    """The layer's weight and bias alone, with the same checks and conversions as with an adapter."""
    rows = _checked_rows(layer, x, (layer.weight, layer.bias, None, None), storage)
    out = _Linear.apply(rows, layer.weight, layer.bias, storage)
    return out.view(*x.shape[:-1], out.shape[-1])


def lora_linears(layers: Sequence[LinearLayer_LoRA], x: Tensor) -> list[Tensor]:
    """Each layer's output for one input, which they read, and whose gradient they write, together.

    The layers must agree in rank, scaling and dropout.
    """
    first, parameters = layers[0], []
    for layer in layers:
        own = [layer.weight, layer.bias, *layer.adapter_parameters()]
        rows = _checked_rows(layer, x, own, layer.storage)
        parameters += own
    dropped = nn.functional.dropout(rows, rate) if (rate := first.lora_dropout.p * first.training) else None
    storages = [layer.storage for layer in layers]
    outputs = _LoraLinears.apply(rows, dropped, first.lora_scaling, storages, *parameters)
    return [out.view(*x.shape[:-1], out.shape[-1]) for out in outputs]


def _find_fault(x: Tensor, parameters: Sequence[Any], storage: WeightStorage) -> str | None:
    weight, bias, lora_a, lora_b = parameters
    if weight.dim() != 2:
        return "its weight is not a matrix (under ZeRO-3, call the model through its engine)"
    inputs, outputs, dtype = storage.describe(weight)
    others = [tensor for tensor in parameters[1:] if tensor is not None]
    if not (dtype.is_floating_point and all(tensor.is_floating_point() for tensor in (x, *others))):
        return "every operand must be floating point"
    if any(tensor.device != weight.device for tensor in others) or x.is_meta != weight.is_meta:
        return "its operands are on different devices"
    if x.dim() == 0 or x.shape[-1] != inputs:
        return f"the input's last dimension must be {inputs}"
    if bias is not None and bias.shape != (outputs,):
        return f"the bias must have {outputs} elements"
    if lora_a is not None:
        rank = lora_a.shape[-1]
        if lora_a.shape != (inputs, rank) or lora_b.shape != (rank, outputs):
            return f"the adapters must be [{inputs}, rank] and [rank, {outputs}]"
    return None


def _checked_rows(layer: Any, x: Tensor, parameters: Sequence[Any], storage: WeightStorage) -> Tensor:
    """The input as rows, on the weight's device, in autocast's dtype or else the weight's."""
    if fault := _find_fault(x, parameters, storage):
        tensors = zip(("input", "weight", "bias", "lora_a", "lora_b"), (x, *parameters), strict=True)
        listed = [f"{key} {list(t.shape)} {t.dtype} on {t.device}" for key, t in tensors if t is not None]
        raise OperandError(f"Layer {getattr(layer, 'layer_name', layer)}: {fault}. Got {'; '.join(listed)}.")
    weight = parameters[0]
    dtype = compute_dtype(weight, storage.describe(weight)[2])
    return operand(x if x.device == weight.device else x.to(weight.device), dtype).view(-1, x.shape[-1])


# Both functions keep parameters as attributes, not as saved tensors: ZeRO-3 empties them after the
# forward pass and fills them again for the backward pass, and a saved 16-bit copy would stay meanwhile.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, storage: WeightStorage) -> Tensor:
        ctx.weight, ctx.bias, ctx.storage = weight, bias, storage
        ctx.save_for_backward(x if weight.requires_grad else None)
        return storage.addmm(None if bias is None else operand(bias, x.dtype), x, weight, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (needs_x, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = operand(grad, grad.dtype)
        with _without_autocast(grad):
            return (
                ctx.storage.addmm(None, grad, ctx.weight, backward=True) if needs_x else None,
                _weight_gradient(x, grad, ctx.weight, ctx.storage) if needs_weight else None,
                _bias_gradient(grad, ctx.bias) if needs_bias else None,
                None,
            )


class _LoraLinears(torch.autograd.Function):
    """One or more layers that share x. `parameters` holds weight, bias, A and B for each layer in turn."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, scaling: float, storages: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        ctx.layers, ctx.shared_input = (parameters, storages, scaling), dropped is None
        operands, branch = (
            _cast_operands(parameters, storages, scaling, x.dtype),
            x if dropped is None else dropped,
        )
        hidden, outputs = lora_forward(x, branch, operands)
        factors = () if is_partitioned(parameters[2]) else (operands.lora_a, *operands.lora_bs)
        trains_weights = any(weight.requires_grad for weight in parameters[::4])
        ctx.save_for_backward(x if trains_weights else None, branch, hidden, *factors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, branch, hidden, *factors), needs = ctx.saved_tensors, ctx.needs_input_grad
        parameters, storages, scaling = ctx.layers
        operands = _cast_operands(parameters, storages, scaling, hidden.dtype, factors)
        found = lora_backward(grads, branch, hidden, operands, needs[0] or needs[1], ctx.shared_input)
        d_parameters: list[Tensor | None] = []
        for index, (base, d_a) in enumerate(
            zip(operands.bases, _split(found.lora_a, len(grads)), strict=True)
        ):
            grad, needs_weight = operand(grads[index], hidden.dtype), needs[4 + 4 * index]
            with _without_autocast(hidden):
                d_weight = _weight_gradient(x, grad, base.weight, base.storage) if needs_weight else None
            d_parameters += [
                d_weight,
                found.biases[index] if needs[5 + 4 * index] else None,
                d_a,
                found.lora_bs[index],
            ]
        return found.x, found.branch, None, None, *d_parameters


def _cast_operands(
    parameters: Sequence[Any],
    storages: Any,
    scaling: float,
    dtype: torch.dtype,
    factors: Sequence[Tensor] = (),
) -> LoraOperands:
    weights, biases, lora_as, lora_bs = (parameters[first::4] for first in range(4))
    lora_a, *cast_bs = factors or [operand(factor, dtype) for factor in (_concatenate(lora_as), *lora_bs)]
    return LoraOperands(
        [BaseWeight(weight, storage) for weight, storage in zip(weights, storages, strict=True)],
        lora_a,
        cast_bs,
        [None if bias is None or factors else operand(bias, dtype) for bias in biases],
        scaling,
        any(bias is not None and bias.requires_grad for bias in biases),
        torch.promote_types(lora_as[0].dtype, dtype),
    )


class BaseWeight(NamedTuple):
    weight: Tensor
    storage: WeightStorage


class LoraOperands(NamedTuple):
    """Of layers that read one input, in the dtype of their matmuls."""

    bases: Sequence[BaseWeight | LinearLayer_LoRA]
    lora_a: Tensor  # every layer's, side by side
    lora_bs: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    scaling: float
    trains_biases: bool
    gradient_dtype: torch.dtype = torch.float32


class LoraGradients(NamedTuple):
    x: Tensor | None
    branch: Tensor | None
    lora_a: Tensor
    lora_bs: list[Tensor]
    biases: list[Tensor | None]


def lora_forward(x: Tensor, branch: Tensor, operands: LoraOperands) -> tuple[Tensor, list[Tensor]]:
    """The scaled low-rank activations, and each layer's output. `branch` is x, or x after dropout.

    The low-rank matmul is bound by memory, so it goes first and only writes. The base matmul is bound by
    arithmetic, which hides its reading of that buffer. Added last, a small update would be rounded away.
    """
    bases, hidden = operands.bases, matmul(branch, operands.lora_a).mul_(operands.scaling)
    layers = zip(bases, _split(hidden, len(bases)), operands.lora_bs, operands.biases, strict=True)
    return hidden, [
        base.storage.addmm(LowRank(part, b, bias), x, base.weight, False) for base, part, b, bias in layers
    ]


def lora_backward(
    given: Sequence[Tensor],
    branch: Tensor,
    hidden: Tensor,
    operands: LoraOperands,
    needs_x: bool,
    branch_is_x: bool = True,
) -> LoraGradients:
    grads, dtype = [operand(grad, hidden.dtype) for grad in given], operands.gradient_dtype
    d_x: Tensor | None = None
    d_branch: Tensor | None = None
    with _without_autocast(hidden):
        # Scaled last, since fp16 would lose a small gradient that was scaled first.
        d_hidden = _concatenate([matmul(grad, b.T) for grad, b in zip(grads, operands.lora_bs, strict=True)])
        d_a = matmul_as(branch.T, d_hidden, dtype).mul_(operands.scaling)
        parts = _split(hidden, len(grads))
        if operands.trains_biases:  # columns of ones make the next matmul sum their gradients too
            parts = [nn.functional.pad(part, (0, 8), value=1) for part in parts]
        d_bs = [matmul_as(part.T, grad, dtype) for part, grad in zip(parts, grads, strict=True)]
        if needs_x:
            low_rank = LowRank(d_hidden, operands.lora_a.T)
            if not branch_is_x:
                d_branch = matmul(*low_rank).mul_(operands.scaling)
            for base, grad in zip(operands.bases, grads, strict=True):
                if branch_is_x and d_x is None:
                    d_x = base.storage.addmm(low_rank, grad, base.weight, True, operands.scaling)
                else:
                    d_x = base.storage.addmm(d_x, grad, base.weight, True)
    if operands.trains_biases:
        return LoraGradients(d_x, d_branch, d_a, [d_b[:-8] for d_b in d_bs], [d_b[-1] for d_b in d_bs])
    return LoraGradients(d_x, d_branch, d_a, d_bs, [None] * len(grads))


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), dim=1) if len(tensors) > 1 else tensors[0]


def _split(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return tensor.chunk(count, dim=1) if count > 1 else (tensor,)


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, storage: WeightStorage) -> Tensor:
    return (
        matmul_as(x.T, grad, weight.dtype) if storage.fan_in_fan_out else matmul_as(grad.T, x, weight.dtype)
    )


def _bias_gradient(grad: Tensor, bias: Tensor) -> Tensor:
    # The CPU kernel also adds in fp32, but would first copy `grad` if asked to return it.
    return grad.sum(0, dtype=bias.dtype) if grad.is_cuda else grad.sum(0).to(bias.dtype)


# Matmuls.

_ALIGNMENT_BYTES = 16
_HAS_FP32_OUTPUT = hasattr(torch.ops.aten.mm, "dtype")  # from torch 2.8
_ONEDNN_FOR_FP32 = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def compute_dtype(tensor: Tensor, own: torch.dtype | None = None) -> torch.dtype:
    """Autocast's dtype on the tensor's device, or else its `own`."""
    kind, own = tensor.device.type, own or tensor.dtype
    if kind != "meta" and own != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return own


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as BLAS wants it: in `dtype`, dense and aligned. Copies only if it is not."""
    if tensor.dtype != dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    tensor = tensor.contiguous()
    # DeepSpeed slices parameters out of flat buffers, at any offset.
    if not torch.compiler.is_compiling() and tensor.data_ptr() % _ALIGNMENT_BYTES:
        return tensor.clone()
    return tensor


def matmul(x: Tensor, matrix: Tensor, start: Tensor | None = None) -> Tensor:
    """start + x @ matrix, rounded once. A matrix in oneDNN's own layout has its transpose's shape."""
    if not (_is_for_onednn(matrix) and matrix.numel()):
        return x @ matrix if start is None else torch.addmm(start, x, matrix)
    weight = matrix if matrix.is_mkldnn else matrix.T
    if start is None or start.dim() == 1:
        return torch.ops.mkldnn._linear_pointwise(x, weight, start, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, start, weight, None, "add")


def computed(start: Start) -> Tensor | None:
    return matmul(*start) if isinstance(start, LowRank) else start


def addmm_(start: Start, x: Tensor, matrix: Tensor, beta: float = 1) -> Tensor:
    """beta * start + x @ matrix. `start` may be a bias, or a matrix whose buffer this may take over."""
    start = computed(start)
    if start is None or start.dim() == 1 or _is_for_onednn(matrix):
        return matmul(x, matrix, start if start is None or beta == 1 else start.mul_(beta))
    (_addmm_op if torch.compiler.is_compiling() else _addmm)(start, x, matrix, beta)
    return start


def _addmm(start: Tensor, x: Tensor, matrix: Tensor, beta: float) -> None:
    start.addmm_(x, matrix, beta=beta)


# torch.compile would undo the accumulation in place, so it sees this as an opaque operation.
_addmm_op = torch.library.custom_op("step1_lora::addmm_", _addmm, mutates_args=("start",))


def matmul_as(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in `dtype`, without first rounding to the operands' 16 bits where the kernel allows."""
    if dtype == torch.float32 and supports_fp32_output(a):
        return torch.mm(a, b, out_dtype=dtype)
    result = matmul(a, b)
    return result if result.dtype == dtype else result.to(dtype)


def supports_fp32_output(a: Tensor) -> bool:
    """Whether a matmul of such 16-bit operands can return fp32. Before Ampere, only one of fp16 can."""
    if not (a.is_cuda and _HAS_FP32_OUTPUT and a.dtype.itemsize == 2):
        return False
    return a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device)[0] >= 8


def _is_for_onednn(matrix: Tensor) -> bool:
    """torch gives fp32 matmuls to MKL, which does not use AVX-512 on AMD's processors. oneDNN does."""
    suits = matrix.is_cpu and (matrix.is_mkldnn or (_ONEDNN_FOR_FP32 and matrix.dtype == torch.float32))
    return suits and not torch.compiler.is_compiling()
