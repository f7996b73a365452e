"""The form that prompts had in training, saved with the tokenizer so that the model can be asked alike."""

import re
from typing import TYPE_CHECKING, Any

from utils.data.reading.records import Conversation, Text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A form is one of these, or any other text with the prompt's place marked.
PLACE = "{prompt}"
FORMS = {"chat": "chat", "human": f"\n\nHuman: {PLACE}\n\nAssistant:", "plain": PLACE}

FORM_KEY = "sft_format"  # in tokenizer_config.json
_OPENING = re.compile(r"\s{0,8}(Human: ?)?")
_CLOSING = re.compile(r"\s*Assistant:\s*$")


def form_of(record: Text | Conversation) -> str:
    if isinstance(record, Conversation):
        return FORMS["chat"]
    opening, closing = _OPENING.match(record.prompt), _CLOSING.search(record.prompt[-24:])
    return (opening[0] if opening else "") + PLACE + (closing[0] if closing else "")


def remember_form(tokenizer: "PreTrainedTokenizerBase", facts: dict[str, Any]) -> None:
    """Its having a chat template says too little: a chat model may be trained on plain text."""
    known = {"prompt": facts["prompt_form"], "stop_token_ids": facts["stop_token_ids"]}
    tokenizer.init_kwargs[FORM_KEY] = known | (
        {"system": facts["system_prompt"]} if facts["system_prompt"] else {}
    )


def recall_system_prompt(tokenizer: "PreTrainedTokenizerBase") -> str:
    return tokenizer.init_kwargs.get(FORM_KEY, {}).get("system", "")


def recall_form(tokenizer: "PreTrainedTokenizerBase") -> tuple[str | None, list[int]]:
    known = tokenizer.init_kwargs.get(FORM_KEY, {})
    return known.get("prompt"), known.get("stop_token_ids", [])
