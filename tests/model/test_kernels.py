"""The loss, RoPE, the gated MLP, norms and dropout, each against plain torch in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from tests.runs import interpret, needs_triton
from tests.tiny import PRECISIONS, error
from utils.cpu.dropout import cpu_dropout
from utils.model.gated_mlp import gated
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.rope import attention_heads, rotation_tables
from utils.model.transforms.fast_layers import FastLayers, fast_norm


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


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize(("activation", "side_by_side"), [("silu", True), ("gelu_tanh", False)])
def test_the_gated_mlp_matches_transformers(device, dtype, activation, side_by_side):
    torch.manual_seed(0)
    both = torch.randn(37, 2 * 1101, device=device, dtype=dtype, requires_grad=True)
    got = gated(activation, [both] if side_by_side else [half.contiguous() for half in both.chunk(2, dim=1)])
    gate, up = both.double().chunk(2, dim=1)
    assert_same(got, ACT2FN["silu" if side_by_side else "gelu_pytorch_tanh"](gate) * up, [both], dtype)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("side_by_side", [True, False])
@pytest.mark.parametrize(
    ("kind", "trains"), [(None, False), (LlamaRMSNorm, False), (Gemma2RMSNorm, False), (LlamaRMSNorm, True)]
)
def test_the_heads_match_transformers(device, dtype, side_by_side, kind, trains):
    torch.manual_seed(0)
    counts, norms = (6, 3, 3), nn.ModuleList([kind(24), kind(24)] if kind else []).requires_grad_(trains)
    for norm in norms:
        nn.init.normal_(norm.weight)
    FastLayers().apply(norms.to(device))
    x = torch.randn(37, 12 * 24, device=device, dtype=dtype, requires_grad=True)
    parts = [x] if side_by_side else [part.contiguous() for part in x.split([144, 72, 72], dim=1)]
    angles = 9 * torch.rand(1, 37, 12, device=device).repeat(1, 1, 2)
    tables = rotation_tables(angles.cos(), angles.sin(), dtype)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        got = attention_heads(parts, counts, tables, [*map(fast_norm, norms)])
    want = list(x.double().view(1, 37, 12, 24).split(counts, dim=2))
    for index, norm in enumerate(norms):
        want[index] = F.rms_norm(want[index], (24,), norm.weight.double() + (kind is Gemma2RMSNorm), 1e-6)
    want[:2] = apply_rotary_pos_emb(*want[:2], angles.cos(), angles.sin(), unsqueeze_dim=2)
    inputs = [x, *(norms.parameters() if trains else ())]
    assert_same(torch.cat(got, dim=1), torch.cat(want, dim=2)[0], inputs, dtype)


@needs_triton
def test_the_heads_kernel_in_tritons_interpreter():
    interpret(
        "import torch; from utils.model.rope import kernel_is_right\n"
        "for form in [(True, True), (False, False)]:\n"
        "    assert kernel_is_right((6, 2, 2), 24, form, torch.float16, torch.device('cpu'))"
    )


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_without_gradients_the_head_scores_each_label(device, dtype):
    torch.manual_seed(0)
    linear = nn.Linear(48, 99, device=device, dtype=dtype)
    hidden = 9 * linear.weight.detach()[torch.randint(99, (101,))]
    logits = F.linear(hidden.double(), linear.weight.double(), linear.bias.double())
    labels = (logits.argmax(-1) + torch.arange(101, device=device) % 2) % 99
    head = ChunkedHead(linear, LogitTransform())
    head.tokens_per_chunk = 40
    with torch.no_grad():
        losses, is_likeliest = head(hidden, labels)
    assert error(losses, F.cross_entropy(logits, labels, reduction="none")) < max(
        torch.finfo(dtype).eps, 3e-6
    )
    assert torch.equal(is_likeliest.bool(), logits.argmax(-1) == labels)
