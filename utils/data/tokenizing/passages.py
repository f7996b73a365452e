"""Writes each record as the text that is trained on, and keeps track of how the model should be asked."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.data.reading.records import Conversation, Text, Tokens, asks_already
from utils.data.tokenizing.chat import Chat
from utils.data.tokenizing.encode import Passage
from utils.data.tokenizing.prompt_form import FORMS, form_of
from utils.data.tokenizing.template import Template
from utils.data.tokenizing.tokenizer import end_token_id
from utils.errors import UserError
from utils.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PassageWriter:
    def __init__(
        self, settings: Settings, tokenizer: "PreTrainedTokenizerBase", template: str | None
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._end_token = tokenizer.convert_ids_to_tokens(end_token_id(tokenizer, settings))
        self._chat = Chat(tokenizer, Template(tokenizer, template), self._end_token, settings.add_eot_token)
        self._forms: Counter[str] = Counter()
        self._given_ends: Counter[int] = Counter()
        self._systems: Counter[str] = Counter()  # of the train rows; two are enough to know that they differ
        self._train_rows = 0
        self._gave_system_prompt = False

    def write(self, record: Text | Conversation, scores_all: bool, is_train: bool) -> list[Passage]:
        """`scores_all` is what the shape asks for where the record is text."""
        if self._settings.system_prompt and not record.system:
            record = self._with_system_prompt(record, self._settings.system_prompt)
        if isinstance(record, Conversation):
            passages = self._chat.write(record, self._settings.train_on == "all")
        else:
            passages = [self._from_text(record, scores_all)]
        for passage in passages:
            _refuse_half_characters(passage.text)
        self._forms[form_of(record)] += 1
        self._train_rows += is_train
        if is_train and len(self._systems) < 2 and (system := record.system):
            self._systems[system] += 1
        return passages

    def checked(self, record: Tokens) -> Tokens:
        wrong = record.ids[(record.ids < 0) | (record.ids >= self._vocabulary)]
        if len(wrong):
            raise UserError(
                f"input_ids holds {wrong[0]}, but the tokenizer's vocabulary ends at {self._vocabulary - 1}.",
                "Tokenize the data with this model's tokenizer, or give it as text.",
            )
        loss_mask = record.loss_mask | (self._settings.train_on == "all")
        loss_mask[0] = False
        ends = (token for token in record.ids[loss_mask][:-3:-1].tolist() if token in self._special)
        self._given_ends.update([next(ends, self._tokenizer.convert_tokens_to_ids(self._end_token))])
        return Tokens(record.ids.astype(np.int32), loss_mask)

    def notes(self) -> list[str]:
        unused = self._settings.system_prompt and not self._gave_system_prompt
        note = "--system_prompt is not used, since no row is a conversation without a system message"
        return [*self._chat.notes, *([note] if unused else [])]

    def facts(self) -> dict[str, Any]:
        has_conversations = FORMS["chat"] in self._forms
        stops = self._chat.stop_tokens() if has_conversations else []
        stops += [self._end_token] if self._forms.keys() - {FORMS["chat"]} else []
        ids = self._tokenizer.convert_tokens_to_ids(stops) + [
            end for end, _ in self._given_ends.most_common(1)
        ]
        return {
            "stop_token_ids": list(dict.fromkeys(ids)),
            "has_conversations": has_conversations,
            "prompt_form": max(self._forms, key=self._forms.__getitem__, default=None),
            "system_prompt": self._system_prompt(),
        }

    def _system_prompt(self) -> str | None:
        """This is saved with the model, so it must be the run's and never the text of particular rows."""
        if self._gave_system_prompt:
            return self._settings.system_prompt
        is_shared = len(self._systems) == 1 and 2 * self._systems.total() > self._train_rows
        return next(iter(self._systems)) if is_shared else None

    def _with_system_prompt(self, record: Text | Conversation, system: str) -> Text | Conversation:
        if isinstance(record, Text) and not (asks_already(record.prompt) and not record.has_system_line):
            return record
        self._gave_system_prompt = True
        return replace(record, system=system) if isinstance(record, Text) else record.with_system(system)

    def _from_text(self, record: Text, scores_all: bool) -> Passage:
        train_on, prompt = self._settings.train_on, record.whole_prompt
        # White space after an end token in the data would hide it, and it would be doubled.
        ended = record.reply.rstrip().endswith(self._end_token)
        text = prompt + (record.reply.rstrip() if ended else record.reply)
        scores_all = train_on == "all" or not prompt or (scores_all and not train_on)
        replies = None if scores_all else [(len(prompt), len(text))]
        return Passage(text, replies, templated=False, is_document=not prompt)


def _refuse_half_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{error.object[error.start]!a} is half of a character, as when an emoji is cut in two.",
            "Remove it or complete it.",
        ) from error
