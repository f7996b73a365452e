"""From the flags to tokenized train and evaluation examples."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.data.build import Builder
from utils.data.cache import file_digest, load_or_build, private_folder
from utils.data.examples import Examples
from utils.data.sources.resolve import Source, find_sources
from utils.data.tokenizing.prompt_form import FORM_KEY, remember_form
from utils.data.tokenizing.template import HUMAN_ASSISTANT, built_in_template
from utils.data.tokenizing.tokenizer import added_markers, end_token_id, tokenizer_identity
from utils.errors import UserError
from utils.printable import printable
from utils.settings import Settings
from utils.settings.flags import READING_FLAGS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMED_SET_LENGTH = 512
LONGEST_DEFAULT_LENGTH = 4096
# The flags that decide the tokens and do not show in the sources, the limits or the tokenizer.
KEYED_FLAGS = ("seed", *READING_FLAGS, "train_on", "add_eot_token", "chat_template", "eval_only")


@dataclass(frozen=True)
class PreparedData:
    train: Examples
    eval: Examples  # may be empty
    largest_token_id: int
    stop_token_ids: tuple[int, ...]  # the tokens that end a reply in this data; first, an ordinary last one
    report: tuple[str, ...]
    tokenizer_state: dict[str, Any] = field(default_factory=dict)  # what the data made of the tokenizer


def restore_tokenizer_state(tokenizer: "PreTrainedTokenizerBase", state: dict[str, Any]) -> None:
    tokenizer.chat_template, tokenizer.init_kwargs[FORM_KEY] = state["chat_template"], state[FORM_KEY]


def prepare_data(
    settings: Settings, tokenizer: "PreTrainedTokenizerBase", position_limit: int | None
) -> PreparedData:
    """Every rank calls this; one builds the cache and the others wait for it.

    If conversations are written in the Human/Assistant form, that becomes the tokenizer's chat template.
    """
    if position_limit and (settings.max_seq_len or 0) > position_limit:
        raise UserError(
            f"--max_seq_len {settings.max_seq_len} is beyond the model's {position_limit} positions.",
            f"Give {position_limit} or less, or leave the flag out.",
        )
    folder = private_folder(settings.data_output_path)
    sources = find_sources(settings, folder)
    limits = [settings.max_seq_len or _default_length(source, position_limit) for source in sources]
    if settings.eval_only:
        sources = list(map(_for_evaluation, sources))
    else:
        longest = max(limit for source, limit in zip(sources, limits, strict=True) if source.train)
        limits = [limit if source.train else longest for source, limit in zip(sources, limits, strict=True)]
    fallback = built_in_template(HUMAN_ASSISTANT, tokenizer, end_token_id(tokenizer, settings))
    template = tokenizer.chat_template or fallback
    contents = _contents(sources)

    def build(partial: Path) -> dict[str, Any]:
        builder = Builder(settings, tokenizer, None if tokenizer.chat_template else fallback)
        facts = builder.build(sources, limits, partial)
        if _contents(sources) != contents:
            raise UserError("A data file changed while it was being read.", "Run again once it is complete.")
        return facts

    key = _key(settings, tokenizer, template, [contents, limits, fallback])
    (train, held, facts), cached = load_or_build(folder / key, build)
    remember_form(tokenizer, facts)
    report = facts["report"]
    if facts["has_conversations"]:
        origin = "the Human/Assistant form" if template == fallback else "the model's"
        report.append(f"Chat template: {settings.chat_template or origin}")
        tokenizer.chat_template = template
        if markers := added_markers(tokenizer):
            report.append(f"New tokens for its markers: {' '.join(markers)}")
    elif settings.chat_template:
        report.append("Note: --chat_template is saved with the model, but no row is a conversation to use it")
    kept = held.first(settings.max_eval_examples)
    counts = f"{len(train):,} train examples ({len(train.tokens):,} tokens) and {len(kept):,}"
    report.append(
        (f"{len(kept):,} examples for evaluation" if settings.eval_only else f"{counts} for evaluation")
        + (f" (of {len(held):,}, by --max_eval_examples)" if len(kept) < len(held) else "")
        + (", from the cache" if cached else "")
    )
    state = {"chat_template": tokenizer.chat_template, FORM_KEY: tokenizer.init_kwargs[FORM_KEY]}
    lines = tuple(map(printable, report))
    return PreparedData(train, kept, facts["largest_token_id"], tuple(facts["stop_token_ids"]), lines, state)


def _for_evaluation(source: Source) -> Source:
    """Its evaluation split, or all its rows if it has none. A named set may cut one from its train split."""
    if source.train and source.named and not source.named.eval_split:
        return source
    return replace(source, train=[], eval=source.eval or source.train, train_split=None)


def _default_length(source: Source, position_limit: int | None) -> int:
    length = NAMED_SET_LENGTH if source.named else LONGEST_DEFAULT_LENGTH
    return min(length, position_limit or length)


def _contents(sources: list[Source]) -> list[Any]:
    return [
        [source.name, source.shares, source.train_split, source.eval_split, source.unused]
        + [[(str(path), file_digest(path)) for path in files] for files in (source.train, source.eval)]
        for source in sources
    ]


def _key(settings: Settings, tokenizer: "PreTrainedTokenizerBase", template: Any, data: list[Any]) -> str:
    deciding = [
        data,
        [getattr(settings, flag) for flag in KEYED_FLAGS],
        tokenizer_identity(tokenizer),
        end_token_id(tokenizer, settings),
        template,
        # This code decides the tokens too, and a version number could be forgotten.
        [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))],
    ]
    return hashlib.sha256(json.dumps(deciding, default=str).encode()).hexdigest()[:32]
