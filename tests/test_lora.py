import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import lora
from tests.runs import ROOT, command
from tests.tiny import PRECISIONS, error, make_model
from utils.model.transforms.base import Placement
from utils.model.transforms.lora_groups import GroupLoraLayers


def make_layer(
    inputs=24, outputs=40, rank=4, device="cpu", dtype=torch.float32, fan_in_fan_out=False, **options
):
    torch.manual_seed(0)
    weight = torch.randn((inputs, outputs) if fan_in_fan_out else (outputs, inputs)) / inputs**0.5
    bias = nn.Parameter(torch.randn(outputs, device=device))
    layer = lora.LinearLayer_LoRA(
        weight.to(device, dtype), rank, bias=bias, fan_in_fan_out=fan_in_fan_out, **options
    )
    nn.init.normal_(layer.lora_left_weight)
    return layer


def plain(layer, x, branch=None):
    weight = layer.weight.double() if layer.storage.fan_in_fan_out else layer.weight.double().T
    update = (x if branch is None else branch).double() @ layer.lora_right_weight.double()
    return (
        x.double() @ weight
        + layer.bias.double()
        + update @ layer.lora_left_weight.double() * layer.lora_scaling
    )


def assert_matches(layer, x, dtype, reference=plain):
    inputs = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    torch.manual_seed(1)
    got = layer(x)
    torch.manual_seed(1)
    want = reference(layer, x)
    upstream = torch.randn_like(got)
    tolerance = max(1.5 * torch.finfo(dtype).eps, 2e-6)
    assert got.dtype == dtype
    assert error(got, want) < tolerance
    gradients = (
        torch.autograd.grad(got, inputs, upstream),
        torch.autograd.grad(want, inputs, upstream.double()),
    )
    for source, ours, theirs in zip(inputs, *gradients, strict=True):
        assert ours.dtype == source.dtype
        assert error(ours, theirs) < tolerance


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("fan_in_fan_out", [False, True])
@pytest.mark.parametrize("shape", [(24, 40, 4), (37, 19, 3), (128, 256, 16)])
def test_outputs_and_gradients_match_plain_torch(device, dtype, fan_in_fan_out, shape):
    layer = make_layer(*shape, device, dtype, fan_in_fan_out, lora_scaling=2)
    layer.weight.requires_grad_()
    assert_matches(layer, torch.randn(3, 47, shape[0], device=device, dtype=dtype), dtype)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_converts_fp32_strided_and_misaligned_operands(device, dtype):
    layer = make_layer(device=device, dtype=dtype)
    flat = torch.cat([layer.weight.new_zeros(1), layer.weight.flatten()])
    layer.weight.data = flat[1:].view_as(layer.weight)
    assert layer.weight.data_ptr() % 16 and not lora.operand(layer.weight, dtype).data_ptr() % 16
    assert_matches(layer, torch.randn(48, 9, 5, device=device).permute(2, 1, 0)[..., ::2], dtype)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_an_empty_batch_gives_zero_gradients(device, dtype):
    layer = make_layer(device=device, dtype=dtype)
    output = layer(torch.zeros(2, 0, 24, device=device, requires_grad=True))
    output.sum().backward()
    assert output.shape == (2, 0, 40)
    assert not layer.lora_left_weight.grad.any() and not layer.lora_right_weight.grad.any()


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("other_input", [False, True])
@pytest.mark.parametrize("rank", [4, 40], ids=["fused", "apart"])
@pytest.mark.parametrize("prepared", [False, True])
def test_siblings_computed_together_match_plain_torch(device, dtype, other_input, rank, prepared):
    class Projections(nn.Module):
        def forward(self, x, run=lambda layer, x: layer(x)):
            inputs = (x, x.flip(0) if other_input else x, x)
            return torch.cat(
                [run(layer, given) for layer, given in zip(self.children(), inputs, strict=True)], -1
            )

    module = Projections()
    for name, outputs in {"q_proj": 48, "k_proj": 16, "v_proj": 19}.items():
        module.add_module(name, make_layer(24, outputs, rank, device, dtype))
        nn.init.normal_(getattr(module, name).lora_right_weight, std=outputs / 100)
    groups = GroupLoraLayers()
    groups.apply(nn.Sequential(nn.ModuleList([module, nn.Identity()])))
    if prepared:
        groups.place(Placement(dtype, torch.device(device)))
        groups.before_forward()
    fuses = prepared and rank == 4 and (device, dtype) != ("cpu", torch.float32)
    assert [(len(group.layers), group.fused) for group in groups.groups] == [(3, fuses)]
    assert_matches(module, torch.randn(50, 24, device=device, dtype=dtype), dtype, lambda m, x: m(x, plain))


def test_follows_autocast():
    layer = make_layer()
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(layer, torch.randn(9, 24), torch.bfloat16)


def test_dropout_touches_only_the_adapter_and_only_in_training():
    layer = make_layer(lora_droppout=0.5)
    assert_matches(
        layer, torch.randn(9, 24), torch.float32, lambda layer, x: plain(layer, x, F.dropout(x, 0.5))
    )
    assert_matches(layer.eval(), torch.randn(9, 24), torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_matmul_of_the_founding_report(dtype):
    """m 2048, n 8192, k 2048 with a bias: through cuBLASLt as it was reported, and through our layer."""
    layer = make_layer(2048, 2048, 128, "cuda", dtype)
    x = torch.randn(16, 512, 2048, device="cuda", dtype=dtype)
    reported = F.linear(x, layer.weight, layer.bias.to(dtype))
    assert (
        error(reported, F.linear(x.double(), layer.weight.double(), layer.bias.double()))
        < torch.finfo(dtype).eps
    )
    assert_matches(layer, x, dtype)


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (torch.zeros(2, 63), "last dimension must be 64"),
        (torch.zeros(2, 64, dtype=torch.int64), "floating point"),
        (torch.zeros(2, 64, device="meta"), "different devices"),
    ],
)
def test_an_error_names_the_layer_and_the_operands(x, complaint):
    model = lora.convert_linear_layer_to_lora(make_model("opt"), "decoder.layers.", 4)
    with pytest.raises(lora.OperandError, match=complaint) as raised:
        model.model.decoder.layers[1].fc1(x)
    assert "model.decoder.layers.1.fc1" in str(raised.value)
    assert f"input {list(x.shape)} {x.dtype}" in str(raised.value) and "weight [128, 64]" in str(raised.value)


def test_keeps_only_what_backward_needs_and_makes_one_full_size_tensor():
    layer, x = (
        make_layer(dtype=torch.bfloat16),
        torch.randn(100, 24, dtype=torch.bfloat16, requires_grad=True),
    )
    saved, made = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made.append(function(*args, **kwargs or {}))
            return made[-1]

    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert [tuple(tensor.shape) for tensor in saved] == [(100, 24), (100, 4), (24, 4), (4, 40)]
    assert saved[0].data_ptr() == x.data_ptr()
    assert len({t.data_ptr() for t in made if torch.is_tensor(t) and t.numel() >= 100 * 40}) == 1


def test_starts_as_deepspeed_chats_layer_does():
    layer = lora.LinearLayer_LoRA(nn.Parameter(torch.randn(40, 500)), 16, 2)
    assert layer.lora_right_weight.shape == (500, 16) and layer.lora_left_weight.shape == (16, 40)
    assert 0.24 < layer.lora_right_weight.abs().max() <= 0.25 and not layer.lora_left_weight.any()
    assert layer.lora_scaling == 2 / 16 and not layer.weight.requires_grad
    with pytest.raises(ValueError, match="rank"):
        lora.LinearLayer_LoRA(torch.randn(4, 4))


def test_fusing_keeps_the_output_and_unfusing_restores_every_bit():
    layer, x = make_layer(dtype=torch.bfloat16), torch.randn(9, 24)
    weight, want = layer.weight.clone(), plain(layer, x)
    layer.fuse_lora_weight()
    layer.fuse_lora_weight()
    assert error(layer(x), want) < 0.01 < error(layer.weight, weight)
    layer.unfuse_lora_weight()
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize(("architecture", "plain_type"), [("opt", nn.Linear), ("gpt2", Conv1D)])
def test_wrapping_and_merging_everything_spares_tied_embeddings(architecture, plain_type):
    model, ids = make_model(architecture), torch.arange(9)[None]
    before, keys = model.get_input_embeddings().weight.clone(), list(model.state_dict())
    untrained = model(ids).logits
    layers = lora.lora_layers(lora.convert_linear_layer_to_lora(model, "", 4))
    assert "lm_head" not in layers and model.lm_head.weight.requires_grad
    for layer in layers.values():
        nn.init.normal_(layer.lora_left_weight, std=0.1)
    trained = model(ids).logits
    assert lora.convert_lora_to_linear_layer(model) is model
    assert error(model(ids).logits, trained) < 1e-5 < 0.1 < error(untrained, trained)
    assert all(type(model.get_submodule(name)) is plain_type for name in layers)
    assert list(model.state_dict()) == keys and torch.equal(model.lm_head.weight, before)


def test_a_scope_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'decoder\.layers\.'.*model\.layers\.0\.self_attn\.q_proj"):
        lora.convert_linear_layer_to_lora(make_model("llama"), "decoder.layers.", 4)


def test_adapters_alone_get_gradients_under_reentrant_checkpointing():
    model = lora.convert_linear_layer_to_lora(make_model("opt"), "decoder.layers.", 4)
    kept = "model.decoder.layers.0.fc1.bias"
    model = lora.make_model_gradient_checkpointing_compatible(
        lora.only_optimize_lora_parameters(model, [kept])
    )
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()  # transformers' own remedy, which would hide ours
    ids = torch.arange(9)[None]
    model.train()(ids, labels=ids).loss.backward()
    learning = {name for name, p in model.named_parameters() if p.grad is not None}
    assert learning == {name for name, _ in model.named_parameters() if "lora_" in name} | {kept}


def test_the_file_works_alone(tmp_path):
    shutil.copy(ROOT / "lora.py", tmp_path)
    (tmp_path / "use.py").write_text(
        "import sys, torch, lora\n"
        "print(lora.LinearLayer_LoRA(torch.ones(3, 2), 1)(torch.ones(2)).tolist())\n"
        "print([name for name in ('utils', 'transformers', 'deepspeed') if name in sys.modules])\n"
    )
    assert command(tmp_path / "use.py").stdout.splitlines() == ["[2.0, 2.0, 2.0]", "[]"]


@pytest.mark.parametrize("holds_a_model", [True, False])
def test_a_reward_model_without_embeddings_of_its_own_is_tolerated(holds_a_model):
    reward = nn.Module()
    reward.v_head = nn.Linear(64, 1)
    if holds_a_model:
        reward.rwtransformer = make_model("opt").model.requires_grad_(False)
    assert lora.make_model_gradient_checkpointing_compatible(reward) is reward
    if holds_a_model:
        assert reward.rwtransformer(torch.arange(5)[None])[0].requires_grad
