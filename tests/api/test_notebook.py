"""`step1_sft.train` in a real Jupyter kernel, reached over IPC."""

import base64
import json
import os
import re

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.runs import ROOT, logged, train_here
from tests.tiny import dialogues

STEPS = 120
CALL = f"""
step1_sft.train(
    model_name_or_path=model, data_path=pandas.DataFrame(rows), output_dir="tuned", lora_dim=4, dtype="fp32",
    per_device_train_batch_size=2, max_steps={STEPS}, eval_steps={STEPS}, print_loss=True,
)
"""


@pytest.fixture
def kernel(tmp_path):
    # With no folder of kernels to search, it is this interpreter's.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = KernelManager(
        transport="ipc", connection_file=str(tmp_path / "k.json"), kernel_spec_manager=specs
    )
    (site := tmp_path / "site").mkdir()
    (site / "step1_sft").symlink_to(ROOT / "step1_sft")
    env = {"PYTHONPATH": str(site), "IPYTHONDIR": str(tmp_path / "ipython"), "CUDA_VISIBLE_DEVICES": ""}
    manager.start_kernel(cwd=str(tmp_path), env=os.environ | env | {"DS_ACCELERATOR": "cpu"})
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run_cell(code, interrupt_at=None):
        """What the cell printed, and its other outputs by type."""
        outputs = {"text": ""}

        def show(message):
            nonlocal interrupt_at
            outputs[message["msg_type"]] = message["content"]
            outputs["text"] += message["content"].get("text", "")
            if interrupt_at and interrupt_at in outputs["text"]:
                interrupt_at = None
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=show, timeout=400, stop_on_error=False)
        assert not psutil.Process(manager.provisioner.pid).children(recursive=True)
        return outputs

    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_interrupts_resumes_and_sees_the_curves(kernel, opt_folder, tmp_path):
    # The notebook's own modules have the names of ours.
    (tmp_path / "utils.py").write_text("MINE = True")
    rows = list(dialogues(250, seed=0))
    ready = kernel(f"import utils, pandas, step1_sft; model, rows = {str(opt_folder)!r}, {rows}; utils.MINE")
    assert ready["execute_result"]["data"]["text/plain"] == "True"

    mistake = kernel(CALL.replace("lora_dim", "lora_r"))["error"]
    assert mistake["ename"] == "UserError" and len(mistake["traceback"]) == 2
    assert "Use lora_dim instead" in mistake["traceback"][0]

    # The interrupt can land only if the lines arrive while the run goes on.
    stopped = kernel(CALL, interrupt_at=f"step 1/{STEPS}")
    assert stopped["error"]["ename"] == "KeyboardInterrupt", stopped
    step = int(re.search(r"resume after step (\d+)", stopped["text"])[1])

    shown = kernel(CALL)["execute_result"]["data"]
    output = tmp_path / "tuned"
    assert base64.b64decode(shown["image/png"]) == (output / "training_curves.png").read_bytes()
    printed = kernel("import json; print(json.dumps([_.summary, _.metrics, str(_.output_dir)]))")
    summary, metrics, folder = json.loads(printed["text"])
    assert (summary["resumed_after_step"], summary["optimizer_steps"], folder) == (step, STEPS, str(output))

    train_here("--config", output / "settings.yaml", "--output_dir", tmp_path / "again")
    losses = [row["loss"] for row in metrics if "loss" in row]
    assert len(losses) == STEPS and losses == pytest.approx(logged(tmp_path / "again", "loss"), rel=1e-4)
