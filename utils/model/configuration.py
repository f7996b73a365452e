"""Reads a model's configuration, and refuses within seconds a model that could not be trained."""

import logging
import re
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    PretrainedConfig,
)

from utils.cpu.heap import cache_kernels_for_experts
from utils.errors import UserError
from utils.hub import require_hub_file
from utils.model import model_folder
from utils.model.load_failures import explain_loading, needs_remote_code
from utils.settings import Settings

_log = logging.getLogger(__name__)

_DROPOUT_RATE = re.compile(r"dropout|pdrop|(^|_)drop_rate")
_POSITION_LIMITS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)
_OTHER_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice|MaskedLM)$")
# transformers lists these as causal LMs and not as masked ones, yet they look ahead by default.
_BIDIRECTIONAL = ("xlnet", "bert-generation")


def _require_model(name: str) -> None:
    path = Path(name)
    if name and path.is_dir():
        return model_folder.require_config(path)
    if path.is_file():
        raise UserError(
            f"--model_name_or_path {name!r} is a file.", "Give the folder that holds the model's config.json."
        )
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        where = "" if path.is_absolute() else f" in {str(Path.cwd())!r}"
        raise UserError(
            f"There is no folder {name!r}{where}.",
            "Give --model_name_or_path a model's folder, or a Hub name such as facebook/opt-1.3b.",
        ) from None
    try:
        require_hub_file(name, "config.json")
    except hub_errors.RemoteEntryNotFoundError:
        raise UserError(
            f"The repository {name!r} has no config.json, so it is not a whole transformers model.",
            "If it holds an adapter or GGUF files, give the model that they were made from.",
        ) from None


def _has_own_code(config: PretrainedConfig) -> bool:
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})


def loads_as_wrapper(config: PretrainedConfig) -> bool:
    """Whether transformers offers this text decoder only inside a model that also takes images."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _has_own_code(config):
        return False
    text = config.get_text_config()
    is_decoder = text is not config and not getattr(text, "is_encoder_decoder", False)
    return is_decoder and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _require_causal(name: str, config: PretrainedConfig, trust_remote_code: bool) -> None:
    built_in = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or loads_as_wrapper(config)
    own_code = _has_own_code(config)
    if own_code and not built_in and not trust_remote_code:
        raise needs_remote_code(name)
    # BERT and BART have causal variants in transformers, so they would load and train to no purpose.
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING or config.model_type in _BIDIRECTIONAL
    looks_ahead = masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    # As in EmbeddingGemma. Gemma 4 has "vision" here, which leaves text causal.
    looks_ahead |= getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    other_head = next(filter(_OTHER_HEAD.search, config.architectures or ()), None)
    if config.is_encoder_decoder or looks_ahead or other_head or not (built_in or own_code):
        raise UserError(
            f"{name!r} is a {other_head or config.model_type} model, not a causal language model.",
            "Choose a decoder-only model that predicts the next token, such as OPT, Llama or Qwen.",
        )


def set_dropout(config: PretrainedConfig | dict[str, Any], rate: float) -> int:
    """Set every dropout rate, in nested configurations too. Returns how many there are."""
    count = 0
    values = config if isinstance(config, dict) else vars(config)
    for key, value in list(values.items()):
        if isinstance(value, PretrainedConfig | dict):
            count += set_dropout(value, rate)
        elif type(value) in (int, float) and _DROPOUT_RATE.search(str(key)):
            count += 1
            if isinstance(config, dict):
                config[key] = rate
                continue
            try:
                setattr(config, key, type(value)(0) if rate == 0 else rate)
            except hub_errors.StrictDataclassError:
                # MPT types a rate as int. Forcing it would save a model that does not load.
                _log.warning("--dropout leaves %s at %s: transformers refuses %s there.", key, value, rate)
    return count


def load_config(settings: Settings) -> PretrainedConfig:
    name = settings.model_name_or_path
    with explain_loading(name):
        _require_model(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
        _require_causal(name, config, settings.trust_remote_code)
        if Path(name).is_dir() and settings.preview_data is None:
            model_folder.require_weights(Path(name), getattr(config, "transformers_weights", None))
    if any("expert" in key and value for key, value in vars(config.get_text_config()).items()):
        cache_kernels_for_experts()
    if settings.dropout is not None and not set_dropout(config, settings.dropout):
        _log.warning("--dropout does nothing: this model has no dropout rate.")
    return config


def position_limit(config: PretrainedConfig) -> int | None:
    """The longest sequence that the model takes, or None if it has no limit (Bloom, Mamba)."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in _POSITION_LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def length_limits(config: PretrainedConfig) -> list[int]:
    """The lengths above which the model treats all of a sequence's tokens otherwise, as LongRoPE does."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    key, limits = "original_max_position_embeddings", set()
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):  # by type of layer
        if "long_factor" in part or "long_mscale" in part:
            limits.add(part.get(key) or getattr(text, key, None))
    return sorted(filter(None, limits))


def has_dropout(model: Any) -> bool:
    configured = (rate for name, rate in model.config.get_text_config().to_dict().items() if "drop" in name)
    of_modules = (getattr(module, name, None) for module in model.modules() for name in ("p", "dropout"))
    return any(isinstance(rate, float) and rate > 0 for rate in (*configured, *of_modules))
