"""A model to be asked: where its parts are, and how it wants a prompt written."""

from dataclasses import dataclass
from typing import Any

from utils.data.reading.records import Conversation, Text, Unusable, as_transcript, asks_already
from utils.data.tokenizing.adapt import Adapter
from utils.data.tokenizing.encode import begin_tokens
from utils.data.tokenizing.prompt_form import FORMS, PLACE, recall_form
from utils.data.tokenizing.template import Template
from utils.errors import UserError
from utils.model.configuration import position_limit
from utils.model.trained import TrainedModel, find_trained
from utils.prompts.flags import PromptEvalFlags
from utils.prompts.questions import Prompt, as_conversation, last_turn
from utils.settings import Settings


@dataclass(frozen=True)
class TextGenerator(TrainedModel):
    name: str
    form: str | None  # None if nothing tells


def find_generator(name: str, options: PromptEvalFlags) -> TextGenerator:
    """Reads no weights of the model."""
    settings = Settings(
        model_name_or_path=name,
        add_eot_token=options.add_eot_token,
        trust_remote_code=options.trust_remote_code,
    )
    trained = find_trained(settings)
    tokenizer = trained.tokenizer
    form = recall_form(tokenizer)[0] or (FORMS["chat"] if tokenizer.chat_template else None)
    if options.prompt_format == "chat" and not tokenizer.chat_template:
        raise UserError(f"{name} has no chat template.", "Choose another --prompt_format.")
    return TextGenerator(**vars(trained), name=name, form=FORMS.get(options.prompt_format, form))


def _through_template(asked: Conversation, tokenizer: Any) -> str:
    template = Template(tokenizer, None)
    try:
        return template.render(*Adapter(tokenizer, template, tokenizer.eos_token).adapted(asked), prompt=True)
    except Unusable as reason:
        raise UserError(f"{last_turn(asked)!r:.60}: {reason}.", "Choose another --prompt_format.") from reason


def _as_text(asked: Conversation, form: str) -> str:
    question = last_turn(asked)
    text = question if asks_already(question) else form.replace(PLACE, question)
    if not asks_already(text):
        return "\n\n".join([*(message["content"] for message in asked.messages[:-1]), text])
    earlier = [message for message in asked.messages[:-1] if message["role"] != "system"]
    return Text(text, "", asked.system, as_transcript(earlier, asked.tools)).whole_prompt


def _write(asked: Conversation, tokenizer: Any, form: str) -> list[int]:
    if form == FORMS["chat"] and not asks_already(last_turn(asked)):
        return tokenizer.encode(_through_template(asked, tokenizer), add_special_tokens=False)
    begin = begin_tokens(tokenizer)
    ids = tokenizer.encode(_as_text(asked, form), add_special_tokens=False)
    return ids if ids[: len(begin)] == begin else begin + ids


def encode_prompt(prompt: Prompt, generator: TextGenerator, form: str, system: str = "") -> list[int]:
    """`system` is for a prompt that has no system message of its own."""
    asked, question = as_conversation(prompt), last_turn(prompt)
    if system and not (asked.system or Text(question, "").has_system_line):
        asked = asked.with_system(system)
    ids, limit = _write(asked, generator.tokenizer, form), position_limit(generator.config)
    if not ids:
        raise UserError(f"The tokenizer of {generator.name} makes no tokens of {question!r:.60}.")
    if limit and len(ids) >= limit:
        raise UserError(
            f"The prompt {question!r:.60} takes {len(ids):,} tokens, "
            f"which leaves no room for an answer in the {limit:,} positions of {generator.name}.",
            "Shorten it.",
        )
    return ids
