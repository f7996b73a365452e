"""--load_in_8bit: its matmuls against float64, its kernels in Triton's interpreter, and whole runs."""

import itertools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from lora import LinearLayer_LoRA, LowRank, lora_linears
from tests import reference
from tests.resuming import assert_identical
from tests.runs import (
    command,
    export_here,
    interpret,
    logged,
    needs_triton,
    stop_in,
    train_here,
    train_on_two_ranks,
)
from tests.tiny import PRECISIONS, error, write_model
from utils.errors import UserError
from utils.model import int8, int8_matmuls
from utils.model.transforms.eight_bit import Int8Storage
from utils.training import int8_checks

RECIPE = ["--lora_dim", 4, "--only_optimize_lora", "--max_steps", 6, "--learning_rate", 2e-2]
RECIPE += ["--per_device_train_batch_size", 4, "--load_in_8bit"]


def with_outliers(rows, width, device):
    x = torch.randn(rows, width, device=device)
    x[:, ::97] *= 60
    return x


def low_rank_of(rows, rank, width, device, dtype):
    shapes = (rows, rank), (rank, width), (width,)
    return LowRank(*(2 * torch.randn(shape, device=device, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("start", ["nothing", "bias", "matrix", "low rank"])
def test_a_matmul_with_outliers_is_within_two_percent(start, backward, device, dtype, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(int8.INT8_ROWS, device, 20)
    weight = torch.randn(192, 320, device=device) / 20
    matrix = weight if backward else weight.T
    x = with_outliers(45, len(matrix), device).to(dtype)
    whole = torch.randn(45, matrix.shape[1], device=device, dtype=dtype) * 5
    left, right, bias = low_rank = low_rank_of(45, 1, matrix.shape[1], device, dtype)
    given, added, beta = {
        "nothing": (None, 0, 1),
        "bias": (whole[0], whole[0].double(), 1),
        "matrix": (whole, whole.double(), 0.5),
        "low rank": (low_rank, left.double() @ right.double() + bias, 0.5),
    }[start]
    want = x.double() @ matrix.double() + beta * added
    codes, scales = int8.quantize_matrix(weight)
    arithmetic = int8.Int8Arithmetic(dtype, torch.device(device))
    got = arithmetic.addmm(given, x, codes, scales.to(arithmetic.dtype), backward, beta)
    assert got.dtype == dtype and error(got, want) < 0.02
    assert error(int8.matrix_values(codes, scales), weight) < 0.01


def test_an_input_is_quantized_anew_once_it_changes_and_a_nan_stays_one():
    codes, scales = int8.quantize_matrix(weight := torch.randn(64, 64))
    arithmetic, x = int8.Int8Arithmetic(torch.float32, torch.device("cpu")), torch.randn(3, 64)
    arithmetic.addmm(None, x, codes, scales, False, 1)
    x.neg_()[1], x[2, 5] = 0, torch.nan
    got = arithmetic.addmm(None, x, codes, scales, False, 1)
    assert error(got[0], x[0] @ weight.T) < 0.02 and not got[1].any() and got[2].isnan().all()


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_a_cpu_without_vnni_never_saturates():
    done = command("-c", f"from {__name__} import *; check_onednn()", env={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert done.returncode == 0, done.stderr


def check_onednn():
    """Outliers that meet are the worst case, since the rotation makes both flat and alike."""
    torch.manual_seed(0)
    cpu, matmul = torch.device("cpu"), int8_matmuls.onednn_matmul
    full = torch.full((64, 64), 127, dtype=torch.int8)
    assert int8_matmuls.is_exact(matmul, cpu) and matmul(full)(torch.cat([full, -full]))[0, 0] < 64 * 127**2
    weight, arithmetic = torch.randn(256, 256), int8.Int8Arithmetic(torch.float32, cpu)
    weight[0, 0] = 1000
    for rows, backward in itertools.product((1, 3, 300), (False, True)):
        x, results = with_outliers(rows, 256, cpu), []
        for arithmetic.matmul in (matmul, int8_matmuls.float_matmul):
            results.append(arithmetic.addmm(None, x, *int8.quantize_matrix(weight), backward, 1))
        assert torch.equal(*results)


def check_the_kernels(device, dtype):
    from utils.model.kernels import int8 as kernels

    assert int8.kernels_are_right(dtype, device)
    x, turn = torch.randn(3, 8320, device=device, dtype=dtype), int8.rotation(dtype, device)
    x[1], x[2, 70] = 0, torch.nan
    weight, factors = int8.quantize_matrix(plain := torch.randn(64, 8320, device=device) / 99)
    codes, scales = kernels.quantize_rows(x, None, turn)
    kernels.multiply(weight.T, codes, scales, factors, turn, out := x.new_full((3, 64), torch.nan), 0)
    assert error(out[0], x[0].float() @ plain.T) < 0.02 and not out[1].any() and out[2].isnan().all()
    # As a group's forward pass has them, with a slice of its activations; then as its backward pass has.
    for rank, beta in [(3, 1), (40, 1 / 128), (200, 4)]:
        left, right, bias = low_rank_of(3, 2 * rank, 64, device, dtype)
        left, right = left[:, rank:], right[:rank]
        right, bias = (right, bias) if beta == 1 else (right.T.contiguous().T, None)
        got = torch.full_like(out, torch.nan)
        kernels.multiply(weight.T, codes, scales, factors, turn, got, beta, LowRank(left, right, bias))
        want = out + beta * (left.double() @ right.double() + (0 if bias is None else bias))
        assert error(got[:2], want[:2]) < torch.finfo(dtype).eps and got[2].isnan().all()


def check_layers_on_the_kernels(device, dtype):
    """Two that share their input, so that the backward pass adds both an adapter's output and a matrix."""
    from utils.model.kernels import int8 as kernels

    torch.manual_seed(0)
    assert int8.kernels_are_right(dtype, device)
    arithmetic, x = int8.Int8Arithmetic(dtype, device), with_outliers(45, 128, device).requires_grad_()
    layers, want = [], []
    for width in (64, 192):
        weight, bias = torch.randn(width, 128, device=device) / 20, torch.randn(width, device=device)
        layers.append(layer := LinearLayer_LoRA(weight.clone(), 8, lora_scaling=2, bias=bias))
        lora_a, lora_b = layer.adapter_parameters()
        lora_b.data.normal_(std=0.3)
        want.append(x @ weight.T + bias + x @ lora_a @ lora_b / 4)
        layer.storage = Int8Storage(layer, arithmetic, SimpleNamespace(dtype=dtype, device=device))
    with (
        mock.patch.object(int8, "triton_serves", lambda _: True),
        mock.patch.object(kernels, "multiply", wraps=kernels.multiply) as multiply,
    ):
        got, want = torch.cat(lora_linears(layers, x), 1), torch.cat(want, 1)
        grad = torch.randn_like(got)
        (d_got,), (d_want,) = torch.autograd.grad(got, x, grad), torch.autograd.grad(want, x, grad.float())
    assert error(got, want) < 0.02 and error(d_got, d_want) < 0.02
    assert ["low_rank" in call.kwargs for call in multiply.call_args_list] == [True, True, True, False]


@needs_triton
def test_the_kernels_in_tritons_interpreter():
    where = "(torch.device('cpu'), torch.float16)"
    interpret(f"from {__name__} import *; check_the_kernels{where}; check_layers_on_the_kernels{where}")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels(dtype):
    check_the_kernels(torch.device("cuda", 0), dtype)
    check_layers_on_the_kernels(torch.device("cuda", 0), dtype)


@pytest.mark.parametrize(("architecture", "dtype"), [("opt", "bf16"), ("gpt2", "fp32"), ("llama", "fp16")])
def test_it_learns_as_16_bits_do_and_saves_the_original_weights(
    architecture, dtype, flags, data_folder, tmp_path
):
    sizes = {"num_key_value_heads": 4, "intermediate_size": 128} if architecture == "llama" else {}
    base, out = write_model(tmp_path / "base", architecture, **sizes), tmp_path / "out"
    flags += ["--model_name_or_path", base, "--dtype", dtype]
    exact = train_here(*flags, *RECIPE[:-1], "--output_dir", tmp_path / "exact")["evaluations"]
    summary = train_here(*flags, *RECIPE, "--gradient_checkpointing")
    assert summary["shared_prefixes"] and summary["unquantized_layers"] == []
    assert 0 < abs(summary["evaluations"][0]["loss"] - exact[0]["loss"]) < 0.01
    rows = reference.read_rows(base, data_folder)[1]
    saved = reference.mean_loss(reference.load(out), rows).item()
    assert saved == pytest.approx(exact[-1]["loss"], abs=0.01) and saved < exact[0]["loss"] - 0.05
    merged = reference.with_adapter(base, out / "adapter", False).merge_and_unload().state_dict()
    assert max(error(value, merged[name]) for name, value in reference.load(out).state_dict().items()) < 1e-6


@pytest.fixture(scope="module")
def sensitive_folder(tmp_path_factory):
    """One input feature of a layer is huge and has no weight, so its error swamps all the others."""
    folder = write_model(tmp_path_factory.mktemp("sensitive"))
    model = reference.load(folder)
    block = model.model.decoder.layers[1]
    block.final_layer_norm.bias.data[3], block.fc1.weight.data[:, 3] = 3000, 0
    model.save_pretrained(folder)
    return folder


def test_a_sensitive_layer_stays_exact_also_on_resuming(
    flags, sensitive_folder, tmp_path, caplog, monkeypatch
):
    flags += [*RECIPE, "--model_name_or_path", sensitive_folder, "--learning_rate", 1e-4]
    with caplog.at_level("INFO"):
        summary = train_here(*flags, "--output_dir", tmp_path / "whole")
    assert summary["unquantized_layers"] == ["model.decoder.layers.1.fc1"]
    assert "too sensitive for 8 bits, and stay unquantized: model.decoder.layers.1.fc1" in caplog.text
    stop_in(3, *flags, "--save_steps", 6)
    monkeypatch.setattr(int8_checks, "_MOST_ERROR", 0)
    train_here(*flags, "--save_steps", 6)
    assert_identical(tmp_path / "out", tmp_path / "whole")
    export_here(tmp_path / "out/checkpoints/step-000006", "--output_dir", tmp_path / "exported")
    got, want = (load_file(tmp_path / name / "model.safetensors") for name in ("exported", "whole"))
    assert all(torch.equal(got[name], want[name]) for name in want)


def test_a_layer_that_gives_one_token_a_massive_output_stays_exact(flags, tmp_path):
    """As language models do for the first token. Its error is no larger than usual for its size."""
    model = reference.load(folder := write_model(tmp_path / "massive"))
    block, first = model.model.decoder.layers[0], model.model.decoder.embed_positions.weight.data[2]
    first[0] = 100
    block.fc1.weight.data *= 1e-3
    block.fc1.bias.data *= 1e-3
    block.fc1.weight.data[0], block.fc1.bias.data[0] = torch.eye(len(first))[0], -7
    model.save_pretrained(folder)
    layers = train_here(*flags, *RECIPE, "--model_name_or_path", folder)["unquantized_layers"]
    assert layers == ["model.decoder.layers.0.fc2"]


def test_layers_go_back_until_the_loss_is_right(flags, sensitive_folder, monkeypatch):
    monkeypatch.setattr(int8_checks, "_MOST_ERROR", torch.inf)
    monkeypatch.setattr(int8_checks, "_MOST_LOSS", 0.01)
    layers = train_here(*flags, *RECIPE, "--model_name_or_path", sensitive_folder)["unquantized_layers"]
    assert len(layers) == 2 and layers[0] == "model.decoder.layers.1.fc1"


def test_without_int8_matmuls_it_says_so_and_gives_the_same(flags, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    train_here(*flags, *RECIPE, "--output_dir", tmp_path / "usual")
    monkeypatch.setattr(torch, "_int_mm", refuse)
    monkeypatch.setattr(int8_matmuls, "onednn_matmul", refuse)
    caplog.clear()
    train_here(*flags, *RECIPE)
    assert "only save memory" in caplog.text
    assert logged(tmp_path / "out", "loss") == logged(tmp_path / "usual", "loss")


def test_its_blocks_are_not_compiled(flags, caplog):
    with caplog.at_level("INFO"):
        assert not train_here(*flags, *RECIPE, "--compile", "--max_steps", 1)["compiled"]
    assert "Not using compiled blocks: they need a base that is not in 8 bits." in caplog.text
    assert "Compiling" not in caplog.text


def test_two_ranks_under_zero_match_one(flags, sensitive_folder, tmp_path):
    flags += [*RECIPE, "--model_name_or_path", sensitive_folder, "--learning_rate", 1e-4]
    layouts = [[*flags, "--zero_stage", n, "--output_dir", tmp_path / str(n)] for n in (2, 3)]
    train_on_two_ranks([[*layout, "--per_device_train_batch_size", 2] for layout in layouts], tmp_path)
    one = train_here(*flags)
    for folder in (tmp_path / "2", tmp_path / "3"):
        assert logged(folder, "loss") == pytest.approx(logged(tmp_path / "out", "loss"), rel=1e-3)
        assert (
            json.loads((folder / "summary.json").read_text())["unquantized_layers"]
            == one["unquantized_layers"]
        )


@pytest.mark.parametrize(
    ("more", "complaint"), [([], "needs LoRA"), (["--lora_dim", 4, "--load_in_4bit"], "both given")]
)
def test_flags_that_do_not_go_with_it_are_refused(more, complaint, flags):
    with pytest.raises(UserError, match=complaint):
        train_here(*flags, "--load_in_8bit", *more)
