"""What is known before any contender runs: the machine, its matrix rate and the work in a token."""

import os
import platform
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.options import BenchmarkOptions
from benchmarks.peers.job import Job
from benchmarks.peers.model import adapted_layers, trains_beside_adapters
from benchmarks.workload import data_folder, model_folder
from utils.errors import UserError
from utils.settings.command_line import parse_settings

LIBRARIES = ("torch", "transformers", "deepspeed", "trl", "peft")


def matrix_rate(job: Job) -> float:
    """Operations a second in the product of a wide feed-forward layer: the best of five bursts."""
    rows, width = (16384 if job.device.type == "cuda" else 2048), 2048
    inputs = torch.randn(rows, width, device=job.device, dtype=job.dtype)
    weight = torch.randn(4 * width, width, device=job.device, dtype=job.dtype)
    output = inputs @ weight.T
    products = 200 if job.device.type == "cuda" else 1
    seconds = []
    for _ in range(5):
        start = job.now()
        for _ in range(products):
            torch.mm(inputs, weight.T, out=output)
        seconds.append(job.now() - start)
    return 2 * rows * weight.numel() * products / min(seconds)


def operations_per_token(job: Job) -> float:
    """The matrix operations that training needs, with no padding, masked scores or recomputation.

    A weight costs 2 forward, 2 for its input's gradient and, if it trains, 2 for its own.
    """
    settings = job.settings
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(job.config)
    layers = [layer.weight for layer in adapted_layers(model).values()]
    head = model.get_output_embeddings().weight
    head_trains = not settings.lora_dim or any(
        parameter is head for parameter in trains_beside_adapters(model, settings)
    )
    blocks = sum(weight.numel() for weight in layers) * (4 if settings.lora_dim else 6)
    adapters = sum(sum(weight.shape) for weight in layers) * settings.lora_dim * 6
    lengths = job.train.lengths
    context = (lengths * (lengths + 1) / 2).sum() / lengths.sum()
    heads = job.config.num_attention_heads
    width = heads * (getattr(job.config, "head_dim", None) or job.config.hidden_size // heads)
    attention = 12 * context * width * job.config.num_hidden_layers  # two products, each costing 6
    return float(blocks + adapters + attention + head.numel() * (6 if head_trains else 4))


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    details = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in details if line.startswith("model name")]
    return f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}"


def survey(options: BenchmarkOptions) -> tuple[BenchmarkOptions, dict[str, Any]]:
    """Makes what is missing, and fills the token cache so that no contender pays for tokenizing."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = options.on_device(device)
    per_step = options.examples_per_step
    if per_step % options.ranks:
        raise UserError(f"{per_step} examples a step cannot be shared evenly by {options.ranks} ranks.")
    if device == "cpu" and options.dtype == "fp16":
        raise UserError("fp16 needs a GPU.", "Use --dtype bf16 or --dtype fp32.")
    rows = (per_step * (options.warmup_steps + options.steps), options.eval_examples)
    model = options.model or str(model_folder(options.work, options.shape))
    data = options.data or str(data_folder(options.work, model, options.lengths, rows, per_step))
    options = replace(options, model=model, data=data)
    job = Job.load(parse_settings(options.shared_flags()))
    if len(job.train) < rows[0] or not len(job.eval):
        raise UserError(
            f"The benchmark needs {rows[0]} examples to train on and some to evaluate; "
            f"{data} has {len(job.train)} and {len(job.eval)}.",
            "Lower --steps or --examples_per_step, or give more data.",
        )
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    return options, {
        "date": time.strftime("%Y-%m-%d"),
        "device": device,
        "hardware": describe_hardware(job.device),
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
        "matrix_rate": matrix_rate(job),
        "operations_per_token": operations_per_token(job),
        "mean_length": float(job.train.lengths.mean()),
        "eval_tokens": int(job.eval.lengths.sum()),
    }
