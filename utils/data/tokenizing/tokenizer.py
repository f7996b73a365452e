"""The model's tokenizer, with the end token and the chat template that the flags ask for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.data.cache import file_digest
from utils.data.tokenizing.markers import find_markers
from utils.data.tokenizing.template import CHATML, Template, built_in_template
from utils.errors import UserError
from utils.settings import Settings
from utils.settings.adapter_config import find_adapter_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ADDED_MARKERS = "sft_added_markers"  # an attribute, so that it is copied with the tokenizer but not saved


def load_tokenizer(settings: Settings) -> "PreTrainedTokenizerBase":
    from transformers import AddedToken, AutoTokenizer

    # An adapter may have been trained with tokens that its base model lacks.
    adapters_own = settings.init_adapter and find_adapter_tokenizer(settings.init_adapter)
    name = str(adapters_own or settings.model_name_or_path)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    # Without its files, transformers builds a tokenizer of special tokens and at most a word separator.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(
            f"{name} has no tokenizer files, so its tokenizer knows no words.",
            "Copy tokenizer.json and tokenizer_config.json into it from the model that it came from.",
        )
    if settings.add_eot_token:
        # Also where the vocabulary has it: only an added token is safe from being cut into pieces.
        tokenizer.add_tokens([AddedToken(settings.eot_token, special=True, normalized=False)], True)
    elif tokenizer.eos_token_id is None:
        raise UserError(
            f"The tokenizer of {name} has no end token, so the model could not learn to stop.",
            "Add --add_eot_token, or set eos_token in its tokenizer_config.json.",
        )
    if settings.chat_template_name == "model":
        if not tokenizer.chat_template:
            raise UserError(
                f"{name} has no chat template of its own.", "Give --chat_template chatml, or a file."
            )
    elif settings.chat_template_name == "chatml":
        _set_template(tokenizer, built_in_template(CHATML, tokenizer, end_token_id(tokenizer, settings)))
    elif settings.chat_template:
        _set_template(tokenizer, _read_template(settings.chat_template))
    return tokenizer


def _set_template(tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
    """Makes tokens of its markers, except those that the model knows as text from its own template."""
    from transformers import AddedToken

    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if tokenizer.chat_template:
        known.update(find_markers(Template(tokenizer, None)))
    tokenizer.chat_template = source
    markers = {
        marker: special
        for marker, special in find_markers(Template(tokenizer, None)).items()
        if marker not in known
    }
    for marker, special in markers.items():
        tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False)], special)
    vars(tokenizer)[_ADDED_MARKERS] = list(markers)


def added_markers(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    return vars(tokenizer).get(_ADDED_MARKERS, [])


def end_token_id(tokenizer: "PreTrainedTokenizerBase", settings: Settings) -> int:
    """The token that ends an example, unless a chat template has its own."""
    if settings.add_eot_token:
        return tokenizer.convert_tokens_to_ids(settings.eot_token)
    return tokenizer.eos_token_id


def new_token_ids(tokenizer: "PreTrainedTokenizerBase", settings: Settings) -> list[int]:
    """The tokens that the flags give a meaning. The model needs rows for them, and must learn those."""
    tokens = [settings.eot_token] * settings.add_eot_token + added_markers(tokenizer)
    return tokenizer.convert_tokens_to_ids(tokens)


def tokenizer_identity(tokenizer: "PreTrainedTokenizerBase") -> list[Any]:
    """Everything about a tokenizer that decides its tokens, for the key of the cache."""
    import tokenizers
    import transformers

    if hasattr(tokenizer, "backend_tokenizer"):
        rules: Any = tokenizer.backend_tokenizer.to_str()
    else:
        # One written in Python is its vocabulary, its options, and the files that those name.
        options = {name: str(value) for name, value in tokenizer.init_kwargs.items()}
        files = [Path(options[name]) for name in tokenizer.vocab_files_names if name in options]
        rules = [
            sorted(tokenizer.get_vocab().items()),
            options,
            [file_digest(f) for f in files if f.is_file()],
        ]
    versions = [transformers.__version__, tokenizers.__version__]
    return [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, versions]


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"--chat_template {path} cannot be read: {error}", "Give a Jinja file, saved as UTF-8."
        ) from error
    if "messages" not in template:
        raise UserError(
            f"--chat_template {path} never uses `messages`, so it would write no conversation.",
            "Give a Jinja file in the form of transformers' chat templates.",
        )
    return template
