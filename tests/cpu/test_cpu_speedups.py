"""What makes a CPU faster must change nothing else: prepacked weights, and recycled buffers."""

import pytest
import torch
from safetensors.torch import load_file

from lora import LinearLayer_LoRA
from tests.runs import DEVICE, command, logged, needs_triton, train_here
from tests.tiny import error, write_model
from utils.cpu import heap
from utils.cpu.prepack import PrepackedStorage, prepacking_serves
from utils.training import planning

CPU = torch.device("cpu")


@pytest.mark.skipif(DEVICE != "cpu", reason="needs a run on the CPU")
@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("opt", "--gradient_checkpointing --zero_stage 2"),
        ("gpt2", "--lora_module_name c_attn"),
        ("llama", "--lora_dropout 0.1"),
    ],
)
def test_prepacked_weights_train_and_save_as_plain_ones(architecture, more, flags, tmp_path, monkeypatch):
    flags += ["--model_name_or_path", write_model(tmp_path / "model", architecture), *more.split()]
    dtype = "bf16"
    if not prepacking_serves(torch.bfloat16):
        # Runs prepack only bf16, but any CPU can show the same code in fp32.
        dtype = "fp32"
        monkeypatch.setattr(planning, "prepacking_serves", lambda _: True)
    flags += ["--dtype", dtype, "--save_dtype", "fp32", "--lora_dim", 4, "--max_steps", 4]
    fast, plain, start = (tmp_path / name for name in ("fast", "plain", "model"))
    assert train_here(*flags, "--output_dir", fast)["memory_plan"]["prepacked"]
    monkeypatch.setattr(planning, "prepacking_serves", lambda _: False)
    assert not train_here(*flags, "--output_dir", plain)["memory_plan"]["prepacked"]
    assert logged(fast, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-3)
    assert logged(fast, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=2e-2)
    got, want, stored = (load_file(folder / "model.safetensors") for folder in (fast, plain, start))
    for name in want:
        # A frozen weight is saved as it was trained with: rounded to bf16, and not as it is stored.
        if torch.equal(want[name], stored[name].bfloat16().float()):
            assert torch.equal(got[name], want[name]), name
        elif want[name].dim() == 2:
            assert error(got[name], want[name]) < 1e-2, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_may_get_no_rows_as_an_unchosen_expert_does(dtype):
    layer = LinearLayer_LoRA(torch.randn(16, 8, dtype=dtype), 4, bias=torch.randn(16))
    if prepacking_serves(dtype):
        layer.storage = PrepackedStorage(layer.weight, dtype, fan_in_fan_out=False)
    x = torch.zeros(0, 8, dtype=dtype, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 16), (0, 8))
    assert not layer.lora_left_weight.grad.any() and not layer.lora_right_weight.grad.any()


def test_a_recycled_buffer_is_reused_only_once_nothing_refers_to_it():
    def address_and_tensor():
        tensor = heap.recycled_empty((3, 1000), torch.bfloat16, CPU)
        return tensor.data_ptr(), tensor

    heap.keep_freed_host_memory()
    try:
        first, tensor = address_and_tensor()
        row = tensor.fill_(7)[2]
        del tensor
        second, other = address_and_tensor()
        assert second != first and other.zero_().shape == (3, 1000) and (row == 7).all()
        del row
        assert address_and_tensor()[0] == first
    finally:
        heap.return_freed_host_memory()


EXITING = """
import atexit, gc, sys
from utils.cpu.heap import importing_libraries

with importing_libraries():
    atexit.register(lambda: print("frozen:", gc.get_freeze_count() > 0, file=sys.stderr))
    import triton
sys.exit(3)
"""


@needs_triton
def test_libraries_stay_frozen_at_exit_and_only_their_exit_handlers_are_heard():
    done = command("-c", EXITING)
    assert (done.returncode, done.stderr) == (3, "frozen: True\n")
