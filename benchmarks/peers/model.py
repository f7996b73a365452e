"""The peers' model, trainable set and optimizer. They share no code with the product's."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from benchmarks.peers.job import Job
from utils.settings import Settings


def blocks(model: nn.Module) -> nn.ModuleList:
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)


def adapted_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers of the decoder blocks, GPT-2's transposed ones too."""
    inside = set(blocks(model).modules())
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear | Conv1D)
    }


def adapted_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of fused experts, which PEFT adapts through `target_parameters`."""
    return {name: p for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name}


def trains_beside_adapters(model: nn.Module, settings: Settings) -> list[torch.Tensor]:
    if settings.only_optimize_lora:
        return []
    embeddings = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return [*embeddings, *(parameter for parameter in model.parameters() if parameter.ndim == 1)]


def initial_adapters(job: Job, input_widths: list[int]) -> Iterator[torch.Tensor]:
    """DeepSpeed-Chat's `[in, rank]` matrices, uniform in ±1/√rank, and the same for every peer."""
    rank = job.settings.lora_dim
    generator = torch.Generator().manual_seed(job.settings.seed)
    for width in input_widths:
        yield torch.empty(width, rank).uniform_(-(rank**-0.5), rank**-0.5, generator=generator)


def load_base(job: Job, attention: str | None = None, in_8bit: bool = False) -> transformers.PreTrainedModel:
    transformers.set_seed(job.settings.seed)
    return transformers.AutoModelForCausalLM.from_pretrained(
        job.settings.model_name_or_path,
        config=job.config,
        dtype=job.dtype,
        attn_implementation=attention,
        device_map=job.device,
        quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True) if in_8bit else None,
    )


def load_for_autocast(job: Job, attention: str | None = None, in_8bit: bool = False) -> nn.Module:
    """The model with PEFT's adapters, if any: what trains is fp32, and the rest has the job's dtype."""
    # Weights that train must not pass through 16 bits: on that grid, autocast hides their first updates.
    model = load_base(job if job.settings.lora_dim else replace(job, dtype=torch.float32), attention, in_8bit)
    if job.settings.lora_dim:
        import peft

        layers = adapted_layers(model)
        others = trains_beside_adapters(model, job.settings)
        transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=job.settings.lora_dim,
            lora_alpha=1,
            target_modules=list(layers),
            target_parameters=list(adapted_experts(model)) or None,
            fan_in_fan_out=transposed,
        )
        model = peft.get_peft_model(model, config)
        wrapped = [model.base_model.model.get_submodule(name) for name in layers]
        values = initial_adapters(job, [layer.in_features for layer in wrapped])
        for layer, value in zip(wrapped, values, strict=True):
            layer.lora_A["default"].weight.data.copy_(value.T)
            layer.cast_input_dtype_enabled = False  # autocast would only cast the fp32 copy back
        bound = job.settings.lora_dim**-0.5
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.ParamWrapper):
                module.lora_A["default"].weight.data.uniform_(-bound, bound)
        for parameter in others:
            parameter.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def make_optimizer(
    job: Job, model: nn.Module
) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LRScheduler]:
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for name, p in trainable if "lora_" in name], "lr": job.settings.lora_learning_rate},
        {"params": [p for name, p in trainable if "lora_" not in name], "lr": job.settings.learning_rate},
    ]
    optimizer = torch.optim.AdamW(
        [group for group in groups if group["params"]], betas=(0.9, 0.95), weight_decay=0, fused=True
    )
    return optimizer, transformers.get_scheduler("cosine", optimizer, 0, len(job.steps))
