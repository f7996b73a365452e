"""The model card. It is made to be published, so it holds no local path and no text of the data."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from utils.data.reading.files import SUFFIXES, format_of
from utils.data.sources.resolve import from_any_folder
from utils.output.export import ExportJob
from utils.output.folder import OutputFolder
from utils.output.ownership import ADAPTER
from utils.output.usage_snippet import usage_snippet
from utils.printable import printable
from utils.settings import Settings
from utils.settings.flags import FLAGS
from utils.settings.hub_names import hub_snapshot

log = logging.getLogger(__name__)

CARD_NAMES = ("README.md", "MODEL_CARD.md")  # the first that is not the user's
_TAG = "step1-sft"
# The flags that are shown: these groups without their paths, and these others.
_GROUPS = ("steps", "optimizer", "LoRA")
_OTHERS = (
    *("dropout", "add_eot_token", "max_seq_len", "train_on", "data_split", "keep_best"),
    *("early_stopping_patience", "prompt_column", "response_column", "prompt_template", "response_template"),
)
_ALWAYS = ("per_device_train_batch_size", "lr_scheduler_type", "seed")
_METRICS = {
    "loss": ("Loss", ".4f"),
    "ppl": ("Perplexity", ",.2f"),
    "token_accuracy": ("Token accuracy", ".1%"),
    "exact_match": ("Exact match", ".1%"),
}


def _backticks(text: str, least: int) -> str:
    """More of them than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = printable(text).replace("\n", "\\n")
    fence, space = _backticks(text, 1), " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _block(language: str, text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _hub_model(name: str) -> str | None:
    if not Path(name).is_dir():
        return name
    snapshot = hub_snapshot(name)
    return snapshot.name if snapshot and snapshot.is_whole else None


def _ancestor(folder: Path) -> str | None:
    """The Hub model that an earlier run's result came from."""
    for name in CARD_NAMES:
        with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
            metadata: Any = next(
                yaml.safe_load_all((folder / name).read_bytes().partition(b"\n---\n")[0]), {}
            )
            if _TAG in metadata["tags"]:
                return str(metadata["base_model"])
    return None


def _hub_data(source: str) -> str | None:
    if snapshot := hub_snapshot(source):
        return snapshot.name
    name = source.partition(":")[0].rstrip("/")
    is_local = from_any_folder(source) != source or format_of(Path(name)) in SUFFIXES
    return name if not is_local and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else None


def _data_name(source: str) -> str:
    if hub := _hub_data(source):
        return source if source.startswith(hub) else hub
    return Path(os.path.abspath(source)).name  # noqa: PTH100


def _data(settings: Settings, summary: dict[str, Any]) -> Iterator[str]:
    def listed(sources: tuple[str, ...]) -> str:
        return ", ".join(_code(_data_name(source)) for source in sources)

    trained_on = listed(settings.data_path + settings.sft_only_data_path)
    yield f"- Training: {summary['train_examples']:,} examples from {trained_on}"
    if summary["eval_examples"]:
        evaluated_on = listed(settings.eval_data_path) or "the same sources"
        yield f"- Evaluation: {summary['eval_examples']:,} examples from {evaluated_on}"


def _results(summary: dict[str, Any]) -> Iterator[str]:
    evaluations, saved = summary["evaluations"], summary["saved_step"]
    before = [each for each in evaluations if each["step"] <= saved]
    if not before:
        yield "The model was not evaluated."
        return
    last = before[-1]
    rows = [("Before training", before[0])] if before[0]["step"] == 0 else []
    if last["step"]:
        rows.append((f"Step {last['step']:,}" + " (this model)" * (last["step"] == saved), last))
    sources = last.get("sources", {}).items()
    rows += [("of which " + _code(_data_name(name)).replace("|", "\\|"), each) for name, each in sources]
    shown = {key: form for key, form in _METRICS.items() if key in last}
    yield f"| Evaluation | {' | '.join(title for title, _ in shown.values())} |"
    yield "| --- " * (len(shown) + 1) + "|"
    for label, values in rows:
        cells = (
            "" if values.get(key) is None else format(values[key], form) for key, (_, form) in shown.items()
        )
        yield f"| {label} | {' | '.join(cells)} |"
    if last["step"] != saved:
        yield f"\nThis model is that of step {saved:,}, which was not evaluated."


def _settings(result: ExportJob, summary: dict[str, Any]) -> str:
    settings, shown = result.settings, {}
    for name, flag in FLAGS.items():
        value, is_wanted = getattr(settings, name), flag.metadata["group"] in _GROUPS or name in _OTHERS
        if is_wanted and not isinstance(value, Path) and (value != flag.default or name in _ALWAYS):
            shown[name] = list(value) if isinstance(value, tuple) else value
    shown |= {"eot_token": settings.eot_token} if settings.add_eot_token else {}
    shown |= {"chat_template": settings.chat_template.name} if settings.chat_template else {}
    rates = ", ".join(f"{group.name} at rate {group.learning_rate:g}" for group in result.transformed.groups)
    start = ", going on from an earlier adapter" if settings.init_adapter else ""
    return (
        f"{summary['trainable_parameters']:,} parameters were trained in {summary['dtype']}{start}: {rates}. "
        f"The run took {summary['optimizer_steps']:,} steps, on {summary['train_tokens']:,} tokens.\n\n"
        + _block("yaml", yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))
    )


def make_card(result: ExportJob, summary: dict[str, Any], staging: Path, place: str) -> str:
    """`place` is the card's folder within the result: the top, or the adapter's."""
    settings, name = result.settings, result.settings.model_name_or_path
    is_adapter = place == ADAPTER or settings.save_adapter_only
    hub = _hub_model(name)
    base = _code(hub) if hub else f"the local model {_code(Path(name).resolve().name)}"
    if not hub and not is_adapter and (hub := _ancestor(Path(name))):  # an adapter needs its very base
        base += f", which comes from {_code(hub)}"
    sources = settings.data_path + settings.sft_only_data_path
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": hub,
        "base_model_relation": hub and ("adapter" if is_adapter else "finetune"),
        "datasets": list(dict.fromkeys(filter(None, map(_hub_data, sources)))),
        "tags": [_TAG, "sft", *(["lora"] if settings.lora_dim else [])],
    }
    front_matter = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    what = "A LoRA adapter for" if is_adapter else "A fine-tuned version of"
    path = ADAPTER if is_adapter and place != ADAPTER else "."
    parts = [
        f"---\n{front_matter}---",
        f"# {'LoRA adapter' if is_adapter else 'Fine-tuned model'}",
        f"{what} {base}, trained with step1-sft. The terms of that model and the data apply.",
        "## Use",
        _block("python", usage_snippet(result, path, staging / ADAPTER if is_adapter else None)),
        "## Data",
        "\n".join(_data(settings, summary)),
        "## Results",
        "\n".join(_results(summary)),
        "## Settings",
        _settings(result, summary),
    ]
    return "\n\n".join(parts) + "\n"


def write_cards(result: ExportJob, summary: dict[str, Any], staging: Path, output: OutputFolder) -> None:
    """A README.md that is the user's stays, and is no reason to refuse a run."""
    replaceable = output.replaceable()
    for place in ["", *([ADAPTER] if result.settings.lora_dim else [])]:
        targets = [output.path / place / name for name in CARD_NAMES]
        free = next((path for path in targets if path in replaceable or not os.path.lexists(path)), None)
        if free != targets[0]:
            fate = f"The model card is {free}." if free else "No model card is written."
            log.info("%s is yours, and stays as it is. %s", targets[0], fate)
        if free:
            card = make_card(result, summary, staging, place)
            (staging / place / free.name).write_text(card, "utf-8", "backslashreplace")
