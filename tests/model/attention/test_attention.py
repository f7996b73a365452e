"""Attention over packed rows and prefix trees, against one masked softmax in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.model.test_kernels import assert_same
from tests.runs import interpret, needs_triton
from tests.tiny import PRECISIONS, error
from utils.machine import kernel_check
from utils.model.attention import interface, layout, varlen
from utils.model.attention.block_sparse import Tables, block_sparse
from utils.model.attention.by_matmul import by_matmul
from utils.model.attention.layout import AttentionOptions, Packing
from utils.model.hollow import HollowAllocations

CPU = torch.device("cpu")
# The first position and the length of each branch.
ROWS = {
    "packed": [(0, 5), (0, 300), (0, 1), (0, 33), (0, 128), (0, 1330)],
    "tree": [(0, 300), (299, 1), (250, 140), (260, 3), (1, 9), (0, 7), (3, 130), (132, 2), (3, 1)],
}


def positions_of(branches):
    return np.concatenate([np.arange(first, first + length) for first, length in branches])


def random_inputs(tokens, device, dtype, key_heads):
    torch.manual_seed(0)
    return [
        torch.randn(tokens, n, 32, device=device, dtype=dtype, requires_grad=True)
        for n in (4, key_heads, key_heads)
    ]


def masked_softmax(inputs, positions, options):
    """Each token sees itself and what its parent sees."""
    visible, latest = torch.eye(len(positions), dtype=torch.bool), {}
    for row, position in enumerate(positions):
        if position:
            visible[row] |= visible[latest[position - 1]]
        latest[position] = row
    visible &= torch.from_numpy(positions[:, None] - positions < (options.window or 9999))
    query, key, value = (t.double().repeat_interleave(4 // t.shape[1], dim=1).transpose(0, 1) for t in inputs)
    scores = query @ key.mT * options.scale
    scores = torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores
    scores = scores.masked_fill(~visible.to(query.device), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.double().view(4, 1, 1).expand(-1, len(positions), 1)], -1)
    return (scores.softmax(-1)[:, :, : len(positions)] @ value).transpose(0, 1)


def stand_in(query, key, value, batch, options):
    """A GPU's variable-length kernel: with fewer queries than keys, its mask is aligned with the last key."""
    outputs = []
    parts = query.split(batch.query_lengths), key.split(batch.key_lengths), value.split(batch.key_lengths)
    for q, k, v in zip(*parts, strict=True):
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
        mask = mask.triu(len(k) - len(q) - (options.window or 9999) + 1)
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        outputs.append(
            F.scaled_dot_product_attention(*heads_first, mask, scale=options.scale, enable_gqa=True)
        )
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(
    ("key_heads", "window", "softcap"), [(4, None, None), (2, None, None), (2, 7, None), (1, 200, 1.5)]
)
def test_attention_matches_one_masked_softmax(device, dtype, row, key_heads, window, softcap):
    positions, options = positions_of(ROWS[row]), AttentionOptions(0.2, 0, window, softcap)
    inputs = random_inputs(len(positions), device, dtype, key_heads)
    got = interface.attend(*inputs, Packing(positions, torch.device(device)), options)
    assert_same(got, masked_softmax(inputs, positions, options), inputs, dtype, slack=1.5)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("variable_length", [False, True])
def test_only_the_scored_rows_attend(device, dtype, window, variable_length, monkeypatch):
    positions, options = positions_of(ROWS["tree"]), AttentionOptions(0.2, window=window)
    rows = np.flatnonzero(np.arange(len(positions)) % 50 > 30)
    packing, inputs = (
        Packing(positions, torch.device(device), rows),
        random_inputs(len(positions), device, dtype, 2),
    )
    if variable_length:  # as on a GPU, with a kernel that any device has
        monkeypatch.setattr(layout, "GATHERED_KEYS", 700)
        monkeypatch.setattr(interface, "choose_kernel", lambda *_: stand_in)
        assert len(packing.sequences) > 2
    got = interface.attend(*inputs, packing, options)
    assert_same(got[rows], masked_softmax(inputs, positions, options)[rows], inputs, dtype, slack=1.5)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_sinks_take_their_share_and_get_their_gradient(device, dtype):
    positions = positions_of(ROWS["tree"])
    inputs = random_inputs(len(positions), device, dtype, 2)
    sinks = torch.tensor([-1.0, 0.5, 2, 4], device=device, requires_grad=True)
    options = AttentionOptions(0.2, window=40, sinks=sinks)
    got = interface.attend(*inputs, Packing(positions, torch.device(device)), options)
    want = masked_softmax(inputs, positions, options)
    # Under a random upstream gradient, each of the four would be a sum that may cancel to nearly nothing.
    ours, theirs = (
        torch.autograd.grad(x, sinks, got.detach().to(x.dtype), retain_graph=True) for x in (got, want)
    )
    assert error(ours[0], theirs[0]) < 1.5 * max(torch.finfo(dtype).eps, 3e-6)
    assert_same(got, want, inputs, dtype, slack=1.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"window": 600}, {"dropout": 0.1}, {"softcap": 2.0}, {}], ids=str)
def test_memory_grows_with_the_length_and_not_with_its_square(options, dtype):
    def peak(length):
        inputs, packing = random_inputs(length, "cpu", dtype, 2), Packing(np.arange(length), CPU)
        with HollowAllocations() as allocations:
            interface.attend(*inputs, packing, AttentionOptions(0.2, **options)).sum().backward()
        return allocations.peak(0, allocations.now)

    assert peak(6144) < 2.1 * peak(3072)


def check_our_kernel(device, dtype):
    """With a prefix whose tiles are split, with many runs of keys, and with a choice of queries."""
    forest = [(0, 100), *[(97, 9), (70, 45), (101, 30)] * 9, (0, 1), (0, 70), (33, 66)]
    positions, options = positions_of(forest), AttentionOptions(0.2)
    for rows in (np.arange(len(positions)), np.flatnonzero(np.arange(len(positions) - 200) % 90 > 30)):
        packing, inputs = Packing(positions, device, rows), random_inputs(len(positions), device, dtype, 2)
        got = block_sparse(inputs[0][rows], *inputs[1:], packing, options)
        assert_same(got, masked_softmax(inputs, positions, options)[rows], inputs, dtype, slack=1.5)
        assert packing.cache[Tables].parts[3].any()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_our_kernel(dtype):
    check_our_kernel(torch.device("cuda"), dtype)


@needs_triton
def test_our_kernel_in_tritons_interpreter():
    interpret(f"from {__name__} import *; check_our_kernel(CPU, torch.float16)")


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    positions, kept = positions_of([(0, 200), *[(190, 2)] * 30]), []
    inputs = random_inputs(len(positions), "cpu", torch.float32, 4)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    ):
        varlen.attend(stand_in, *inputs, Packing(positions, CPU), AttentionOptions(0.2))
    assert 0 < sum(tensor.numel() for tensor in kept) <= sum(tensor.numel() for tensor in inputs)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("row", ROWS)
def test_attention_dropout_drops_the_same_weights_forward_and_backward(device, dtype, row):
    packing, options = Packing(positions_of(ROWS[row]), torch.device(device)), AttentionOptions(32**-0.5, 0.3)
    query, key, value = random_inputs(len(packing.positions), device, dtype, 4)
    kept = interface.attend(query, key, torch.ones_like(value), packing, options)
    assert abs(kept.float().mean() - 1) < 0.02 and kept.float().std() > 0.05
    # The output is linear in the values, so this holds only if both passes use one mask.
    output = interface.attend(query, key, value, packing, options)
    (gradient,) = torch.autograd.grad(output, value, output)
    assert error((gradient.double() * value).sum(), output.double().square().sum()) < 3e-3


@pytest.mark.parametrize("length", [21, 270, 1330])
def test_attention_with_dropout_and_a_softcap_has_the_gradient_of_its_output(length):
    packing = Packing(positions_of([(0, 3), (0, length), (9, 4)]), CPU)

    def attend(*tensors):
        torch.manual_seed(0)
        return by_matmul(*tensors, packing, AttentionOptions(0.7, dropout=0.3, softcap=1.5))

    torch.manual_seed(1)
    inputs = [torch.randn(7 + length, 2, size, dtype=torch.float64, requires_grad=True) for size in (4, 4, 2)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, atol=1e-8, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_recent_card_takes_a_variable_length_kernel(dtype, row):
    tensors = [torch.zeros(8, heads, 64, device="cuda", dtype=dtype) for heads in (4, 2, 2)]
    device = tensors[0].device
    kernel_check.allow_triton(False)
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
    chosen = interface.choose_kernel(
        *tensors, Packing(positions_of(ROWS[row]), device), AttentionOptions(1.0)
    )
    assert chosen is (varlen.flash if has_flash else varlen.memory_efficient)
    assert interface.kernel_is_right(
        varlen.memory_efficient, ((4, 64),) * 3, (False, row == "tree"), dtype, device
    )


def test_a_kernel_that_is_wrong_or_missing_fails_its_check():
    def leaking(query, key, value, batch, options):
        return varlen.one_by_one(query, key, value, Packing(np.arange(len(query)), CPU).sequences[0], options)

    def aligned_with_the_first_key(query, key, value, batch, options):
        key, value = (
            torch.cat(
                [
                    part[:count]
                    for part, count in zip(t.split(batch.key_lengths), batch.query_lengths, strict=True)
                ]
            )
            for t in (key, value)
        )
        return varlen.one_by_one(query, key, value, replace(batch, key_lengths=batch.query_lengths), options)

    def passes(kernel, gathered):
        return interface.kernel_is_right(kernel, ((2, 8),) * 3, (False, gathered), torch.bfloat16, CPU)

    assert passes(varlen.one_by_one, gathered=False) and passes(stand_in, gathered=True)
    assert not passes(leaking, gathered=False)
    assert passes(aligned_with_the_first_key, gathered=False) and not passes(
        aligned_with_the_first_key, gathered=True
    )
    assert not passes(varlen.flash, gathered=False)  # the CPU has none


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_one_query_for_each_sequence_with_grouped_heads(device, dtype):
    """Flash attention has a path of its own for this, which is made for generation."""
    positions, options = positions_of([(0, 40), (20, 9), (0, 3)]), AttentionOptions(0.2)
    rows, inputs = np.array([39, 48, 51]), random_inputs(52, device, dtype, 2)
    got = interface.attend(*inputs, Packing(positions, torch.device(device), rows), options)
    assert_same(got[rows], masked_softmax(inputs, positions, options)[rows], inputs, dtype, slack=1.5)
