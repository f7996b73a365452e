"""What full fine-tuning holds and sends on two CPU ranks, beside stock DeepSpeed in bf16 with fp32 gradients.

The traffic is that of the loopback interface, so nothing else should be using it.
"""

import argparse
import gc
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders import ROOT
from benchmarks.shapes import SHAPES

MICRO_BATCHES, STEPS = 2, 3
_MARK = "MEASURED"


def _held_bytes() -> int:
    import torch

    from utils.model.transforms.pipeline import TransformedModel

    gc.collect()
    warnings.simplefilter("ignore")  # of deprecated objects, on being asked their class
    tensors = [found for found in gc.get_objects() if isinstance(found, torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = (x.untyped_storage() for x in tensors if x.is_cpu and x.layout == torch.strided)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    # The plan's copy of the model is hollow: it has addresses, but no memory.
    models = (found for found in gc.get_objects() if isinstance(found, TransformedModel))
    for parameter in (p for each in models if not each.loaded.files for p in each.model.parameters()):
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def _watch_steps() -> None:
    """Reports what is held once the last step has its gradient, and what that step sent."""
    import deepspeed
    import torch

    step, sent = deepspeed.DeepSpeedEngine.step, []

    def watched(engine: Any) -> None:
        if engine.is_gradient_accumulation_boundary():
            torch.distributed.barrier()
            sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
            if len(sent) == STEPS:
                print(f"\n{_MARK} {_held_bytes()} {(sent[-1] - sent[-2]) // 2}", flush=True)
            torch.distributed.barrier()
        step(engine)

    deepspeed.DeepSpeedEngine.step = watched


def _stock(model_folder: str, stage: int) -> None:
    import deepspeed
    import torch
    from transformers import AutoModelForCausalLM

    from utils.machine.memory_plan import BUCKET_ELEMENTS

    deepspeed.ops.__compatible_ops__ = {}  # its shared-memory transport needs a compiler
    deepspeed.init_distributed("gloo")
    model: Any = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        # Its default bucket is larger than these models.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": BUCKET_ELEMENTS},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    engine = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)[0]
    for tokens in torch.randint(model.config.vocab_size, (STEPS * MICRO_BATCHES, 1, 20)):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    torch.distributed.barrier()
    os._exit(0)


def _measure(arguments: list[str]) -> tuple[int, int]:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    command = [sys.executable, *launcher, "-m", "benchmarks.zero_cost", "--rank_of", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT, check=False)
    rows = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith(_MARK)]
    if not rows:
        raise SystemExit(done.stderr[-3000:])
    return max(int(row[0]) for row in rows), int(rows[0][1])


def compare(work: Path, shape: str, stages: list[int]) -> None:
    from benchmarks.workload import data_folder, model_folder

    model = model_folder(work, shape)
    data = data_folder(work, str(model), "short", (2 * MICRO_BATCHES * STEPS, 2), 2 * MICRO_BATCHES)
    print("| Stage | Held, MiB | Stock | Ratio | Sent a step, MiB | Stock | Ratio |\n" + "| --- " * 7 + "|")
    for stage in stages:
        with tempfile.TemporaryDirectory(dir=work) as output:
            flags = {
                "model_name_or_path": model,
                "data_path": data,
                "output_dir": output,
                "dtype": "bf16",
                "zero_stage": stage,
                "per_device_train_batch_size": MICRO_BATCHES,
                "max_tokens_per_micro_batch": 1,
            }
            ours = _measure(["ours", *(f"--{name}={value}" for name, value in flags.items())])
        pairs = zip(ours, _measure(["stock", str(model), str(stage)]), strict=True)
        cells = (f"{a / 2**20:,.0f} | {b / 2**20:,.0f} | {a / b:.2f}" for a, b in pairs)
        print(f"| {stage} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zero_cost", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="125m")
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=[1, 2, 3])
    parser.add_argument("--work", type=Path, default=Path("benchmark_results/work"))
    parser.add_argument("--rank_of", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.rank_of:
        compare(given.work.resolve(), given.shape, given.stages)
        return
    _watch_steps()
    kind, *sys.argv[1:] = given.rank_of
    if kind == "stock":
        _stock(sys.argv[1], int(sys.argv[2]))
    runpy.run_path(str(ROOT / "main.py"), run_name="__main__")


if __name__ == "__main__":
    main()
