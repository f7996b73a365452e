"""--init_adapter: loads a PEFT adapter or a checkpoint into a model, or says why it does not fit."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from utils.errors import UserError
from utils.model.base_model import LoadedModel
from utils.model.checkpoint_adapter import read_weights, trained_token_ids
from utils.model.experts.peft_layout import from_peft, wrapper_names
from utils.model.experts.stack import ADAPTER_SUFFIX, ExpertStack
from utils.model.tensor_names import PeftRenaming
from utils.settings import Settings
from utils.settings.adapter_config import (
    find_adapter_tokenizer,
    is_checkpoint,
    read_adapter_config,
    started_from,
)

PEFT_PREFIX = "base_model.model."
WEIGHTS_NAME = "adapter_model.safetensors"
TOKEN_ROWS_KEY = ".token_adapter.trainable_tokens_delta"  # the rows themselves, despite the name
ON_4BIT = {"base_quantization": "nf4"}
_FACTORS = {".lora_A.weight": ".lora_right_weight", ".lora_B.weight": ".lora_left_weight"}
_CHECKPOINT_ROWS = ".token_row"
_OTHER_MODEL = "Give the model that the adapter was trained on, and its --add_eot_token and --chat_template."


def was_trained_in_4bit(folder: Path) -> bool:
    if not (folder / WEIGHTS_NAME).is_file():
        return False
    with safe_open(folder / WEIGHTS_NAME, "pt") as opened:
        return ON_4BIT.items() <= (opened.metadata() or {}).items()


@dataclass(frozen=True)
class InitialAdapter:
    folder: Path
    tensors: dict[str, Tensor]  # under our names and in our layout
    token_rows: dict[str, tuple[list[int], Tensor]]  # by module: the ids of single trained rows, and the rows

    @property
    def token_ids(self) -> list[int]:
        return sorted({token for ids, _ in self.token_rows.values() for token in ids})


def _token_ids(folder: Path, module: str, count: int) -> list[int]:
    listed = read_adapter_config(folder).get("trainable_token_indices")
    if isinstance(listed, dict):  # a tied head has the rows of the embeddings
        listed = next(
            (ids for key, ids in listed.items() if module.endswith(key)), next(iter(listed.values()), None)
        )
    if not (
        isinstance(listed, list) and len(listed) == count and all(type(i) is int and i >= 0 for i in listed)
    ):
        raise UserError(f"In {folder}, trainable_token_indices does not list the {count} rows of {module}.")
    return listed


def _with_loaded_names(stored: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """A factor may be stored under the name that its layer has in the model's files."""
    renaming, modules = PeftRenaming(model), dict(model.named_modules())

    def fits(key: str) -> bool:
        return key.removeprefix(PEFT_PREFIX).partition(".lora_")[0].replace(".base_layer", "") in modules

    return {key if ".lora_" not in key or fits(key) else renaming.loaded(key): t for key, t in stored.items()}


def read_adapter(folder: Path, loaded: LoadedModel | None = None) -> InitialAdapter:
    """A PEFT adapter. Its keys may be those of the loaded model, or of the class that it is a part of."""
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
    tensors, token_rows = {}, {}
    rename = loaded.published.our_name if loaded and loaded.published else str
    if loaded and not loaded.published:
        stored = _with_loaded_names(stored, loaded.model)
    for key, tensor in stored.items():
        name = key.removeprefix(PEFT_PREFIX)
        if not name.endswith(tuple(_FACTORS)):  # there, it tells the adapters of one module apart
            name = name.replace(".base_layer.", ".")
        if name.endswith(TOKEN_ROWS_KEY):
            module = name.removesuffix(TOKEN_ROWS_KEY)
            token_rows[rename(module)] = _token_ids(folder, module, len(tensor)), tensor
            continue
        if factor := next(filter(name.endswith, _FACTORS), None):
            name, tensor = name.removesuffix(factor) + _FACTORS[factor], tensor.transpose(0, -1)
        # Beside single rows, PEFT saves the whole of embeddings that were resized.
        tensors[rename(name.replace(".token_adapter.", "."))] = tensor
    return InitialAdapter(folder, tensors, token_rows)


def _with_expert_layout(
    adapter: InitialAdapter, loaded: LoadedModel, stacks: Mapping[str, ExpertStack]
) -> InitialAdapter:
    rename = loaded.published.our_name if loaded.published else str
    listed = read_adapter_config(adapter.folder).get("target_parameters") or ()
    ends = tuple(f".{rename(str(target))}" for target in listed)
    targeted = {name: stack for name, stack in stacks.items() if f".{name}".endswith(ends)}
    tensors = dict(adapter.tensors)
    for name, wrapper in wrapper_names(targeted).items():
        keys = [wrapper + end for end in _FACTORS.values()]
        try:
            factors = from_peft(stacks[name], [tensors.pop(key).T for key in keys])
        except (KeyError, RuntimeError) as error:
            raise UserError(f"The adapter in {adapter.folder} does not fit {name}.", _OTHER_MODEL) from error
        tensors |= {name + ADAPTER_SUFFIX + end: t for end, t in zip(_FACTORS.values(), factors, strict=True)}
    return replace(adapter, tensors=tensors)


def read_initial(
    folder: Path, loaded: LoadedModel, settings: Settings, stacks: Mapping[str, ExpertStack]
) -> InitialAdapter:
    """A PEFT adapter or a checkpoint."""
    if not is_checkpoint(folder):
        return _with_expert_layout(read_adapter(folder, loaded), loaded, stacks)
    weights, start = read_weights(folder), started_from(folder)
    earlier = read_initial(start, loaded, settings, stacks) if start else InitialAdapter(folder, {}, {})
    flat_rows = {name: weights.pop(name) for name in list(weights) if name.endswith(_CHECKPOINT_ROWS)}
    token_rows = {}
    ids = sorted(trained_token_ids(folder, settings) | set(earlier.token_ids)) if flat_rows else []
    for name, values in flat_rows.items():
        module = name.removesuffix(_CHECKPOINT_ROWS)
        table = dict(loaded.model.named_modules()).get(module)
        if table is None or len(values) != len(ids) * table.weight.shape[1]:
            raise UserError(
                f"The token rows in {folder} are not those of this run's new tokens.", _OTHER_MODEL
            )
        token_rows[module] = ids, values.view(len(ids), -1)
    parameters = dict(loaded.model.named_parameters(remove_duplicate=False))
    retrained = {id(parameters[name]) for name in weights if name in parameters}  # under any tied name
    frozen = {name: t for name, t in earlier.tensors.items() if id(parameters.get(name)) not in retrained}
    return InitialAdapter(folder, frozen | weights, token_rows)


def vocabulary_size(folder: Path, loaded: LoadedModel) -> int:
    """How many rows the embeddings need for the tokens that came with an adapter."""
    if is_checkpoint(folder):  # its own new tokens follow from the flags
        start = started_from(folder)
        return vocabulary_size(start, loaded) if start else 0
    adapter, embeddings = read_adapter(folder, loaded), loaded.model.get_input_embeddings()
    name = next(name for name, module in loaded.model.named_modules() if module is embeddings)
    # Without rows or a tokenizer to account for them, larger embeddings are another model's.
    has_tokens = adapter.token_rows or find_adapter_tokenizer(folder)
    whole = len(adapter.tensors.get(f"{name}.weight", ())) if has_tokens else 0
    return max([whole, *(token + 1 for token in adapter.token_ids)])


def adapted_layers(model: Any, adapter: InitialAdapter, stacks: Mapping[str, ExpertStack]) -> list[str]:
    """The names of linear layers, and of the weights of experts."""
    tensors, folder = adapter.tensors, adapter.folder
    ends = tuple(_FACTORS.values())
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith(ends)))
    if not layers:
        raise UserError(f"The adapter in {folder} has no LoRA weights of linear layers.")
    of_experts = {name + ADAPTER_SUFFIX: name for name in stacks}
    modules = dict(model.named_modules()).keys() | of_experts
    for layer in layers:
        if layer not in modules:
            raise UserError(f"The adapter in {folder} is for {layer}, which this model lacks.", _OTHER_MODEL)
        if any(layer + end not in tensors for end in ends):
            raise UserError(f"The adapter in {folder} has only one of the two factors of {layer}.")
    return [of_experts.get(layer, layer) for layer in layers]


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


@torch.no_grad()
def load_adapter(model: Any, adapter: InitialAdapter) -> list[Tensor]:
    """On a meta model, only checks. Returns the parameters that it replaced whole."""
    _check_fit(model, adapter.tensors, adapter.folder)
    replaced = [model.get_parameter(name) for name in adapter.tensors]
    for parameter, tensor in zip(replaced, adapter.tensors.values(), strict=True):
        if not parameter.is_meta:
            parameter.data = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {name: module.weight for name, module in model.named_modules() if module in tables}
    for name, (ids, rows) in adapter.token_rows.items():
        if name not in weights or rows.shape[1:] != weights[name].shape[1:]:
            raise UserError(
                f"The adapter in {adapter.folder} has rows of {name} that do not fit.", _OTHER_MODEL
            )
        if not weights[name].is_meta:
            weights[name].data = (
                weights[name]
                .data.to(torch.float32, copy=True)
                .index_copy_(0, torch.tensor(ids), rows.float())
            )
    return replaced
