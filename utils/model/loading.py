"""Open a model's weights."""

import copy
import logging
import os
import sys
from dataclasses import replace
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from utils.cpu.heap import drop_pages_between
from utils.errors import UserError
from utils.model.base_model import BaseModel, LoadedModel
from utils.model.configuration import loads_as_wrapper
from utils.model.four_bit import bitsandbytes, expected_layers, is_in_4bit, quantization_of, take_quantized
from utils.model.load_failures import explain_loading
from utils.model.scope import read_directly
from utils.model.tensor_names import converts_in_loading, find_published_class
from utils.settings import Settings

log = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if loads_as_wrapper(config) else AutoModelForCausalLM


def _require_trainable_form(config: Any, settings: Settings) -> None:
    name = settings.model_name_or_path
    if is_in_4bit(config):
        if not settings.lora_dim:
            raise UserError(
                f"{name} is quantized to 4 bits, so its weights cannot train.",
                "Add --lora_dim 16 to train adapters on it, or give the model that it was made from.",
            )
    elif quantization_of(config):
        raise UserError(
            f"{name} is quantized, in another format than bitsandbytes' 4 bits.",
            "Give the model that it was made from; --load_in_4bit quantizes that as it loads.",
        )


def build_meta_model(config: Any, settings: Settings) -> LoadedModel:
    """The model's modules and shapes, with no storage behind them."""
    _require_trainable_form(config, settings)
    with torch.device("meta"), explain_loading(settings.model_name_or_path):
        model = _auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
        )
    if any(hasattr(module, "backward_pass") for module in model.modules()):
        raise UserError(
            f"{type(model).__name__} has reversible layers, which run a backward pass of their own.",
            "Choose an ordinary decoder, such as OPT, Llama or Qwen.",
        )
    in_4bit = expected_layers(model, config) if is_in_4bit(config) else {}
    return LoadedModel(model, find_published_class(model, config), in_4bit=in_4bit)


def load_model(config: Any, settings: Settings) -> LoadedModel:
    """The model in its stored dtype, so that its weights are maps of the files and not copies."""
    # For a Hub model stored as .bin, transformers would fetch a second copy in the background.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()  # a download can take minutes
    # In transformers 5.17, the default attention leaves a softcap out without a word.
    softcapped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    takes_4bit = is_in_4bit(config) and bool(settings.lora_dim)  # without adapters, transformers runs it
    if is_in_4bit(config):
        bitsandbytes()
    with explain_loading(settings.model_name_or_path):
        model, report = _auto_class(config).from_pretrained(
            settings.model_name_or_path,
            config=config,
            dtype="auto",
            device_map="cpu" if takes_4bit else None,
            attn_implementation="eager" if softcapped else None,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            # Where `kernels` is installed, transformers would fetch code from the Hub, and put it in place of
            # our layers at each switch between training and evaluation.
            use_kernels=False,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{settings.model_name_or_path} lacks {len(missing)} tensors, such as {missing[0]}.",
            "They would start at random. Check that the weights belong to this config.json and are complete.",
        )
    if converts_in_loading(model) and not takes_4bit:
        drop_pages_between([*model.parameters(), *model.buffers()])
    in_4bit = take_quantized(model, read_directly(model, also_dtype=True)) if takes_4bit else {}
    return LoadedModel(model, find_published_class(model, config), in_4bit=in_4bit)


def open_model(config: Any, settings: Settings) -> LoadedModel:
    """`load_model` for a run that saves its result, which the export makes from the base's files."""
    loaded, name = load_model(config, settings), settings.model_name_or_path
    with explain_loading(name):
        files = BaseModel(name, loaded.model, getattr(config, "transformers_weights", None))
    if not settings.save_adapter_only:
        log.info(files.describe())
    return replace(loaded, files=files)


def check_token_ids(model: Any, largest_token_id: int) -> None:
    """On a GPU, an id outside a table would end the run with an error that names something else."""
    rows = min(len(module.weight) for module in (model.get_input_embeddings(), model.get_output_embeddings()))
    if largest_token_id >= rows:
        raise UserError(
            f"The data has token id {largest_token_id:,}, but the model has only {rows:,} embeddings.",
            "The tokenizer is not this model's, or had tokens added without resizing the model.",
        )
