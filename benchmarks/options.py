"""What the benchmark runs: its options, and the flags that they give to every contender."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from benchmarks.peers.trl_setting import FEATURES, SWEEPS, TrlSetting
from benchmarks.shapes import LENGTHS, SHAPES
from utils.settings.flags import COUNT, WHOLE

CONTENDERS = ("product", "baseline", "padded", "trl", "plain")
SEED = 1234

# For the options left at 0. A step takes a CPU many seconds; on a GPU it has the size of run_1.3b.sh's.
DEVICE_DEFAULTS = {
    "cpu": {"examples_per_step": 16, "warmup_steps": 2, "steps": 1, "eval_examples": 8},
    "cuda": {"examples_per_step": 128, "warmup_steps": 2, "steps": 6, "eval_examples": 128},
}


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions:
    shape: str
    lengths: str
    model: str | None
    data: str | None
    max_seq_len: int
    dtype: str
    dropout: float | None
    train: str
    lora_dim: int
    examples_per_step: int
    warmup_steps: int
    steps: int
    eval_examples: int
    repeats: int
    contenders: Sequence[str]
    baseline: Path | None
    ranks: int
    zero_stage: int
    product_flags: Sequence[str]
    padded_batch: int
    trl: Sequence[str]
    tune_allocator: str
    timeout: int
    deadline: int | None
    results: Path
    work: Path

    def on_device(self, device: str) -> "BenchmarkOptions":
        """These options with the device's defaults filled in."""
        defaults = DEVICE_DEFAULTS[device]
        sizes: dict[str, Any] = {name: getattr(self, name) or defaults[name] for name in defaults}
        named = {"default": SWEEPS[device][:1], "sweep": SWEEPS[device]}
        trl = [setting for name in self.trl for setting in named.get(name, (name,))]
        return replace(self, trl=list(dict.fromkeys(trl)), **sizes)

    def shared_flags(self, ranks: int = 1) -> list[str]:
        """Flags of main.py. The peers read the same ones, so none may depend on a default."""
        values = {
            "model_name_or_path": self.model,
            "data_path": self.data,
            "data_output_path": self.work / "tokens",
            "max_seq_len": self.max_seq_len,
            "max_eval_examples": self.eval_examples,
            "per_device_train_batch_size": self.examples_per_step // ranks,
            "max_steps": self.warmup_steps + self.steps,
            "dtype": self.dtype,
            "dropout": self.dropout,
            "seed": SEED,
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        if self.train == "full":
            return [*flags, "--learning_rate=1e-5"]
        frozen = "--only_optimize_lora" if self.train == "lora_only" else "--no-only_optimize_lora"
        return [
            *flags,
            f"--lora_dim={self.lora_dim}",
            frozen,
            "--learning_rate=1e-3",
            "--lora_learning_rate=5e-4",
        ]


def _trl_name(name: str) -> str:
    if name not in ("default", "sweep"):
        try:
            TrlSetting.parse(name)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return name


def parse_options(arguments: Sequence[str] | None = None) -> BenchmarkOptions:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description="Time main.py beside three peers, on the same examples, trainable set and precision.",
    )

    add = parser.add_argument_group("the work").add_argument
    add("--shape", choices=SHAPES, default="125m", help="of the generated model (default: 125m)")
    add("--lengths", choices=LENGTHS, default="chat", help="of the generated examples (default: chat)")
    add("--model", help="a model of your own, in place of --shape")
    add("--data", help="data of your own, in place of --lengths")
    add("--max_seq_len", type=COUNT, help="the cut, and the padded length (default: the limit of --lengths)")
    add("--dtype", choices=("bf16", "fp16", "fp32"), default="bf16", help="default: bf16")
    add("--dropout", type=float, help="default: the model's")
    add(
        "--train",
        choices=("lora", "lora_only", "full"),
        default="lora",
        help="lora (the default) trains embeddings, biases and norms beside the adapters",
    )
    add("--lora_dim", type=COUNT, default=128, help="default: 128")
    meanings = {
        "examples_per_step": "over all ranks",
        "warmup_steps": "steps before the timed ones",
        "steps": "timed steps",
        "eval_examples": "scored before and after training",
    }
    for name, meaning in meanings.items():
        cpu, cuda = (defaults[name] for defaults in DEVICE_DEFAULTS.values())
        add(f"--{name}", type=COUNT, default=0, help=f"{meaning} (default: {cpu} on CPU, {cuda} on a GPU)")

    add = parser.add_argument_group("the contenders").add_argument
    add(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="in this order (default: all)"
    )
    add("--baseline", type=Path, help="another checkout, whose main.py runs as the contender `baseline`")
    add("--ranks", type=COUNT, default=1, help="the product's; the peers have one")
    add("--zero_stage", type=WHOLE, choices=range(4), default=0, help="the product's")
    add(
        "--product_flags",
        action="append",
        help="more flags for main.py, as in --product_flags='--compile'; each use adds a row",
    )
    add("--padded_batch", type=COUNT, default=16, help="the padded recipe's micro-batch (default: 16)")
    add(
        "--trl",
        nargs="+",
        type=_trl_name,
        default=["default"],
        help="TRL's settings, of which only the fastest is repeated: 'sweep', or a batch size with "
        "features, as in b32+grouped+compile. "
        + " ".join(f"{name}: {meaning}." for name, meaning in FEATURES.items()),
    )
    add(
        "--tune_allocator",
        nargs="?",
        choices=("no", "yes", "both"),
        const="yes",
        default="no",
        help="give the peers the product's allocator setting; both runs them with and without",
    )

    add = parser.add_argument_group("the runs").add_argument
    add("--repeats", type=COUNT, default=2, help="rounds, each of every contender in turn (default: 2)")
    add("--timeout", type=COUNT, default=900, help="seconds after which one run is ended (default: 900)")
    add("--deadline", type=COUNT, help="seconds after which the whole benchmark ends")
    add("--results", type=Path, default=Path("benchmark_results/compare"), help="default: %(default)s")
    add(
        "--work",
        type=Path,
        default=Path("benchmark_results/work"),
        help="keeps generated models and data for the next run (default: %(default)s)",
    )

    given = parser.parse_args(arguments)
    given.product_flags = given.product_flags or [""]
    given.max_seq_len = given.max_seq_len or LENGTHS[given.lengths].limit
    return BenchmarkOptions(
        **{option.name: getattr(given, option.name) for option in fields(BenchmarkOptions)}
    )
