"""A run from top to bottom: data, plan, model, engine, training, export."""

import json
import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from utils.cpu import heap
from utils.cpu.dropout import fast_cpu_dropout
from utils.data.batching.steps import count_steps
from utils.data.prepare import PreparedData, prepare_data
from utils.data.preview import render_preview
from utils.data.tokenizing.tokenizer import load_tokenizer, new_token_ids
from utils.errors import UserError
from utils.machine import memory
from utils.machine.device_check import Device, DeviceCheck
from utils.machine.memory_plan import ModelSize
from utils.machine.ranks import Ranks
from utils.model.configuration import load_config, position_limit
from utils.model.load_failures import explain_loading
from utils.model.loading import DTYPES, build_meta_model, check_token_ids, open_model
from utils.model.objective import Objective
from utils.model.size import matmul_shapes, measure
from utils.model.transforms.base import Placement
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices, choose, trains_adapters_only
from utils.output.curves import draw_curves
from utils.output.export import Result, bytes_to_save, export
from utils.output.folder import check_space
from utils.output.settings_file import write_settings
from utils.output.staging import staged
from utils.settings import Settings
from utils.training.checkpoints import Checkpoints
from utils.training.distributed import init_distributed
from utils.training.engine import check_config, partitioner, start_engine, stop_engine
from utils.training.engine_config import Config, make_config, read_overlay
from utils.training.loop import train
from utils.training.planning import Planning, plan_memory
from utils.training.reporting import Reporter
from utils.training.startup_checks import run_startup_checks
from utils.training.stopping import Stopping
from utils.training.trackers import tracker_names
from utils.training.train_state import restore_optimizer, restore_weights
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that is known before a weight is loaded."""

    settings: Settings
    config: Any
    tokenizer: Any
    data: PreparedData
    size: ModelSize


def _config_and_tokenizer(settings: Settings) -> tuple[Any, Any]:
    config = load_config(settings)
    with explain_loading(settings.model_name_or_path):
        return config, load_tokenizer(settings)


def _transform(model: Any, tokenizer: Any, settings: Settings, choices: Choices) -> TransformedModel:
    return TransformedModel(model, settings, choices, new_token_ids(tokenizer, settings))


def preview(settings: Settings, count: int) -> str:
    config, tokenizer = _config_and_tokenizer(settings)
    return render_preview(prepare_data(settings, tokenizer, position_limit(config)), tokenizer, count)


def prepare(settings: Settings, device_check: DeviceCheck) -> Job:
    tracker_names(settings)
    config, tokenizer = _config_and_tokenizer(settings)
    meta_model = build_meta_model(config, settings)
    transformed = _transform(
        meta_model, tokenizer, settings, Choices(trains_adapters_only(meta_model, settings))
    )
    device_check.submit(matmul_shapes(meta_model, settings.lora_dim))
    data = prepare_data(settings, tokenizer, position_limit(config))
    check_token_ids(meta_model, data.largest_token_id)
    size = measure(transformed, settings.lora_dim)
    log.info("\n".join(data.report))
    log.info("Model: %s, of which %s stay frozen", settings.model_name_or_path, f"{size.frozen:,} parameters")
    for group in transformed.groups:
        log.info("Training %s (%s parameters) at rate %g", group.name, f"{group.size:,}", group.learning_rate)
    return Job(settings, config, tokenizer, data, size)


def _train_model(
    transformed: TransformedModel,
    job: Job,
    steps: int,
    dtype: torch.dtype,
    planning: Planning,
    config: Config,
    checkpoints: Checkpoints,
    stopping: Stopping,
) -> dict[str, Any]:
    settings, data, comm, resumed = job.settings, job.data, stopping.comm, checkpoints.resumed
    transformed.place(Placement(dtype, comm.device, partitioner(config), planning.plan.prepacked))
    objective = Objective(transformed, dtype)
    restore_weights(checkpoints, transformed.model)
    engine, optimizer = start_engine(objective, transformed.groups, config)
    if comm.device.type == "cpu":
        heap.keep_freed_host_memory()
    trainer = Trainer(engine, comm, planning, settings.max_grad_norm, stopping)
    with fast_cpu_dropout(comm.device):
        run_startup_checks(trainer, data, steps * planning.work.step_tokens, settings.compile)
        restore_optimizer(checkpoints, trainer, optimizer)
        history = resumed.state["history"] if resumed else None
        with Reporter(settings, steps, comm.ranks.is_first, history) as reporter:
            checkpoints.begin()
            if comm.ranks.is_first:
                write_settings(settings, settings.output_dir / "settings.yaml")
            train(trainer, optimizer, data, settings, reporter, checkpoints)
    path = {
        "packed": objective.packed,
        "chunked_loss": objective.chunked,
        "compiled": objective.blocks.compiled,
    }
    objective.set_packed(False)
    stop_engine(engine, optimizer)
    saving = {"resumed_after_step": resumed and resumed.step, "checkpoint_seconds": checkpoints.seconds}
    return reporter.figures() | path | saving | {"memory_plan": trainer.plan.to_json()}


def fine_tune(job: Job, device: Device, ranks: Ranks) -> None:
    settings, data = job.settings, job.data
    dtype = DTYPES[device.dtype]
    overlay = read_overlay(settings, device.dtype, ranks.world_size)
    examples_per_step = settings.examples_per_step(ranks.world_size)
    steps = count_steps(len(data.train), examples_per_step, settings.num_train_epochs, settings.max_steps)
    log.info("\n".join([*device.notes, f"Device: {ranks.world_size} x {device.name}, in {device.dtype}"]))
    log.info("Steps: %s of %s examples", f"{steps:,}", f"{min(examples_per_step, len(data.train)):,}")
    result_bytes = bytes_to_save(job.size, settings) * ranks.is_first
    if ranks.is_first:
        check_space(settings.output_dir, result_bytes, settings.overwrite_output_dir)

    home = torch.device("cuda", device.index) if device.kind == "cuda" else torch.device("cpu")
    with (
        init_distributed(ranks, home) as comm,
        Checkpoints(settings, data, job.size.trainable, result_bytes, comm) as checkpoints,
        Stopping(comm) as stopping,
    ):
        if len(set(comm.all_gather_object(device.dtype))) > 1:
            raise UserError(
                "The ranks' devices differ, and so do their dtypes.", "Give --dtype fp16 or fp32."
            )
        planning = plan_memory(settings, job.size, data, steps, dtype, comm, checkpoints.earlier_plan)
        config = make_config(settings, planning.plan, job.size.trainable, overlay)
        check_config(config)
        log.info(planning.describe())
        if settings.check:
            log.info("All checks passed.")
            return

        heap.return_freed_host_memory()
        model = open_model(job.config, settings)
        checkpoints.check_model(model)
        choices = choose(model, job.tokenizer, data.train.tokens, settings)
        transformed = _transform(model, job.tokenizer, settings, choices)
        figures = _train_model(transformed, job, steps, dtype, planning, config, checkpoints, stopping)
        transformed.release()
        heap.return_freed_host_memory()
        heap.release_freed_memory()

        summary: dict[str, Any] = {
            "train_examples": len(data.train),
            "eval_examples": len(data.eval),
            "trainable_parameters": job.size.trainable,
            "dtype": device.dtype,
            "predicted_memory_bytes": planning.predicted_bytes,
            "peak_memory_bytes": comm.all_reduce_max(memory.peak_bytes(comm.device)),
        } | figures
        checkpoints.make_room(result_bytes)
        started = time.perf_counter()
        with staged(settings.output_dir) if ranks.is_first else nullcontext() as folder:
            saved = export(Result(transformed, job.tokenizer, data.stop_token_ids, settings), folder)
            if folder:
                draw_curves(settings.output_dir, folder)
                summary |= saved.figures | {"save_seconds": time.perf_counter() - started}
                summary["peak_memory_bytes"] = max(
                    summary["peak_memory_bytes"], memory.peak_bytes(comm.device)
                )
                (folder / "summary.json").write_text(json.dumps(summary, indent=2))
        checkpoints.finish()
        log.info(
            "Trained on %s tokens at %s tokens/s, in %.1f GiB. Saved %s to %s",
            f"{summary['train_tokens']:,}",
            f"{summary['tokens_per_second']:,.0f}",
            summary["peak_memory_bytes"] / memory.GIB,
            saved.description,
            settings.output_dir,
        )
