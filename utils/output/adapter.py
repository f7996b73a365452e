"""Write the adapters, and whatever else was trained, in PEFT's format."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora import full_shape, gathered, is_linear, lora_layers
from utils.model.initial_adapter import ON_4BIT, PEFT_PREFIX, WEIGHTS_NAME
from utils.model.quantized import layers_to_pack
from utils.output.merged import final_value
from utils.settings.adapter_config import CONFIG_NAME


@torch.no_grad()
def save_adapter(model: Any, base_name: str, folder: Path | None) -> None:
    """Every rank calls this, for ZeRO-3's sake; all but one give no folder."""
    layers = lora_layers(model)
    tensors: dict[str, Tensor] = {}
    whole_modules, biases_trained = [], False

    def add(key: str, tensor: Tensor) -> None:
        if folder:
            tensors[PEFT_PREFIX + key] = tensor.detach().to("cpu", copy=True).contiguous()

    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        # What came with --init_adapter differs from the base model too, even if it is frozen now.
        carried = getattr(module, "from_adapter", ())
        trained = [name for name, parameter in own.items() if parameter.requires_grad or name in carried]
        with gathered(own.values() if trained else ()):
            if prefix in layers:
                add(f"{prefix}.lora_A.weight", module.lora_right_weight.T)
                add(f"{prefix}.lora_B.weight", module.lora_left_weight.T)
                if "weight" in trained:
                    add(f"{prefix}.base_layer.weight", module.weight)
                if "bias" in trained:
                    add(f"{prefix}.base_layer.bias", module.bias)
                    biases_trained = True
            elif trained == ["bias"] and is_linear(module):
                add(f"{prefix}.bias", module.bias)
                biases_trained = True
            elif trained:
                for name in own.keys() - {"token_row"}:
                    add(f"{prefix}.{name}", final_value(module, name))
                if next(module.children(), None) is None:
                    whole_modules.append(prefix)
    if folder is None:
        return
    first = next(iter(layers.values()))
    rank = full_shape(first.lora_right_weight)[1]
    alpha = model.lora_scaling_options["lora_alpha"]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(base_name).resolve()) if Path(base_name).is_dir() else base_name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "use_rslora": model.lora_scaling_options["use_rslora"],
        "lora_dropout": first.lora_dropout.p,
        "fan_in_fan_out": first.in_by_out,
        "target_modules": list(layers),
        "bias": "all" if biases_trained else "none",
        "modules_to_save": whole_modules or None,
        "inference_mode": True,
    }
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embeddings.weight is head.weight and embeddings in map(model.get_submodule, whole_modules):
        config["ensure_weight_tying"] = True
    folder.mkdir()
    metadata = {"format": "pt"} | (ON_4BIT if layers_to_pack(model) else {})
    save_file(tensors, folder / WEIGHTS_NAME, metadata=metadata)
    # Last, so that its presence shows the adapter to be complete.
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2))
