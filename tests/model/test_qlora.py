"""--load_in_4bit, against transformers' own loading through bitsandbytes, with PEFT on top."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lora import lora_layers
from tests import reference
from tests.model.test_lora_flags import STEPS, write_adapter
from tests.runs import DEVICE, signal_in, train_here, train_on_two_ranks
from tests.tiny import PRECISIONS, error, make_model, write_model
from tests.transformed import transform
from utils.errors import Stopped, UserError
from utils.machine.memory_plan import MemoryPlan
from utils.machine.memory_prediction import frozen_bytes
from utils.model import four_bit
from utils.model.size import measure
from utils.model.transforms.base import Placement
from utils.settings import Settings

pytest.importorskip("bitsandbytes")


def load_in_4bit(folder, device="cpu", dtype=torch.float32):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, device_map=device, attn_implementation="eager"
    )


def adapted(**flags):
    return transform(
        make_model("opt"), Settings(model_name_or_path="model", lora_dim=4, load_in_4bit=True, **flags)
    )


@pytest.mark.parametrize(
    ("architecture", "stage", "options"),
    [
        ("llama", 0, {"target_modules": ["q_proj", "v_proj"]}),
        ("gpt2", 2, {"fan_in_fan_out": True}),
        ("opt-350m", 3, {"target_modules": ["fc1", "k_proj"], "bias": "all"}),
    ],
)
def test_it_trains_as_peft_does_and_saves_what_it_trained(
    architecture, stage, options, flags, data_folder, tmp_path
):
    base, out = write_model(tmp_path / "base", architecture), tmp_path / "out"
    start = write_adapter(base, tmp_path / "start", **options)
    given = ["--model_name_or_path", base, "--init_adapter", start, "--zero_stage", stage]
    first, last = train_here(*flags, *STEPS, *given, "--only_optimize_lora", "--load_in_4bit")["evaluations"]
    train_rows, rows = reference.read_rows(base, data_folder)
    assert reference.mean_loss(reference.load(out), rows).item() == pytest.approx(last["loss"], rel=1e-5)
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()

    train_rows, rows = ([row.to(DEVICE) for row in part] for part in (train_rows, rows))
    # In training mode throughout: otherwise bitsandbytes turns to a bf16 kernel on some CPUs.
    model = PeftModel.from_pretrained(load_in_4bit(base, DEVICE), start, is_trainable=True).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    assert reference.mean_loss(model, rows).item() == pytest.approx(first["loss"], rel=1e-5)
    reference.train(model, train_rows, 5, 3, 0, adapter_rate=1e-2)
    assert reference.mean_loss(model, rows).item() == pytest.approx(last["loss"], rel=1e-5)
    reloaded = PeftModel.from_pretrained(load_in_4bit(base, DEVICE), out / "adapter").train()
    assert reference.mean_loss(reloaded, rows).item() == pytest.approx(last["loss"], rel=1e-5)


def test_two_ranks_under_zero_3_match_one(flags, tmp_path):
    # Smooth, since rounding alone can put a value on the other side of ReLU's kink.
    flags += ["--model_name_or_path", write_model(tmp_path / "base", activation_function="gelu")]
    run = [
        *flags,
        "--lora_dim",
        4,
        "--load_in_4bit",
        "--lora_learning_rate",
        1e-2,
        "--gradient_checkpointing",
    ]
    two = ["--zero_stage", 3, "--per_device_train_batch_size", 3, "--output_dir", tmp_path / "two"]
    train_on_two_ranks([run + two], tmp_path)
    train_here(*run, "--per_device_train_batch_size", 6)
    tokens = torch.arange(3, 30)[None]
    got, want = (reference.load(tmp_path / name)(input_ids=tokens).logits for name in ("two", "out"))
    assert error(got, want) < 1e-5


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's kernels do not promise the same bits")
@pytest.mark.parametrize("layout", ["--zero_stage 1", "--zero_stage 3 --offload"])
def test_a_stopped_run_resumes_bit_for_bit(layout, flags, opt_folder, tmp_path):
    start = write_adapter(opt_folder, tmp_path / "start", lora_dropout=0.1)
    run = [*flags, *STEPS, "--init_adapter", start, "--load_in_4bit", "--dtype", "bf16", *layout.split()]
    train_here(*run, "--output_dir", tmp_path / "whole")
    with signal_in(3), pytest.raises(Stopped):
        train_here(*run)
    assert any((tmp_path / "out/checkpoints").iterdir())
    train_here(*run)
    got, want = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "whole"))
    assert got == want


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("name", ["fc1", "fc2"])
def test_a_layer_matches_plain_torch_and_keeps_no_dequantized_weight(name, device, dtype, compiled):
    transformed = adapted(lora_module_name=("fc1",))
    model = transformed.model
    for layer in lora_layers(model).values():
        torch.nn.init.normal_(layer.lora_left_weight)
    transformed.place(Placement(dtype, torch.device(device)))
    layer = getattr(model.model.decoder.layers[0], name)
    assert layer.weight.dtype == torch.uint8 and layer.weight.numel() == 64 * 128 // 2
    x = torch.randn(3, 7, layer.in_features, device=device, dtype=dtype, requires_grad=True)
    inputs, kept = [x, *(p for p in layer.parameters() if p.requires_grad)], []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    forward = torch.compile(layer.forward, backend=backend, fullgraph=True) if compiled else layer
    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast(device, dtype, enabled=dtype != torch.float32),
    ):
        got = forward(x)
    assert all(tensor.numel() < 64 * 128 for tensor in kept)
    want = x.float() @ layer.storage.values(layer.weight).float().T + layer.bias
    if name == "fc1":
        want = want + x.float() @ layer.lora_right_weight @ layer.lora_left_weight / 4
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    assert error(got, want) < tolerance
    merged = layer.weight
    for update in transformed.updates()[f"model.decoder.layers.0.{name}.weight"]:
        merged = update.apply(merged)
    assert error(x.float() @ merged.float().T + layer.bias, want) < 1e-5
    grad = torch.randn_like(got)
    pairs = zip(*(torch.autograd.grad(out, inputs, grad.to(out.dtype)) for out in (got, want)), strict=True)
    assert max(error(*pair) for pair in pairs) < tolerance


def test_the_memory_plan_knows_the_saving():
    transformed = adapted()
    model, size = transformed.model, measure(transformed)
    before = sum(p.numel() * 2 for p in model.parameters() if not p.requires_grad)
    transformed.place(Placement(torch.bfloat16, torch.device("cpu")))
    saved = before - sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    work, plan = SimpleNamespace(value_bytes=2), MemoryPlan(200)
    planned = frozen_bytes(replace(size, frozen_in_4bit=0), work, plan) - frozen_bytes(size, work, plan)
    assert planned == saved > 0.7 * before


def test_without_bitsandbytes_it_is_refused_before_loading(flags, monkeypatch):
    four_bit.bitsandbytes.cache_clear()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"pip install bitsandbytes"):
        train_here(*flags, "--lora_dim", 4, "--load_in_4bit", "--check")
