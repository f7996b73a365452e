"""Grouped experts with adapters, against the model's own experts on merged weights."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.on_paper import PaperRun
from tests.model.families import make_family
from tests.tiny import PRECISIONS, error
from tests.transformed import transform
from utils.cpu.prepack import prepacking_serves
from utils.errors import UserError
from utils.machine.memory_prediction import Peak, predict
from utils.machine.report import GIB
from utils.model.experts import grouped
from utils.model.transforms import experts
from utils.model.transforms.base import Placement
from utils.settings import Settings

CHOSEN = torch.tensor([[0, 3], [3, 1], [1, 0]]).repeat(7, 1)  # expert 2 gets no token


def adapted(model, **flags):
    transformed = transform(model, Settings(model_name_or_path="model", **flags))
    for stack in transformed.adapters.stacks.values():
        torch.nn.init.normal_(stack.factors[1], std=0.1)
    return transformed


@pytest.mark.parametrize(
    "form", ["loop", "kernel", "4 bits", "4 bits, kernel", "prepacked", "full", "full, kernel"]
)
@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_outputs_and_gradients_match_merged_experts(family, device, dtype, form, monkeypatch):
    if form == "prepacked" and not (device == "cpu" and prepacking_serves(dtype)):
        pytest.skip("oneDNN does not prepack for this device and dtype")
    if "4 bits" in form:
        pytest.importorskip("bitsandbytes")
    if device == "cpu" or "kernel" not in form:
        monkeypatch.setattr(experts, "has_grouped_kernel", lambda x: "kernel" in form)
    model = make_family(family)
    plain = copy.deepcopy(model.model.layers[0].mlp.experts)
    plain.config._experts_implementation = "eager"
    transformed = adapted(model, lora_dim=0 if "full" in form else 3, load_in_4bit="4 bits" in form)
    transformed.place(Placement(dtype, torch.device(device), prepack=form == "prepacked"))
    stacks, merged = list(transformed.experts.stacks.values())[:2], {}
    x, weights = (torch.randn(21, width).to(dtype).float().requires_grad_() for width in (64, 2))
    for stack in stacks:
        weight = (
            getattr(plain, stack.name)
            if form == "prepacked"
            else stack.storage.whole(stack.weight, torch.float32)
        )
        if stack.factors:
            update = stack.factors[0] @ stack.factors[1] / 3
            weight = weight + (update if stack.storage.fan_in_fan_out else update.mT)
        merged[stack.name] = weight.cpu()
    want = torch.func.functional_call(plain, merged, (x, CHOSEN, weights))
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        got = stacks[0].module(x.to(device), CHOSEN.to(device), weights.to(device)).cpu()
    inputs, grad = (
        [x, weights, *(p for stack in stacks for p in stack.factors or [stack.weight])],
        torch.randn(21, 64),
    )
    pairs = zip(*(torch.autograd.grad(out, inputs, grad) for out in (got, want)), strict=True)
    assert max(error(*pair) for pair in [(got, want), *pairs]) < max(1e-5, 3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_grouped_kernel_passes_its_check(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or later")
    assert grouped._kernel_is_right(torch.bfloat16, torch.device(device))


@pytest.mark.parametrize("rank", [0, 4])
def test_matmuls_are_in_half_precision_on_routed_rows_and_no_merged_copy_is_made(rank):
    transformed = adapted(make_family("mixtral"), lora_dim=rank)
    transformed.place(Placement(torch.bfloat16, torch.device("cpu")))
    module, results = transformed.model.model.layers[0].mlp.experts, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                results.append((function.overloadpacket.__name__, result))
            return result

    with torch.autocast("cpu", torch.bfloat16), Watch():
        module(torch.randn(21, 64), CHOSEN, torch.rand(21, 2))
    matmuls = {(out.dtype, len(out)) for name, out in results if "mm" in name}
    assert matmuls == {(torch.bfloat16, grouped.ROW_MULTIPLE)}
    assert max(out.numel() for _, out in results) < module.down_proj.numel()


def test_dropout_keeps_the_expectation_of_outputs_and_gradients():
    module = (
        adapted(make_family("mixtral"), lora_dim=4, lora_alpha=32, lora_dropout=0.2)
        .model.model.layers[0]
        .mlp.experts
    )
    stack = experts.ExpertStack(module, "gate_up_proj", fan_in_fan_out=False)
    x, routing = torch.randn(21, 64, requires_grad=True), grouped.Routing.of(CHOSEN, 4, in_one_kernel=False)

    def results():
        out = grouped.Projection(stack, routing, from_tokens=True, to_tokens=True)(x)
        return [out, *torch.autograd.grad(out.sum(), [x, *stack.factors])]

    module.eval()
    want = results()
    module.train()
    samples = [results() for _ in range(100)]
    for drawn, expected in zip(zip(*samples, strict=True), want, strict=True):
        assert error(sum(drawn) / 100, expected) < 0.12 < error(drawn[0], expected)


def test_qwen3_30b_a3b_fits_a_24_gb_card_in_4_bits():
    pytest.importorskip("bitsandbytes")
    config = transformers.Qwen3MoeConfig(
        hidden_size=2048, num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, head_dim=128
    )
    run = PaperRun(config, Settings(model_name_or_path="model", lora_dim=16, load_in_4bit=True))
    assert round(run.size.frozen / 1e8) == 305 and run.size.frozen_in_4bit > 0.97 * run.size.frozen
    search = run.search([2048, *[512] * 15], 23, host_gib=64)
    assert 19 * GIB < predict(run.size, search.work, search.best()).device < 23 * GIB
    with pytest.raises(UserError, match=r"at least 5\d.\d GiB of host memory"):  # to fuse the experts
        replace(search, limit=Peak(23 * GIB, 32 * GIB)).best()
