"""LoRA for linear layers. Stands alone, and replaces the file of this name in DeepSpeed-Chat."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_ALIGNMENT_BYTES = 16
_HAS_FP32_OUTPUT = hasattr(torch.ops.aten.mm, "dtype")  # from torch 2.8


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
    tensor = tensor.to(dtype).contiguous()
    # DeepSpeed slices parameters out of flat buffers, at any offset.
    if not torch.compiler.is_compiling() and tensor.data_ptr() % _ALIGNMENT_BYTES:
        return tensor.clone()
    return tensor


def wide_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in `dtype`, without first rounding to the operands' 16 bits where the kernel allows."""
    if a.is_cuda and dtype == torch.float32 != a.dtype and _HAS_FP32_OUTPUT:
        return torch.mm(a, b, out_dtype=dtype)
    return (a @ b).to(dtype)


def _two_products(
    thin_a: Tensor, thin_b: Tensor, scale: float, bias: Tensor | None, a: Tensor, b: Tensor
) -> Tensor:
    """scale * (thin_a @ thin_b + bias) + a @ b, in a single buffer.

    The thin product is bound by memory, so it goes first and only writes. The wide one is bound by
    arithmetic, which hides its reading of the buffer.
    """
    out = thin_a @ thin_b if bias is None else torch.addmm(bias, thin_a, thin_b)
    return out.addmm_(a, b, beta=scale)


# torch.compile would undo the accumulation in place, so it sees this as one opaque operation.
_two_products_op = torch.library.custom_op("step1_lora::two_products", _two_products, mutates_args=())
_two_products_op.register_fake(lambda thin_a, thin_b, scale, bias, a, b: a.new_empty(a.shape[0], b.shape[1]))


class _FusedLinear(torch.autograd.Function):
    """x @ W + bias + scaling * (dropped or x) @ right @ left, on rows. The adapter is optional."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        right: Tensor | None,
        left: Tensor | None,
        scaling: float,
        in_by_out: bool,
    ) -> Tensor:
        dtype = x.dtype
        # Not saved as tensors: ZeRO-3 empties parameters after the forward pass and fills them again for
        # the backward pass, and a saved 16-bit copy of each would stay in memory meanwhile.
        ctx.parameters, ctx.scaling, ctx.in_by_out = (weight, bias, right, left), scaling, in_by_out
        matrix = operand(weight, dtype) if in_by_out else operand(weight, dtype).T
        shift = None if bias is None else operand(bias, dtype)
        if right is None or left is None:
            ctx.save_for_backward(x if weight.requires_grad else None, None, None)
            return x @ matrix if shift is None else torch.addmm(shift, x, matrix)
        branch = x if dropped is None else dropped
        hidden = (branch @ operand(right, dtype)).mul_(scaling)
        ctx.save_for_backward(
            x if weight.requires_grad else None,
            branch if right.requires_grad else None,
            hidden if left.requires_grad else None,
        )
        ctx.shared_input = dropped is None
        products = _two_products_op if torch.compiler.is_compiling() else _two_products
        return products(hidden, operand(left, dtype), 1.0, shift, x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, branch, hidden = ctx.saved_tensors
        weight, bias, right, left = ctx.parameters
        needs_x, needs_dropped, needs_weight, needs_bias, needs_right, needs_left = ctx.needs_input_grad[:6]
        dtype = grad.dtype
        grad = operand(grad, dtype)
        d_x = d_dropped = d_weight = d_bias = d_right = d_left = None
        with torch.autocast(grad.device.type, enabled=False):
            if right is not None:
                # Scaled last, since fp16 would lose a small gradient that was scaled first.
                d_hidden = grad @ operand(left, dtype).T
                if needs_right:
                    d_right = wide_product(branch.T, d_hidden, right.dtype).mul_(ctx.scaling)
                if needs_left:
                    d_left = wide_product(hidden.T, grad, left.dtype)
                if needs_dropped:
                    d_dropped = (d_hidden @ operand(right, dtype).T).mul_(ctx.scaling)
            if needs_x:
                matrix = operand(weight, dtype).T if ctx.in_by_out else operand(weight, dtype)
                if right is not None and ctx.shared_input:
                    products = _two_products_op if torch.compiler.is_compiling() else _two_products
                    d_x = products(d_hidden, operand(right, dtype).T, ctx.scaling, None, grad, matrix)
                else:
                    d_x = grad @ matrix
            if needs_weight:
                first, second = (x, grad) if ctx.in_by_out else (grad, x)
                d_weight = wide_product(first.T, second, weight.dtype)
            if needs_bias:
                # The CPU kernel also adds in fp32, but would first copy `grad` if asked to return it.
                d_bias = grad.sum(0, dtype=bias.dtype) if grad.is_cuda else grad.sum(0).to(bias.dtype)
        return d_x, d_dropped, d_weight, d_bias, d_right, d_left, None, None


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


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    right: Tensor | None = None,
    left: Tensor | None = None,
    *,
    scaling: float = 1.0,
    dropout: float = 0.0,
    in_by_out: bool = False,
    layer: object = "linear",
) -> Tensor:
    """A linear layer with an optional adapter, computed in autocast's dtype, or else the weight's.

    The input is converted to that dtype and moved to the weight's device. `layer` is named in errors.
    """
    if fault := _find_fault(x, weight, bias, right, left, in_by_out):
        tensors = {"input": x, "weight": weight, "bias": bias, "right": right, "left": left}
        listed = [f"{k} {list(t.shape)} {t.dtype} on {t.device}" for k, t in tensors.items() if t is not None]
        raise OperandError(f"Layer {getattr(layer, 'layer_name', layer)}: {fault}. Got {'; '.join(listed)}.")
    dtype = compute_dtype(weight)
    rows = operand(x.to(weight.device), dtype).view(-1, x.shape[-1])
    dropped = nn.functional.dropout(rows, dropout) if dropout and right is not None else None
    out = _FusedLinear.apply(rows, dropped, weight, bias, right, left, scaling, in_by_out)
    return out.view(*x.shape[:-1], out.shape[-1])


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
        adapters = (None, None) if self.fuse_lora else (self.lora_right_weight, self.lora_left_weight)
        return fused_linear(
            input,
            self.weight,
            self.bias,
            *adapters,
            scaling=self.lora_scaling,
            dropout=self.lora_dropout.p if self.training else 0.0,
            in_by_out=self.in_by_out,
            layer=self,
        )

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
