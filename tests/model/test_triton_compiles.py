"""Compiles every kernel for cards that the machine need not have. The interpreter accepts more than that."""

import json
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lora import LowRank
from tests.runs import command, needs_triton
from utils.model.attention.block_sparse import block_sparse
from utils.model.attention.layout import AttentionOptions, Packing

# The most that one program may have, by compute capability: CUDA's programming guide.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def launch_each():
    """At the sizes that need the most shared memory."""
    from utils.model.kernels import cross_entropy, gated, int8, residual, rope

    heads = [ones(70, count, 128) for count in (4, 2, 2)]
    packing = Packing(np.arange(70), torch.device("cpu"))
    block_sparse(*heads, packing, AttentionOptions(0.1)).sum().backward()
    norms = SimpleNamespace(weights=[ones(128)] * 2, eps=1e-6, offset=0.0)
    sum(map(torch.sum, rope.Heads.apply((4, 2, 2), [ones(3, 1, 128)] * 2, norms, ones(3, 1024)))).backward()
    both = residual.NormBesideResidual.apply(ones(3, 8192), ones(8192), ones(8192), 1e-5)
    residual.DropoutAdd.apply(*both, 0.1, ones(dtype=torch.int64)).sum().backward()
    x = ones(3, 512)
    gated.gated_backward(x, (x, x), (x, x), "silu")
    cross_entropy.cross_entropy(x.float(), ones(3, dtype=torch.int64), x)
    codes, scales = int8.quantize_rows(x, ones(512), turn := ones(64, 64))
    low_rank = LowRank(ones(3, 256), ones(256, 512), ones(512))
    int8.multiply(ones(512, 512, dtype=torch.int8), codes, scales, ones(512), turn, x, 1, low_rank)


def print_shared_bytes(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from utils.model.kernels import int8

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    int8.generation = lambda _: capability // 10
    run, needs = triton.JITFunction.run, {}

    def only_compile(kernel, *arguments, **keywords):
        compiled = run(kernel, *arguments, **keywords | {"warmup": True})
        needs[f"{kernel.fn.__module__}.{compiled.name}"] = compiled.metadata.shared

    triton.JITFunction.run = only_compile
    warnings.simplefilter("error", UserWarning)  # users would see it in every run
    launch_each()
    print(json.dumps(needs))


@needs_triton
@pytest.mark.parametrize("capability", SHARED_KIB if os.environ.get("STEP1_ALL_CARDS") else [90])
def test_every_kernel_compiles_without_a_warning_and_fits_the_card(capability):
    done = command("-c", f"from {__name__} import *; print_shared_bytes({capability})")
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout.splitlines()[-1])
    assert len(needs) == 12
    assert {name: size for name, size in needs.items() if size > 1024 * SHARED_KIB[capability]} == {}
