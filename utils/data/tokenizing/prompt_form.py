"""The form that prompts had in training, saved with the tokenizer so that the model can be asked alike."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from utils.data.reading.records import Conversation, Text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A form is one of these, or any other text with the prompt's place marked.
PLACE = "{prompt}"
FORMS = {"chat": "chat", "human": f"\n\nHuman: {PLACE}\n\nAssistant:", "plain": PLACE}

_KEY = "sft_format"  # in tokenizer_config.json
_OPENING = re.compile(r"\s{0,8}(Human: ?)?")
_CLOSING = re.compile(r"\s*Assistant:\s*$")


def form_of(record: Text | Conversation) -> str:
    if isinstance(record, Conversation):
        return FORMS["chat"]
    opening, closing = _OPENING.match(record.prompt), _CLOSING.search(record.prompt[-24:])
    return (opening[0] if opening else "") + PLACE + (closing[0] if closing else "")


def remember_form(tokenizer: "PreTrainedTokenizerBase", form: str, stop_token_ids: Sequence[int]) -> None:
    """Its having a chat template says too little: a chat model may be trained on plain text."""
    tokenizer.init_kwargs[_KEY] = {"prompt": form, "stop_token_ids": list(stop_token_ids)}


def recall_form(tokenizer: "PreTrainedTokenizerBase") -> tuple[str | None, list[int]]:
    known = tokenizer.init_kwargs.get(_KEY, {})
    return known.get("prompt"), known.get("stop_token_ids", [])
