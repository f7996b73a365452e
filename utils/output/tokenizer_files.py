"""Applies what a run changed in the tokenizer to copies of the base's own tokenizer files.

`save_pretrained` would write files that older versions of transformers cannot load, and drop the others.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from utils.data.tokenizing.prompt_form import FORM_KEY
from utils.model.side_files import MORE_TEMPLATES
from utils.writing import editing_json

_CONFIG, _TEMPLATE, _ADDED_TOKENS = "tokenizer_config.json", "chat_template.jinja", "added_tokens.json"
NEW_TOKENIZER_FILES = {_CONFIG, _TEMPLATE, _ADDED_TOKENS}  # written even where the base lacks them
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

Template = str | dict[str, str]


@dataclass(frozen=True)
class TokenizerChanges:
    """None stands for what is as in the base."""

    added_tokens: dict[int, dict[str, Any]] | None  # all of them, since their ids follow from their order
    eos_token: str | None
    chat_template: Template | None

    def __bool__(self) -> bool:
        return bool(self.added_tokens or self.eos_token or self.chat_template)


def _added_tokens(tokenizer: Any) -> dict[int, dict[str, Any]]:
    tokens = sorted(tokenizer.added_tokens_decoder.items())
    return {index: {name: getattr(token, name) for name in _TOKEN_FIELDS} for index, token in tokens}


def _with_eos_token_fixed(template: Template, eos_token: str) -> Template:
    """So that it goes on writing what it wrote in training, once the tokenizer has another end token."""
    if isinstance(template, dict):
        return {name: str(_with_eos_token_fixed(text, eos_token)) for name, text in template.items()}
    if not re.search(r"\beos_token\b", template):
        return template
    return f"{{% set eos_token = {json.dumps(eos_token, ensure_ascii=False)} %}}\n{template}"


def find_changes(
    tokenizer: Any, base_folder: Path, end_token_id: int | None, trust: bool
) -> TokenizerChanges:
    base = AutoTokenizer.from_pretrained(base_folder, trust_remote_code=trust)
    tokens, template = _added_tokens(tokenizer), tokenizer.chat_template
    # Making an ordinary token the end token would change how text is split.
    eos_token = tokens[end_token_id]["content"] if end_token_id in tokens else tokenizer.eos_token
    if template and tokenizer.eos_token not in (None, eos_token):
        template = _with_eos_token_fixed(template, tokenizer.eos_token)
    is_new_eos = eos_token != base.eos_token
    return TokenizerChanges(
        # The old end token may be special only because it is the end token.
        tokens if is_new_eos or tokens != _added_tokens(base) else None,
        eos_token if is_new_eos else None,
        template if template != base.chat_template else None,
    )


def _write_added_tokens(
    folder: Path, config: dict[str, Any], tokens: dict[int, Any], vocab_size: int
) -> None:
    if is_fast := (folder / "tokenizer.json").exists():
        with editing_json(folder / "tokenizer.json") as content:
            content["added_tokens"] = [{"id": index} | token for index, token in tokens.items()]
    if "added_tokens_decoder" in config or not is_fast or (folder / _ADDED_TOKENS).exists():
        config["added_tokens_decoder"] = {str(index): token for index, token in tokens.items()}
    if not is_fast or (folder / _ADDED_TOKENS).exists():
        with editing_json(folder / _ADDED_TOKENS) as content:
            content |= {token["content"]: index for index, token in tokens.items() if index >= vocab_size}


def _write_chat_template(folder: Path, config: dict[str, Any], template: Template) -> None:
    """In every place that some version or program reads."""
    shutil.rmtree(folder / MORE_TEMPLATES, ignore_errors=True)
    if isinstance(template, dict):
        (folder / _TEMPLATE).unlink(missing_ok=True)
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        return
    config["chat_template"] = template
    (folder / _TEMPLATE).write_text(template, encoding="utf-8", newline="")
    if (folder / "chat_template.json").exists():  # a processor's
        with editing_json(folder / "chat_template.json") as content:
            content["chat_template"] = template


def update_tokenizer_files(folder: Path, tokenizer: Any, changes: TokenizerChanges) -> None:
    with editing_json(folder / _CONFIG) as config:
        if changes.added_tokens:
            _write_added_tokens(folder, config, changes.added_tokens, tokenizer.vocab_size)
        if changes.eos_token:
            config["eos_token"] = changes.eos_token
            if (folder / "special_tokens_map.json").exists():
                with editing_json(folder / "special_tokens_map.json") as content:
                    content["eos_token"] = changes.eos_token
        if changes.chat_template:
            _write_chat_template(folder, config, changes.chat_template)
        if FORM_KEY in tokenizer.init_kwargs:
            config[FORM_KEY] = tokenizer.init_kwargs[FORM_KEY]


def name_tokenizer_class(folder: Path, tokenizer: Any) -> None:
    """For a folder without the config.json from which transformers may have chosen the class."""
    name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    with editing_json(folder / _CONFIG) as config:
        if (config.get("tokenizer_class") or "").removesuffix("Fast") != name.removesuffix("Fast"):
            config["tokenizer_class"] = name
