"""LoRA for linear layers. Stands alone, and replaces the file of this name in DeepSpeed-Chat."""

import math
import platform
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_ALIGNMENT_BYTES = 16
_HAS_FP32_OUTPUT = hasattr(torch.ops.aten.mm, "dtype")  # from torch 2.8
_ONEDNN_FOR_FP32 = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


class OperandError(ValueError):
    """A layer was given operands that no conversion can make consistent."""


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


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]. Matched by name, so as not to import transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    if kind != "meta" and weight.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return weight.dtype


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as BLAS wants it: in `dtype`, dense and aligned. Copies only if it is not."""
    if tensor.dtype != dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    tensor = tensor.contiguous()
    # DeepSpeed slices parameters out of flat buffers, at any offset.
    if not torch.compiler.is_compiling() and tensor.data_ptr() % _ALIGNMENT_BYTES:
        return tensor.clone()
    return tensor


def supports_fp32_output(a: Tensor) -> bool:
    """Whether a product of such 16-bit operands can be had in fp32. Before Ampere, only of fp16 ones."""
    if not (a.is_cuda and _HAS_FP32_OUTPUT and a.dtype.itemsize == 2):
        return False
    return a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device)[0] >= 8


def _is_for_onednn(matrix: Tensor) -> bool:
    """torch gives fp32 products to MKL, which on AMD's processors has half of oneDNN's speed."""
    if not matrix.is_cpu or torch.compiler.is_compiling():
        return False
    return matrix.is_mkldnn or (matrix.dtype == torch.float32 and _ONEDNN_FOR_FP32)


def matmul(x: Tensor, matrix: Tensor, start: Tensor | None = None) -> Tensor:
    """start + x @ matrix, rounded once. A matrix in oneDNN's own layout has its transpose's shape."""
    if not (_is_for_onednn(matrix) and matrix.numel()):
        return x @ matrix if start is None else torch.addmm(start, x, matrix)
    weight = matrix if matrix.is_mkldnn else matrix.T
    if start is None or start.dim() == 1:
        return torch.ops.mkldnn._linear_pointwise(x, weight, start, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, start, weight, None, "add")


def matmul_as(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in `dtype`, without first rounding to the operands' 16 bits where the kernel allows."""
    if dtype == torch.float32 and supports_fp32_output(a):
        return torch.mm(a, b, out_dtype=dtype)
    return matmul(a, b).to(dtype)


def _add_products(
    thin_a: Tensor, thin_b: Tensor, scale: float, bias: Tensor | None, a: list[Tensor], b: list[Tensor]
) -> Tensor:
    """scale * (thin_a @ thin_b + bias) + the sum of a[i] @ b[i], in a single buffer.

    The thin product is bound by memory, so it goes first and only writes. The wide ones are bound by
    arithmetic, which hides their reading of the buffer. Added last, a small update would be rounded away.
    """
    out = matmul(thin_a, thin_b, bias)
    for x, matrix in zip(a, b, strict=True):
        if _is_for_onednn(matrix):
            out = matmul(x, matrix, out if scale == 1 else out.mul_(scale))
        else:
            out.addmm_(x, matrix, beta=scale)
        scale = 1
    return out


# torch.compile would undo the accumulation in place, so it sees this as one opaque operation.
_add_products_op = torch.library.custom_op("step1_lora::add_products", _add_products, mutates_args=())
_add_products_op.register_fake(lambda thin_a, thin_b, *_: thin_a.new_empty(thin_a.shape[0], thin_b.shape[1]))


def _matmuls() -> Callable[..., Tensor]:
    return _add_products_op if torch.compiler.is_compiling() else _add_products


def _matrix(weight: Tensor, dtype: torch.dtype, in_by_out: bool) -> Tensor:
    # A trainer may supply a frozen weight and its transpose in oneDNN's layout.
    if prepacked := getattr(weight, "prepacked", None):
        return prepacked[in_by_out]
    return operand(weight, dtype) if in_by_out else operand(weight, dtype).T


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), dim=1) if len(tensors) > 1 else tensors[0]


def _apart(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return tensor.chunk(count, dim=1) if count > 1 else (tensor,)


def _narrow_adapters(rights: Sequence[Tensor], lefts: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [operand(tensor, dtype) for tensor in (_side_by_side(rights), *lefts)]


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, in_by_out: bool) -> Tensor:
    return matmul_as(x.T, grad, weight.dtype) if in_by_out else matmul_as(grad.T, x, weight.dtype)


def _bias_gradient(grad: Tensor, bias: Tensor) -> Tensor:
    # The CPU kernel also adds in fp32, but would first copy `grad` if asked to return it.
    return grad.sum(0, dtype=bias.dtype) if grad.is_cuda else grad.sum(0).to(bias.dtype)


# Both functions keep parameters as attributes, not as saved tensors: ZeRO-3 empties them after the
# forward pass and fills them again for the backward pass, and a saved 16-bit copy would stay meanwhile.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, in_by_out: bool) -> Tensor:
        ctx.weight, ctx.bias, ctx.in_by_out = weight, bias, in_by_out
        ctx.save_for_backward(x if weight.requires_grad else None)
        shift = None if bias is None else operand(bias, x.dtype)
        return matmul(x, _matrix(weight, x.dtype, in_by_out), shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (needs_x, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = operand(grad, grad.dtype)
        with _without_autocast(grad):
            return (
                matmul(grad, _matrix(ctx.weight, grad.dtype, not ctx.in_by_out)) if needs_x else None,
                _weight_gradient(x, grad, ctx.weight, ctx.in_by_out) if needs_weight else None,
                _bias_gradient(grad, ctx.bias) if needs_bias else None,
                None,
            )


class _AdaptedLinears(torch.autograd.Function):
    """x @ weight + bias + scaling * (dropped or x) @ right @ left, for one or more layers that share x.

    `parameters` holds weight, bias, right and left for each layer in turn.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, scaling: float, in_by_out: bool, *parameters: Any
    ) -> tuple[Tensor, ...]:
        ctx.parameters, ctx.scaling, ctx.in_by_out = parameters, scaling, in_by_out
        weights, biases, rights, lefts = (parameters[first::4] for first in range(4))
        dtype, branch = x.dtype, x if dropped is None else dropped
        narrow = _narrow_adapters(rights, lefts, dtype)
        hidden = matmul(branch, narrow[0]) * scaling
        ctx.save_for_backward(
            x if any(weight.requires_grad for weight in weights) else None,
            branch,
            hidden,
            *(() if is_partitioned(weights[0]) else narrow),
        )
        ctx.shared_input = dropped is None
        outputs = []
        for part, weight, bias, left in zip(
            _apart(hidden, len(lefts)), weights, biases, narrow[1:], strict=True
        ):
            shift = None if bias is None else operand(bias, dtype)
            outputs.append(_matmuls()(part, left, 1.0, shift, [x], [_matrix(weight, dtype, in_by_out)]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, branch, hidden, *narrow = ctx.saved_tensors
        weights, biases, rights, lefts = (ctx.parameters[first::4] for first in range(4))
        dtype, count, needs = hidden.dtype, len(given), ctx.needs_input_grad
        right, *narrow_lefts = narrow or _narrow_adapters(rights, lefts, dtype)
        grads = [operand(grad, dtype) for grad in given]
        d_x = d_dropped = None
        d_parameters: list[Tensor | None] = []
        with _without_autocast(hidden):
            # Scaled last, since fp16 would lose a small gradient that was scaled first.
            d_hidden = _side_by_side(
                [matmul(grad, left.T) for grad, left in zip(grads, narrow_lefts, strict=True)]
            )
            d_rights = _apart(matmul_as(branch.T, d_hidden, rights[0].dtype) * ctx.scaling, count)
            for index, (grad, part) in enumerate(zip(grads, _apart(hidden, count), strict=True)):
                needs_weight, needs_bias = needs[4 + 4 * index], needs[5 + 4 * index]
                # Columns of ones make this product sum the bias's gradient too, in the same pass.
                extended = nn.functional.pad(part, (0, 8), value=1) if needs_bias else part
                d_left = matmul_as(extended.T, grad, lefts[index].dtype)
                d_parameters += [
                    _weight_gradient(x, grad, weights[index], ctx.in_by_out) if needs_weight else None,
                    d_left[-1].to(biases[index].dtype) if needs_bias else None,
                    d_rights[index],
                    d_left[: part.shape[1]] if needs_bias else d_left,
                ]
            if needs[0] or needs[1]:
                matrices = [_matrix(weight, dtype, not ctx.in_by_out) for weight in weights]
                if ctx.shared_input:
                    d_x = _matmuls()(d_hidden, right.T, ctx.scaling, None, grads, matrices)
                else:
                    d_dropped = matmul(d_hidden, right.T) * ctx.scaling
                    d_x = _matmuls()(grads[0], matrices[0], 1.0, None, grads[1:], matrices[1:])
        return d_x, d_dropped, None, None, *d_parameters


def _find_fault(
    x: Tensor, weight: Tensor, bias: Tensor | None, right: Tensor | None, left: Tensor | None, in_by_out: bool
) -> str | None:
    if weight.dim() != 2:
        return "its weight is not a matrix (under ZeRO-3, call the model through its engine)"
    inputs, outputs = weight.shape if in_by_out else weight.shape[::-1]
    present = [tensor for tensor in (weight, bias, right, left) if tensor is not None]
    if not all(tensor.is_floating_point() for tensor in (x, *present)):
        return "every operand must be floating point"
    if any(tensor.device != weight.device for tensor in present) or x.is_meta != weight.is_meta:
        return "its operands are on different devices"
    if x.dim() == 0 or x.shape[-1] != inputs:
        return f"the input's last dimension must be {inputs}"
    if bias is not None and bias.shape != (outputs,):
        return f"the bias must have {outputs} elements"
    if right is not None and left is not None:
        rank = right.shape[-1]
        if right.shape != (inputs, rank) or left.shape != (rank, outputs):
            return f"the adapters must be [{inputs}, rank] and [rank, {outputs}]"
    return None


def _checked_rows(layer: Any, x: Tensor, parameters: Sequence[Any], in_by_out: bool) -> Tensor:
    """The input as rows, on the weight's device, in autocast's dtype or else the weight's."""
    weight, bias, right, left = parameters
    if fault := _find_fault(x, weight, bias, right, left, in_by_out):
        tensors = {"input": x, "weight": weight, "bias": bias, "right": right, "left": left}
        listed = [f"{k} {list(t.shape)} {t.dtype} on {t.device}" for k, t in tensors.items() if t is not None]
        raise OperandError(f"Layer {getattr(layer, 'layer_name', layer)}: {fault}. Got {'; '.join(listed)}.")
    return operand(x if x.device == weight.device else x.to(weight.device), compute_dtype(weight)).view(
        -1, x.shape[-1]
    )


def plain_linear(layer: Any, x: Tensor, in_by_out: bool) -> Tensor:
    """The layer's weight and bias alone, with the same checks and conversions as with an adapter."""
    rows = _checked_rows(layer, x, (layer.weight, layer.bias, None, None), in_by_out)
    out = _Linear.apply(rows, layer.weight, layer.bias, in_by_out)
    return out.view(*x.shape[:-1], out.shape[-1])


def adapted_linears(layers: Sequence["LinearLayer_LoRA"], x: Tensor) -> list[Tensor]:
    """Each layer's output for one input, which they read, and whose gradient they write, together.

    The layers must agree in rank, scaling, dropout and layout.
    """
    first, parameters = layers[0], []
    for layer in layers:
        own = [layer.weight, layer.bias, layer.lora_right_weight, layer.lora_left_weight]
        rows = _checked_rows(layer, x, own, layer.in_by_out)
        parameters += own
    dropped = nn.functional.dropout(rows, rate) if (rate := first.lora_dropout.p * first.training) else None
    outputs = _AdaptedLinears.apply(rows, dropped, first.lora_scaling, first.in_by_out, *parameters)
    return [out.view(*x.shape[:-1], out.shape[-1]) for out in outputs]


class LinearLayer_LoRA(nn.Module):
    """A frozen weight plus `lora_scaling` * right @ left. The names are DeepSpeed-Chat's, misspelling too."""

    def __init__(
        self,
        weight: Tensor,
        lora_dim: int = 0,
        lora_scaling: float = 1,
        lora_droppout: float = 0,
        bias: Tensor | None = None,
        *,
        in_by_out: bool = False,
        layer_name: str = "LinearLayer_LoRA",
    ) -> None:
        super().__init__()
        if lora_dim <= 0:
            raise ValueError(f"LoRA needs a rank of at least 1, but lora_dim is {lora_dim}.")
        shape = full_shape(weight)
        if len(shape) != 2:
            raise OperandError(f"Layer {layer_name}: the weight must be a matrix, not {list(shape)}.")
        self.in_features, self.out_features = shape if in_by_out else shape[::-1]
        self.in_by_out, self.layer_name = in_by_out, layer_name
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        self.weight.requires_grad_(False)
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        # Drawn on the CPU, so that a seed gives the same adapters on every device.
        right = torch.empty(self.in_features, lora_dim, device="meta" if weight.is_meta else "cpu")
        right.uniform_(-1 / math.sqrt(lora_dim), 1 / math.sqrt(lora_dim))
        self.lora_right_weight = nn.Parameter(right.to(weight.device))
        self.lora_left_weight = nn.Parameter(torch.zeros(lora_dim, self.out_features, device=weight.device))
        self.lora_scaling = lora_scaling / lora_dim
        self.lora_dropout = nn.Dropout(lora_droppout)
        self._unfused_weight: Tensor | None = None

    @property
    def fuse_lora(self) -> bool:
        return self._unfused_weight is not None

    def forward(self, input: Tensor) -> Tensor:
        if self.fuse_lora:
            return plain_linear(self, input, self.in_by_out)
        return adapted_linears([self], input)[0]

    @torch.no_grad()
    def merged_weight(self, rows: slice = slice(None)) -> Tensor:
        """These rows of the weight with the adapter added, in fp32."""
        weight = self.weight[rows].to(torch.float32, copy=True)
        if self.fuse_lora:
            return weight
        right, left = self.lora_right_weight.float(), self.lora_left_weight.float()
        first, second = (right, left) if self.in_by_out else (left.T, right.T)
        return weight.addmm_(first[rows], second, alpha=self.lora_scaling)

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
    """Wrap the linear layers whose names contain `part_module_name`, or any of several.

    A layer that shares its weight, such as a head tied to the embeddings, is left alone: merging into
    it would change the other layer too.
    """
    parts = [part_module_name] if isinstance(part_module_name, str) else list(part_module_name)
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    free: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) and owners[id(module.weight)] == 1
    }
    chosen = [name for name in free if any(part in name for part in parts)]
    if unmatched := [part for part in parts if not any(part in name for name in chosen)]:
        raise ValueError(
            f"No linear layer with a weight of its own has {unmatched[0]!r} in its name. "
            f"Such layers here: {', '.join(list(free)[:7]) or 'none'}{', ...' if len(free) > 7 else ''}"
        )
    for name in chosen:
        old = free[name]
        new = LinearLayer_LoRA(
            old.weight,
            lora_dim,
            lora_scaling,
            lora_droppout,
            old.bias,
            in_by_out=is_conv1d(old),
            layer_name=name,
        )
        model.set_submodule(name, new.train(old.training))
    return model


def lora_layers(model: nn.Module) -> dict[str, LinearLayer_LoRA]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LinearLayer_LoRA)}


def convert_lora_to_linear_layer(model: Model) -> Model:
    """Merge each adapter into its weight, keeping the weight's dtype, and put a plain layer back."""
    for name, layer in lora_layers(model).items():
        with gathered(layer.parameters(), modify=True):
            layer.weight.data.copy_(layer.merged_weight())
        with torch.device("meta"):
            if layer.in_by_out:
                from transformers.pytorch_utils import Conv1D

                plain = Conv1D(layer.out_features, layer.in_features)
            else:
                plain = nn.Linear(layer.in_features, layer.out_features)
        plain.weight, plain.bias = layer.weight, layer.bias
        model.set_submodule(name, plain.train(layer.training))
    return model


def only_optimize_lora_parameters(model: Model, force_optimize_params: Sequence[str] = ()) -> Model:
    """Freeze everything but the adapters and the parameters named in `force_optimize_params`."""
    for name, parameter in model.named_parameters():
        is_adapter = name.endswith(("lora_right_weight", "lora_left_weight"))
        parameter.requires_grad_(is_adapter or name in force_optimize_params)
    return model


def make_model_gradient_checkpointing_compatible(model: Model) -> Model:
    """Reentrant checkpointing gives no gradients inside a block whose inputs need none."""
    owner: Any = model
    owner.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_(True))
    return model
