"""The plan's prediction beside the peak of a real run, for each kind of block, on short and long examples."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import ROOT
from benchmarks.shapes import LENGTHS
from benchmarks.workload import data_folder, model_folder
from utils.machine.report import GIB

KINDS = ("dense", "windowed", "hybrid", "experts")
EXAMPLES_PER_STEP = {"chat": 12, "very_long": 1}


def run(work: Path, kind: str, lengths: str, flags: list[str]) -> str:
    model, per_step = model_folder(work, kind), EXAMPLES_PER_STEP[lengths]
    data = data_folder(work, str(model), lengths, (3 * per_step, 2), per_step)
    given = {
        "model_name_or_path": model,
        "data_path": data,
        "data_output_path": work / "tokens",
        "max_seq_len": LENGTHS[lengths].limit,
        "per_device_train_batch_size": per_step,
        "lora_dim": 16,
    }
    with tempfile.TemporaryDirectory(dir=work) as output:
        words = [f"--{name}={value}" for name, value in given.items()]
        command = [sys.executable, str(ROOT / "main.py"), *words, f"--output_dir={output}", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            return f"{done.stderr.strip().splitlines()[-1]} | |"
        summary = json.loads(Path(output, "summary.json").read_text())
    predicted, peak = summary["predicted_memory_bytes"], summary["peak_memory_bytes"]
    return f"{predicted / GIB:.2f} | {peak / GIB:.2f} | {predicted / peak - 1:+.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_check", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lengths", nargs="+", choices=EXAMPLES_PER_STEP, default=list(EXAMPLES_PER_STEP))
    parser.add_argument("--flags", default="", help="more for main.py, as in --flags='--memory_limit_gb 1'")
    parser.add_argument("--work", type=Path, default=Path("benchmark_results/work"))
    given = parser.parse_args()
    print("| Blocks | Examples | Predicted, GiB | Peak, GiB | Error |\n" + "| --- " * 5 + "|")
    for kind in given.kinds:
        for lengths in given.lengths:
            print(
                f"| {kind} | {lengths} | {run(given.work, kind, lengths, shlex.split(given.flags))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
