"""A model as a run would have it, without the run."""

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch.nn import functional as F

from benchmarks import on_paper
from tests import reference
from utils.data.batching import packing
from utils.data.batching.prefixes import Prefixes
from utils.model.base_model import LoadedModel
from utils.settings import Settings


def transform(model, settings=None, new_token_ids=()):
    settings = settings or Settings(model_name_or_path="model")
    loaded = model if isinstance(model, LoadedModel) else LoadedModel(model)
    return on_paper.transform(loaded, settings, new_token_ids)


def collate(examples, chosen, packed, share=False):
    return packing.collate(examples, Prefixes.of(examples, chosen, share), packed)


def summed_loss(model, examples):
    """The reference: the model's own forward pass, on one whole example at a time."""
    total = 0
    for index in range(len(examples)):
        tokens, scored = (torch.from_numpy(array.copy()) for array in examples[index])
        logits = model(input_ids=tokens[None].long()).logits[0, :-1]
        total = total + F.cross_entropy(logits[scored[1:]], tokens[scored].long(), reduction="sum")
    return total


def starting_adapter(model_folder, folder, rank):
    """A PEFT adapter with the values that a run of this rank starts from."""
    settings = Settings(model_name_or_path=str(model_folder), lora_dim=rank, only_optimize_lora=True)
    adapter = transform(reference.load(model_folder), settings).peft_adapter()
    save_file(
        {f"base_model.model.{k}": v for k, v in adapter.tensors.items()}, folder / "adapter_model.safetensors"
    )
    LoraConfig(**adapter.config).save_pretrained(folder)
    return folder
