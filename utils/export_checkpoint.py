"""`step1-sft export`: from a checkpoint to what a finished run saves. It needs neither data nor an engine."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError

from utils.atomic import PARTIAL, atomic_folder
from utils.checkpoint_format import BEST, WEIGHT, fingerprint, read_state
from utils.data.cache import private_folder
from utils.data.tokenizing.prompt_form import recall_form
from utils.data.tokenizing.tokenizer import end_token_id, new_token_ids
from utils.errors import UserError
from utils.machine.ranks import Ranks
from utils.model.checkpoint_adapter import copy_weights, require_intact
from utils.model.configuration import load_config
from utils.model.loading import DTYPES, open_model
from utils.model.size import measure
from utils.model.trained import checkpoint_tokenizer
from utils.model.transforms.base import Placement
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices
from utils.output.checkpoint_folder import own_checkpoints
from utils.output.curves import draw_curves
from utils.output.export import ExportJob, bytes_to_save, export, files_to_save
from utils.output.folder import OutputFolder, check_space, check_writable
from utils.output.model_card import write_cards
from utils.output.ownership import ASIDE, SETTINGS, SUMMARY
from utils.output.settings_file import write_settings
from utils.output.staging import staged
from utils.settings import Settings
from utils.settings.adapter_config import is_checkpoint, started_from
from utils.settings.from_checkpoint import checkpoint_settings
from utils.training import resume_rules as rules
from utils.training.best import report_best
from utils.training.checkpoints import claim_output
from utils.training.distributed import Communicator
from utils.training.reporting import Reporter, figures
from utils.training.train_state import TrainState

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def _restore(
    checkpoint: Path, settings: Settings, config: Any
) -> tuple[ExportJob, TrainState, dict[str, Any]]:
    """The model as a resumed run would build it, its history, and the figures for summary.json."""
    stored = read_state(checkpoint)
    started_from(checkpoint)
    tokenizer = checkpoint_tokenizer(checkpoint, settings, config)
    loaded = open_model(config, settings)
    model_now = rules.describe_config(settings.model_name_or_path) | rules.describe_model(loaded.model)
    if changes := rules.differences(stored["run"], model_now):
        problem = f"{settings.model_name_or_path} is not the model that {checkpoint} was trained from:"
        raise UserError("\n".join([problem, *changes.values()]), "Give that one as --model_name_or_path.")
    dtype = stored.get("dtype") or (settings.dtype if settings.dtype in DTYPES else "fp32")
    state = TrainState(stored["step"], Choices.from_checkpoint(stored), dtype, overflows_fp16=False)
    state.restore(stored["history"])
    unquantized = replace(settings, load_in_8bit=False)  # the merged model has the original weights
    transformed = TransformedModel(loaded, unquantized, state.choices, new_token_ids(tokenizer, settings))
    transformed.place(Placement(DTYPES[dtype], _CPU))
    step = report_best(state, keeps_best=True) if settings.keeps_best else state.step
    copy_weights(checkpoint, transformed.model, WEIGHT if step == state.step else BEST)

    def count(data: str) -> int:
        return int(re.sub(r",| .*", "", stored["run"][data]))

    summary = {
        "train_examples": count(rules.TRAINING_DATA),
        "eval_examples": count(rules.EVALUATION_DATA),
        "trainable_parameters": sum(group.size for group in transformed.groups),
        "dtype": dtype,
        **figures(state),
        "saved_step": step,
        "exported_from_step": state.step,
    }
    stop_token_ids = recall_form(tokenizer)[1] or [end_token_id(tokenizer, settings)]
    return ExportJob(transformed, tokenizer, stop_token_ids, settings), state, summary


def _refuse_a_runs_folder(checkpoint: Path, folder: Path) -> None:
    """A new result would take the place of the checkpoints that are there."""
    if own_checkpoints(folder) or own_checkpoints(folder / ASIDE):
        raise UserError(f"{folder} holds the checkpoints of a run.", "Choose another --output_dir.")
    if folder.resolve().is_relative_to(checkpoint.resolve()):
        raise UserError(f"--output_dir {folder} lies in the checkpoint.", "Choose another --output_dir.")


def export_checkpoint(checkpoint: Path, settings: Settings) -> None:
    """`settings` are those of the checkpoint's run, with the new output folder."""
    _refuse_a_runs_folder(checkpoint, settings.output_dir)
    check_writable(settings.output_dir, "--output_dir")
    require_intact(checkpoint)
    config = load_config(settings)
    with claim_output(
        settings, {SUMMARY, *files_to_save(settings)}, 0, Communicator(Ranks(), _CPU)
    ) as output:
        assert output
        result, state, summary = _restore(checkpoint, settings, config)
        check_space(output, bytes_to_save(measure(result.transformed), settings), False)
        output.begin(resuming=False, writes_logs=True)
        write_settings(settings, output.work / SETTINGS)
        with Reporter(replace(settings, report_to=(), enable_tensorboard=False), state, output):
            pass  # it writes the history to metrics.jsonl
        with staged(output) as folder:
            saved = export(result, folder)
            draw_curves(output.work, folder)
            write_cards(result, summary, folder, output)
            (folder / SUMMARY).write_text(json.dumps(summary | saved.figures, indent=2))
        output.finish(keep_checkpoints=False)
    log.info("Saved %s, as of step %d, to %s", saved.description, summary["saved_step"], settings.output_dir)


def _export_unrounded(checkpoint: Path, run: Settings, folder: Path) -> None:
    run = replace(
        run, save_dtype="fp32", save_adapter_only=False, keep_best=False, early_stopping_patience=None
    )
    result, _, summary = _restore(checkpoint, run, load_config(run))
    summary["base_dtype"] = next((name for name in DTYPES if DTYPES[name] == result.base.dtype), "auto")
    with atomic_folder(folder, folder.with_suffix(PARTIAL)) as partial:
        summary |= export(result, partial).figures
        write_cards(result, summary, partial, OutputFolder(folder, folder))
        (partial / SUMMARY).write_text(json.dumps(summary, indent=2))


def with_whole_model(settings: Settings) -> Settings:
    """A run's result is made from its base model's files, so a checkpoint is first exported to the cache."""
    checkpoint = Path(settings.model_name_or_path)
    if not is_checkpoint(checkpoint) or (checkpoint / "config.json").exists():
        return settings
    require_intact(checkpoint)
    folder = private_folder(settings.data_output_path).absolute() / f"checkpoint-{fingerprint(checkpoint)}"
    try:
        with FileLock(folder.with_suffix(".lock")):  # one rank exports, and the others wait
            if not folder.exists():
                run = replace(checkpoint_settings(checkpoint), trust_remote_code=settings.trust_remote_code)
                _export_unrounded(checkpoint, run, folder)
        dtype = json.loads((folder / SUMMARY).read_bytes())["base_dtype"]
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{checkpoint} cannot be exported to {folder}: {error}",
            "Remove that folder, or give one with enough free space as --data_output_path.",
        ) from error
    log.info("The base model is the checkpoint %s, exported to %s", checkpoint, folder)
    save_dtype = dtype if settings.save_dtype == "auto" else settings.save_dtype
    return replace(settings, model_name_or_path=str(folder), save_dtype=save_dtype)
