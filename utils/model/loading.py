"""Open a model's weights, and move them to the device one at a time."""

import copy
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from torch import nn
from transformers import AutoModelForCausalLM

from utils.cpu.heap import drop_file_pages
from utils.errors import UserError
from utils.model.load_failures import explain_loading
from utils.model.quantized import layers_to_pack, pack
from utils.settings import Settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def build_meta_model(config: Any, settings: Settings) -> Any:
    """The model's modules and shapes, with no storage behind them."""
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{settings.model_name_or_path} is quantized.",
            "Give the model that it was made from; --load_in_4bit quantizes that as it loads.",
        )
    with torch.device("meta"), explain_loading(settings.model_name_or_path):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
        )


def open_model(config: Any, settings: Settings) -> Any:
    """The model in its stored dtype, so that its weights are maps of the files and not copies."""
    # For a Hub model stored as .bin, transformers would fetch a second copy in the background.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()  # a download can take minutes
    # In transformers 5.17, the default attention leaves a softcap out without a word.
    softcapped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with explain_loading(settings.model_name_or_path):
        model, report = AutoModelForCausalLM.from_pretrained(
            settings.model_name_or_path,
            config=config,
            dtype="auto",
            attn_implementation="eager" if softcapped else None,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{settings.model_name_or_path} lacks {len(missing)} tensors, such as {missing[0]}.",
            "They would start at random. Check that the weights belong to this config.json and are complete.",
        )
    return model


@torch.no_grad()
def grow_embeddings(model: Any, token_id: int) -> None:
    """New rows start at the mean of the old ones, which hardly changes the model's predictions."""
    rows = len(model.get_input_embeddings().weight)
    if token_id >= rows:
        model.resize_token_embeddings(token_id + 1, mean_resizing=False)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in module.parameters():
                parameter[rows:] = parameter[:rows].mean(0)


def check_token_ids(model: Any, largest_token_id: int) -> None:
    """On a GPU, an id outside a table would end the run with an error that names something else."""
    rows = min(len(module.weight) for module in (model.get_input_embeddings(), model.get_output_embeddings()))
    if largest_token_id >= rows:
        raise UserError(
            f"The data has token id {largest_token_id:,}, but the model has only {rows:,} embeddings.",
            "The tokenizer is not this model's, or had tokens added without resizing the model.",
        )


def place(
    model: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    partition: Callable[[nn.Parameter], None] | None,
    leave: Iterable[nn.Parameter] = (),
) -> None:
    """Frozen weights take `dtype` and trainable ones fp32. Under ZeRO-3 each is partitioned as it arrives."""
    parameters = {id(parameter): parameter for parameter in model.parameters()}
    for parameter in leave:
        parameters.pop(id(parameter), None)
    for layer in layers_to_pack(model):
        stored = parameters.pop(id(layer.weight)).data
        pack(layer, dtype, device)
        drop_file_pages(stored)
        if partition:
            partition(layer.weight)
            partition(layer.weight_scales)
    for parameter in parameters.values():
        stored = parameter.data
        wanted = (
            torch.float32
            if parameter.requires_grad
            else dtype
            if stored.is_floating_point()
            else stored.dtype
        )
        # Moved first, because a GPU converts far faster than the host.
        parameter.data = stored.to(device).to(wanted, copy=device.type == "cpu").contiguous()
        drop_file_pages(stored)
        if partition:
            partition(parameter)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, copy=True))
