"""Plain PyTorch, transformers and PEFT: one unpadded example at a time, and none of our arithmetic."""

import math

import numpy as np
import torch
from peft import PeftModel
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from utils.data.batching.steps import training_steps
from utils.data.prepare import prepare_data
from utils.settings.command_line import parse_settings


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def rows_of(examples):
    return [torch.from_numpy(np.array(examples[index][0])).long() for index in range(len(examples))]


def read_rows(model_folder, data_folder):
    """Train and evaluation rows. The data tests check these tokens against their own reference."""
    settings = parse_settings(["--model_name_or_path", str(model_folder), "--data_path", str(data_folder)])
    data = prepare_data(settings, AutoTokenizer.from_pretrained(model_folder), 320)
    return rows_of(data.train), rows_of(data.eval)


def mean_loss(model, rows):
    losses = [
        F.cross_entropy(model(input_ids=row[None]).logits[0, :-1], row[1:], reduction="sum") for row in rows
    ]
    return sum(losses) / sum(len(row) - 1 for row in rows)


def train(model, rows, per_step, steps, rate, adapter_rate=None, decay=0.0, clip=1.0, warmup=0):
    """Returns the loss of each step."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {
            "params": [p],
            "lr": adapter_rate if "lora_" in name else rate,
            "weight_decay": decay * (p.dim() > 1),
        }
        for name, p in trained
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda n: n / warmup if n < warmup else (1 + math.cos(math.pi * (n - warmup) / (steps - warmup))) / 2,
    )
    losses = []
    for step in training_steps(len(rows), per_step, steps, seed=1234):
        loss = mean_loss(model, [rows[index] for index in step.examples])
        loss.backward()
        torch.nn.utils.clip_grad_norm_([p for _, p in trained], clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def with_adapter(model_folder, adapter_folder, train_others):
    """PEFT's LoRA from the given starting adapters, beside which all but the wrapped weights may train."""
    model = PeftModel.from_pretrained(load(model_folder), adapter_folder, is_trainable=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or (train_others and "base_layer.weight" not in name))
    return model
