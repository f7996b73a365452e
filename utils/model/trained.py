"""Opens what a run leaves, for use without training: a model, an adapter or a checkpoint."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from utils.checkpoint_format import read_state
from utils.data.prepare import prepare_data, restore_tokenizer_state
from utils.data.tokenizing.prompt_form import recall_form
from utils.data.tokenizing.tokenizer import load_tokenizer, new_token_ids
from utils.errors import UserError, first_line
from utils.model.base_model import LoadedModel
from utils.model.checkpoint_adapter import copy_weights, require_intact
from utils.model.configuration import load_config, position_limit
from utils.model.initial_adapter import read_adapter, was_trained_in_4bit
from utils.model.load_failures import explain_loading
from utils.model.transforms.base import Placement
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices
from utils.settings import Settings
from utils.settings.adapter_config import (
    CONFIG_NAME,
    checkpoint_template,
    find_adapter,
    is_checkpoint,
    read_adapter_config,
    with_adapter_settings,
)
from utils.settings.flags import WITHOUT_LORA
from utils.settings.from_checkpoint import checkpoint_settings, run_settings
from utils.settings.hub_names import hub_snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    settings: Settings  # those that would load it for training
    config: Any
    tokenizer: Any
    full_checkpoint: Path | None  # of full fine-tuning, whose weights replace those of the model

    def transform(self, loaded: LoadedModel) -> TransformedModel:
        """All but the adapters is frozen, and so takes no fp32 copy."""
        model, settings = loaded.model.requires_grad_(False), self.settings
        # An adapter of release 0.1.0 holds whole embeddings, which may have grown by its end token.
        stops = recall_form(self.tokenizer)[1] if settings.init_adapter else []
        known = len(model.get_input_embeddings().weight)
        grown = {token for token in [*stops, *new_token_ids(self.tokenizer, settings)] if token >= known}
        if grown and self.full_checkpoint:  # it has these rows with the others, so none is to be kept apart
            model.resize_token_embeddings(max(grown) + 1, mean_resizing=False)
            grown = set()
        return TransformedModel(loaded, settings, Choices(adapters_only=True), sorted(grown))

    def place(self, transformed: TransformedModel, placement: Placement) -> None:
        # Prepacked copies would be those of the base model, which the checkpoint's weights then replace.
        prepack = placement.prepack and not self.full_checkpoint
        transformed.place(replace(placement, prepack=prepack, backward=False))
        if self.full_checkpoint:
            copy_weights(self.full_checkpoint, transformed.model)


def checkpoint_tokenizer(checkpoint: Path, settings: Settings, config: Any) -> Any:
    """As the checkpoint's run would have saved it. `settings` are that run's."""
    stored = read_state(checkpoint).get("tokenizer")
    with explain_loading(settings.model_name_or_path):
        # Release 0.1.0 made no tokens of a template's markers.
        tokenizer = load_tokenizer(settings if stored else replace(settings, chat_template=None))
    if stored:
        restore_tokenizer_state(tokenizer, stored)
        return tokenizer
    if settings.chat_template:
        with suppress(UserError):
            tokenizer.chat_template = load_tokenizer(settings).chat_template
        if not settings.chat_template.is_file():
            log.warning("WARNING: the run's chat template, %s, is no longer there.", settings.chat_template)
    try:
        prepare_data(settings, tokenizer, position_limit(config))
    except UserError as error:
        log.warning(
            "The checkpoint does not record the form of its prompts, and its data cannot be read: %s\n"
            "The tokenizer's own chat template and end token are used.",
            first_line(error),
        )
    return tokenizer


def _base_of(adapter: Path) -> str:
    base = read_adapter_config(adapter).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        raise UserError(
            f"The base model of the adapter in {adapter}, {base!r}, is not there.",
            f"Correct base_model_name_or_path in its {CONFIG_NAME}.",
        )
    with suppress(UserError):  # the run may have read it from a cache other than the usual one
        folder = run_settings(adapter.absolute().parent).get("model_name_or_path", "")
        if (snapshot := hub_snapshot(folder)) and snapshot.name == base and Path(folder).is_dir():
            return folder
    return base


def _with_adapter(settings: Settings, base: str, adapter: Path, in_4bit: bool) -> Settings:
    own = with_adapter_settings({"init_adapter": adapter})
    own |= {
        "only_optimize_lora": True,
        "lora_module_name": (),
        "load_in_4bit": in_4bit or settings.load_in_4bit,
    }
    return replace(settings, model_name_or_path=base, **own)


def find_trained(settings: Settings) -> TrainedModel:
    """Reads no weights of the model, but refuses a damaged adapter or checkpoint."""
    folder, full_checkpoint = Path(settings.model_name_or_path), None
    is_model = (folder / "config.json").is_file()
    if not is_model and settings.init_adapter and (is_checkpoint(folder) or find_adapter(folder)):
        raise UserError(
            f"{folder} is not a whole model, so --init_adapter cannot be put on it.",
            "Give the adapter's base model, or leave out --init_adapter.",
        )
    if not is_model and is_checkpoint(folder):
        require_intact(folder)
        run = replace(checkpoint_settings(folder), trust_remote_code=settings.trust_remote_code)
        settings = replace(settings, chat_template=checkpoint_template(folder))
        settings = replace(settings, add_eot_token=run.add_eot_token, eot_token=run.eot_token)
        if run.lora_dim:
            settings = _with_adapter(settings, run.model_name_or_path, folder, run.load_in_4bit)
        else:
            settings = replace(settings, model_name_or_path=run.model_name_or_path, **WITHOUT_LORA)
            full_checkpoint = folder
        config = load_config(settings)
        return TrainedModel(settings, config, checkpoint_tokenizer(folder, run, config), full_checkpoint)
    if not is_model and (adapter := find_adapter(folder)):
        base = _base_of(adapter)
        read_adapter(adapter)
        settings = _with_adapter(settings, base, adapter, was_trained_in_4bit(adapter))
    config = load_config(settings)
    with explain_loading(str(folder)):
        tokenizer = load_tokenizer(settings)
    if settings.init_adapter and is_checkpoint(settings.init_adapter):
        stored = read_state(settings.init_adapter).get("tokenizer")
        if stored and settings.chat_template == checkpoint_template(settings.init_adapter):
            restore_tokenizer_state(tokenizer, stored)
    return TrainedModel(settings, config, tokenizer, None)
