"""What is known before any contender runs: the machine, its matmul rate and the work in a token."""

import os
import platform
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.options import BenchmarkOptions
from benchmarks.peers.job import Job
from benchmarks.peers.model import adapted_experts, adapted_layers, trains_beside_adapters
from benchmarks.workload import data_folder, model_folder
from utils.data.batching.packing import collate
from utils.data.batching.prefixes import Prefixes
from utils.errors import UserError
from utils.settings.command_line import parse_settings

LIBRARIES = ("torch", "transformers", "deepspeed", "trl", "peft")


def matmul_rate(job: Job) -> float:
    """Operations a second in the matmul of a large feed-forward layer: the best of five bursts."""
    rows, width = (16384 if job.device.type == "cuda" else 2048), 2048
    inputs = torch.randn(rows, width, device=job.device, dtype=job.dtype)
    weight = torch.randn(4 * width, width, device=job.device, dtype=job.dtype)
    output = inputs @ weight.T
    repeats = 200 if job.device.type == "cuda" else 1
    seconds = []
    for _ in range(5):
        start = job.now()
        for _ in range(repeats):
            torch.mm(inputs, weight.T, out=output)
        seconds.append(job.now() - start)
    return 2 * rows * weight.numel() * repeats / min(seconds)


def operations_per_token(job: Job, share: bool = False) -> float:
    """The matmul operations that training needs for each token of the examples.

    Padding, masked scores, idle experts and gradient checkpointing do not count. With `share`, nor does what
    step1-sft leaves out: shared prefixes, and the last block's unscored rows. A weight costs 2 forward, 2 for
    its input's gradient and, if it trains, 2 for its own.
    """
    settings, depth = job.settings, job.config.num_hidden_layers
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(job.config)
    head = model.get_output_embeddings().weight
    head_trains = not settings.lora_dim or any(p is head for p in trains_beside_adapters(model, settings))
    costs = {
        name: layer.weight.numel() * (4 if settings.lora_dim else 6)
        + sum(layer.weight.shape) * settings.lora_dim * 6
        for name, layer in adapted_layers(model).items()
    }
    for name, weight in adapted_experts(model).items():  # only the experts that a token is routed to
        one = (
            weight[0].numel() * (4 if settings.lora_dim else 6)
            + sum(weight.shape[1:]) * settings.lora_dim * 6
        )
        costs[name] = one * job.config.num_experts_per_tok
    for_keys = sum(cost for name, cost in costs.items() if name.endswith(("k_proj", "v_proj", "c_attn")))
    heads = job.config.num_attention_heads
    width = heads * (getattr(job.config, "head_dim", None) or job.config.hidden_size // heads)
    operations = 0.0
    for step in job.steps:
        group = Prefixes.of(job.train, step, share)
        batch, tokens = collate(job.train, group, packed=True), group.computed_tokens
        tokens += 0 if share else len(step)  # the peers also feed each example's last token
        scored = np.unique(batch.predictors)
        keys, skipped_keys = (
            (batch.positions[:tokens] + 1).sum(),
            (np.delete(batch.positions[:tokens], scored) + 1).sum(),
        )
        operations += tokens * sum(costs.values()) + 12 * width * depth * keys  # two matmuls, each costing 6
        operations += len(batch.labels) * head.numel() * (6 if head_trains else 4)
        if share:
            operations -= (tokens - len(scored)) * (
                sum(costs.values()) - for_keys
            ) / depth + 12 * width * skipped_keys
    return operations / sum(job.train.lengths[step].sum() for step in job.steps)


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
        "matmul_rate": matmul_rate(job),
        "operations_per_token": operations_per_token(job),
        "operations_per_token_shared": operations_per_token(job, share=True),
        "mean_length": float(job.train.lengths.mean()),
        "eval_tokens": int(job.eval.lengths.sum()),
    }
