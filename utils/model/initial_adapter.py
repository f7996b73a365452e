"""--init_adapter: put a PEFT adapter's tensors into a model, or say why they do not fit it."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from utils.errors import UserError
from utils.settings.adapter_config import read_adapter_config

PEFT_PREFIX = "base_model.model."
WEIGHTS_NAME = "adapter_model.safetensors"
ON_4BIT = {"base_quantization": "nf4"}
_FACTORS = {".lora_A.weight": ".lora_right_weight", ".lora_B.weight": ".lora_left_weight"}
_OTHER_MODEL = "Give the model that the adapter was trained on, and --add_eot_token if it had that flag."


def was_trained_in_4bit(folder: Path) -> bool:
    if not (folder / WEIGHTS_NAME).is_file():
        return False
    with safe_open(folder / WEIGHTS_NAME, "pt") as opened:
        return ON_4BIT.items() <= (opened.metadata() or {}).items()


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """Its tensors, under our names and in our layout."""
    files = (folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    path = next((file for file in files if file.is_file()), None)
    if path is None:
        raise UserError(f"{folder} has no adapter_model.safetensors.", "Copy the whole adapter folder.")
    try:
        stored = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
    except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{path} is damaged, is a Git LFS pointer, or holds more than tensors.",
            "Fetch the adapter again.",
        ) from error
    tensors = {}
    for key, tensor in stored.items():
        name = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        if factor := next(filter(name.endswith, _FACTORS), None):
            name, tensor = name.removesuffix(factor) + _FACTORS[factor], tensor.transpose(0, -1)
        tensors[name] = tensor
    return tensors


def adapted_layers(model: Any, tensors: dict[str, Tensor], folder: Path) -> list[str]:
    ends = tuple(_FACTORS.values())
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith(ends)))
    if not layers:
        raise UserError(f"The adapter in {folder} has no LoRA weights of linear layers.")
    modules = dict(model.named_modules())
    for layer in layers:
        if layer not in modules:
            raise UserError(f"The adapter in {folder} is for {layer}, which this model lacks.", _OTHER_MODEL)
        if any(layer + end not in tensors for end in ends):
            raise UserError(f"The adapter in {folder} has only one of the two factors of {layer}.")
    return layers


def _check_fit(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in tensors.items():
        if name not in parameters:
            raise UserError(
                f"The adapter in {folder} holds {name}, for which this model has no place.",
                "LoRA on embeddings is not supported. Merge the adapter with PEFT, and use that model.",
            )
        if tensor.shape != parameters[name].shape:
            raise UserError(
                f"In the adapter in {folder}, {name} is {list(tensor.shape)}, "
                f"but this model needs {list(parameters[name].shape)}.",
                _OTHER_MODEL,
            )
    owners = defaultdict(list)
    for name, parameter in parameters.items():
        owners[id(parameter)].append(name)
    stays_tied = read_adapter_config(folder).get("ensure_weight_tying")
    for names in (names for names in owners.values() if len(names) > 1):
        given = [tensors[name] for name in names if name in tensors]
        is_partial = 0 < len(given) < len(names) and not stays_tied
        if is_partial or any(not torch.equal(tensor, given[0]) for tensor in given):
            raise UserError(
                f"The adapter in {folder} trained {' and '.join(names)} apart, but this model ties them.",
                "Merge it with PEFT, save that with tie_word_embeddings false, and use that model.",
            )


def load_adapter(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """On an outline, only checks. Notes what else was replaced, which the next adapter must carry too."""
    _check_fit(model, tensors, folder)
    replaced = set()
    for name, tensor in tensors.items():
        parameter = model.get_parameter(name)
        if not parameter.is_meta:
            parameter.data = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not name.endswith(tuple(_FACTORS.values())):
            replaced.add(id(parameter))
    for module in model.modules():
        if names := [n for n, p in module.named_parameters(recurse=False) if id(p) in replaced]:
            module.from_adapter = names
