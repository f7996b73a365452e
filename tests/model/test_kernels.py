"""Attention, the loss, norms and dropout, each against plain torch in float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.tiny import PRECISIONS, error
from utils.cpu.dropout import cpu_dropout
from utils.machine import kernel_check
from utils.model import attention
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.transforms.fast_layers import FastLayers

LENGTHS = (5, 300, 1, 33, 128, 1030)


def assert_same(got, want, inputs, dtype, slack=1):
    tolerance = slack * max(torch.finfo(dtype).eps, 3e-6)
    upstream = torch.randn_like(got)
    assert error(got, want) < tolerance
    gradients = (
        torch.autograd.grad(got, inputs, upstream),
        torch.autograd.grad(want, inputs, upstream.double()),
    )
    for ours, theirs in zip(*gradients, strict=True):
        assert error(ours, theirs) < tolerance


def packed_inputs(device, dtype, key_heads):
    torch.manual_seed(0)
    tensors = [
        torch.randn(1, sum(LENGTHS), heads, 32, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
        for heads in (4, key_heads, key_heads)
    ]
    return tensors, attention.Packing(
        LENGTHS, torch.tensor(np.cumsum([0, *LENGTHS]), dtype=torch.int32, device=device)
    )


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize(
    ("key_heads", "window", "softcap"), [(4, None, None), (2, None, None), (2, 7, None), (1, 200, 1.5)]
)
def test_attention_matches_one_masked_softmax(device, dtype, key_heads, window, softcap):
    inputs, packing = packed_inputs(device, dtype, key_heads)
    got, _ = attention.packed_attention(
        None, *inputs, None, packing=packing, scaling=0.2, sliding_window=window, softcap=softcap
    )
    query, key, value = (t.double().repeat_interleave(4 // t.shape[1], dim=1) for t in inputs)
    scores = query @ key.mT * 0.2
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    owner, place = torch.tensor(np.repeat(range(len(LENGTHS)), LENGTHS)), torch.arange(sum(LENGTHS))
    distance = place[:, None] - place
    visible = (owner[:, None] == owner) & (distance >= 0) & (distance < (window or 2000))
    want = (scores.masked_fill(~visible.to(device), -torch.inf).softmax(-1) @ value).transpose(1, 2)
    assert_same(got, want, inputs, dtype, slack=1.5)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_attention_dropout_drops_the_same_weights_forward_and_backward(device, dtype):
    (query, key, value), packing = packed_inputs(device, dtype, 4)
    kept, _ = attention.packed_attention(
        None, query, key, torch.ones_like(value), None, packing=packing, dropout=0.3
    )
    assert abs(kept.float().mean() - 1) < 0.02 and kept.float().std() > 0.05
    # The output is linear in the values, so this holds only if both passes use one mask.
    output, _ = attention.packed_attention(None, query, key, value, None, packing=packing, dropout=0.3)
    (gradient,) = torch.autograd.grad(output, value, output)
    assert error((gradient.double() * value).sum(), output.double().square().sum()) < 3e-3


@pytest.mark.parametrize("length", [21, 270, 1030])
def test_attention_with_dropout_and_a_softcap_has_the_gradient_of_its_output(length):
    def attend(*tensors):
        torch.manual_seed(0)
        options = attention.AttentionOptions(0.7, dropout=0.3, softcap=1.5)
        return attention.by_matmul(*tensors, attention.Packing((3, length), None), options)

    torch.manual_seed(1)
    inputs = [torch.randn(3 + length, 2, size, dtype=torch.float64, requires_grad=True) for size in (4, 4, 2)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, atol=1e-8, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_recent_card_takes_a_variable_length_kernel(dtype):
    tensors = [torch.zeros(8, heads, 64, device="cuda", dtype=dtype) for heads in (4, 2, 2)]
    kernel_check.allow_triton(False)
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
    wanted = attention.flash if has_flash else attention.memory_efficient
    assert attention.choose_kernel(*tensors, attention.AttentionOptions(1.0)) is wanted
    assert attention.kernel_is_right(
        attention.memory_efficient, ((4, 64),) * 3, False, dtype, tensors[0].device
    )


def test_a_kernel_that_is_wrong_or_missing_fails_its_check():
    def leaking(query, key, value, packing, options):
        return attention.example_by_example(
            query, key, value, attention.Packing((len(query),), None), options
        )

    def passes(kernel):
        return attention.kernel_is_right(kernel, ((2, 8),) * 3, False, torch.bfloat16, torch.device("cpu"))

    assert passes(attention.example_by_example)
    assert not passes(leaking)
    assert not passes(attention.flash)  # the CPU has none


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 2.0)], ids=["plain", "capped"])
@pytest.mark.parametrize(("vocabulary", "chunk", "bias"), [(99, 7, True), (20000, 64, False)])
def test_chunked_loss_matches_cross_entropy(device, dtype, transform, vocabulary, chunk, bias):
    torch.manual_seed(0)
    linear = nn.Linear(48, vocabulary, bias=bias, device=device)
    head = ChunkedHead(linear, transform)
    head.tokens_per_chunk = chunk
    hidden = torch.randn(101, 48, device=device, dtype=dtype, requires_grad=True)
    labels = torch.randint(vocabulary, (101,), device=device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        got = head(hidden, labels)
    logits = (
        F.linear(hidden.double(), linear.weight.double(), linear.bias.double() if bias else None)
        * transform.scale
    )
    logits = torch.tanh(logits / transform.softcap) * transform.softcap if transform.softcap else logits
    assert got.dtype == torch.float32
    assert_same(got, F.cross_entropy(logits, labels, reduction="sum"), [hidden, *linear.parameters()], dtype)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_the_loss_stays_exact_when_all_logits_are_far_from_zero(device, dtype):
    """GPT-2's lie near -100, where bf16 has steps of 0.5."""
    torch.manual_seed(0)
    linear = nn.Linear(48, 512, bias=False, device=device, dtype=dtype)
    hidden = torch.randn(300, 48, device=device, dtype=dtype)
    hidden[:, 0], linear.weight.data[:, 0] = 100, -2
    labels = torch.randint(512, (300,), device=device)
    want = F.cross_entropy(hidden.double() @ linear.weight.double().T, labels, reduction="sum")
    assert error(ChunkedHead(linear, LogitTransform())(hidden, labels), want) < 1e-4


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("kind", [nn.LayerNorm, LlamaRMSNorm, Gemma2RMSNorm])
def test_norms_keep_their_meaning_and_their_dtype(device, dtype, kind):
    torch.manual_seed(0)
    norm = kind(48)
    nn.init.normal_(norm.weight)
    FastLayers().apply(norm)
    norm.to(device)
    x = torch.randn(2, 150, 48, device=device, dtype=dtype, requires_grad=True)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        got = norm(x)
    if kind is nn.LayerNorm:
        want = F.layer_norm(x.double(), (48,), norm.weight.double(), norm.bias.double())
    else:
        want = F.rms_norm(x.double(), (48,), norm.weight.double() + (kind is Gemma2RMSNorm), 1e-6)
    assert got.dtype == dtype
    assert_same(got, want, [x, *norm.parameters()], dtype)


def test_cpu_dropout_is_unbiased_seeded_and_repeats_under_checkpointing():
    x = torch.ones(1001, 999, requires_grad=True)
    torch.manual_seed(0)
    first, second = cpu_dropout(x, 0.1), cpu_dropout(x, 0.1)
    assert abs((first == 0).float().mean() - 0.1) < 1e-3 and abs(first.mean() - 1) < 1e-3
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.01) < 1e-3
    torch.manual_seed(0)
    checkpoint(cpu_dropout, x, 0.1, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, first)
    assert torch.equal(cpu_dropout(x, 0.1, training=False), x)
