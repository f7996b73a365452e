"""Our own kernels, called directly, so that none can give way to the plain path unseen."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.model.test_kernels import assert_same
from tests.runs import ROOT, command, train_here
from tests.tiny import error
from utils.model import gated_mlp, loss, rope
from utils.model.attention import interface
from utils.model.attention.block_sparse import block_sparse
from utils.model.attention.layout import AttentionOptions, Packing
from utils.model.transforms import opt_block

pytestmark = pytest.mark.cuda
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
GPU = torch.device("cuda")


def leaf(*shape, dtype):
    return torch.randn(*shape, device=GPU, dtype=dtype, requires_grad=True)


@each_dtype
def test_each_kernel_passes_its_start_up_check(dtype):
    assert interface.kernel_is_right(block_sparse, ((32, 64),) * 3, (False, True), dtype, GPU)
    assert rope.kernel_is_right((14, 2, 2), 96, (True, True), dtype, GPU)
    assert rope.kernel_is_right((32, 8, 8), 128, (False, False), dtype, GPU)
    assert gated_mlp.kernel_is_right("silu", 2 * 1537, 1, dtype, GPU)
    assert gated_mlp.kernel_is_right("gelu_tanh", 1537, 2, dtype, GPU)
    assert loss._triton_loss_is_right(50257, dtype, GPU)
    assert opt_block._kernels_are_right(2048, dtype, GPU)


@each_dtype
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(3, 3, 64), (6, 2, 128)])
def test_attention(heads, key_heads, size, dtype):
    lengths = (1, 63, 64, 65, 2, 700, 129)
    packing = Packing(np.concatenate([np.arange(length) for length in lengths]), GPU)
    inputs = [leaf(sum(lengths), count, size, dtype=dtype) for count in (heads, key_heads, key_heads)]
    got = block_sparse(*inputs, packing, AttentionOptions(0.2))
    examples = zip(*(tensor.double().transpose(0, 1).split(lengths, 1) for tensor in inputs), strict=True)
    want = [
        F.scaled_dot_product_attention(*parts, is_causal=True, scale=0.2, enable_gqa=True)
        for parts in examples
    ]
    assert_same(got, torch.cat(want, 1).transpose(0, 1), inputs, dtype)


@each_dtype
@pytest.mark.parametrize(("rows", "width"), [(3, 40), (2001, 2560)])
def test_the_norm_beside_its_residual(rows, width, dtype):
    from utils.model.kernels.residual import NormBesideResidual

    x, weight, bias = (
        leaf(1, rows, width, dtype=dtype),
        leaf(width, dtype=torch.float32),
        leaf(width, dtype=torch.float32),
    )
    got = torch.stack(NormBesideResidual.apply(x, weight, bias, 1e-5))
    want = torch.stack([F.layer_norm(x.double(), (width,), weight.double(), bias.double()), x.double()])
    assert_same(got, want, [x, weight, bias], dtype)


def test_dropout_is_unbiased_independent_and_the_same_in_both_passes():
    from utils.model.kernels.residual import DropoutAdd

    x, residual = (torch.ones(2001, 1999, device=GPU, requires_grad=True) for _ in range(2))
    first, second = (DropoutAdd.apply(x, residual, 0.1, seed) - 1 for seed in torch.arange(2, device=GPU))
    dropped = (first == 0).flatten()
    assert abs(dropped.float().mean() - 0.1) < 1e-3 and abs(first.mean() - 1) < 1e-3
    for other in [(second == 0).flatten(), *(dropped.roll(shift) for shift in (1, 2, 4, 8, 2048))]:
        assert abs((dropped & other).float().mean() - 0.01) < 5e-4
    first.sum().backward()
    assert error(x.grad, first) < 1e-6 and residual.grad.eq(1).all()


@each_dtype
def test_a_run_learns_the_same_without_them(dtype, flags):
    flags += [
        "--lora_dim",
        8,
        "--max_steps",
        6,
        "--learning_rate",
        3e-3,
        "--dtype",
        "bf16" if dtype == torch.bfloat16 else "fp16",
    ]
    fused, plain = (train_here(*flags, *more)["evaluations"] for more in ([], ["--no-compile"]))
    assert fused[-1]["loss"] == pytest.approx(plain[-1]["loss"], rel=2e-3)
    assert fused[-1]["loss"] < 0.97 * fused[0]["loss"]


def test_without_any_compiler_a_gpu_run_finishes(flags, tmp_path):
    bare = {"PATH": "", "CC": "", "CUDA_HOME": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    done = command(ROOT / "main.py", *flags, "--lora_dim", 8, "--compile", gpu=True, env=bare)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Not using the Triton kernels") == 1
