"""A run from top to bottom: data, plan, model, engine, training, export."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from utils.cpu import heap
from utils.cpu.dropout import fast_cpu_dropout
from utils.data.batching.steps import count_steps
from utils.data.prepare import PreparedData, prepare_data
from utils.data.preview import render_preview
from utils.data.tokenizing.tokenizer import end_token_id, load_tokenizer
from utils.errors import UserError
from utils.machine import memory
from utils.machine.device_check import Device, DeviceCheck
from utils.machine.memory_plan import ModelSize
from utils.machine.ranks import Ranks
from utils.model.configuration import load_config, position_limit
from utils.model.layers import use_fast_layers
from utils.model.load_failures import explain_loading
from utils.model.loading import DTYPES, build_meta_model, check_token_ids, grow_embeddings, open_model, place
from utils.model.objective import Objective
from utils.model.prepacked import prepack, undo_prepacking, weights_to_prepack
from utils.model.size import matmul_shapes, measure
from utils.model.trainable import ParameterGroup, choose_trainable
from utils.output.export import Origin, bytes_to_save, export
from utils.output.folder import check_space
from utils.output.settings_file import write_settings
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


def _make_trainable(model: Any, tokenizer: Any, settings: Settings) -> list[ParameterGroup]:
    eot_token_id = end_token_id(tokenizer, settings) if settings.add_eot_token else None
    if eot_token_id is not None:
        grow_embeddings(model, eot_token_id)
    torch.manual_seed(settings.seed)
    return choose_trainable(model, settings, eot_token_id)


def preview(settings: Settings, count: int) -> str:
    config, tokenizer = _config_and_tokenizer(settings)
    return render_preview(prepare_data(settings, tokenizer, position_limit(config)), tokenizer, count)


def prepare(settings: Settings, device_check: DeviceCheck) -> Job:
    tracker_names(settings)
    config, tokenizer = _config_and_tokenizer(settings)
    meta_model = build_meta_model(config, settings)
    groups = _make_trainable(meta_model, tokenizer, settings)
    device_check.submit(matmul_shapes(meta_model, settings.lora_dim))
    data = prepare_data(settings, tokenizer, position_limit(config))
    check_token_ids(meta_model, data.largest_token_id)
    size = measure(meta_model, settings.lora_dim)
    log.info("\n".join(data.report))
    log.info("Model: %s, of which %s stay frozen", settings.model_name_or_path, f"{size.frozen:,} parameters")
    for group in groups:
        log.info("Training %s (%s parameters) at rate %g", group.name, f"{group.size:,}", group.learning_rate)
    return Job(settings, config, tokenizer, data, size)


def _train_model(
    model: Any,
    groups: list[ParameterGroup],
    job: Job,
    steps: int,
    dtype: torch.dtype,
    planning: Planning,
    config: Config,
    checkpoints: Checkpoints,
    stopping: Stopping,
) -> dict[str, Any]:
    settings, data, comm, resumed = job.settings, job.data, stopping.comm, checkpoints.resumed
    use_fast_layers(model)
    to_prepack = weights_to_prepack(model) if planning.plan.prepacked else []
    place(model, dtype, comm.device, partitioner(config), to_prepack)
    prepack(to_prepack, dtype)
    objective = Objective(model, dtype)
    restore_weights(checkpoints, model)
    engine, optimizer = start_engine(objective, groups, config)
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
        groups = _make_trainable(model, job.tokenizer, settings)
        origin = Origin.of(model, dtype)
        figures = _train_model(model, groups, job, steps, dtype, planning, config, checkpoints, stopping)
        heap.return_freed_host_memory()
        heap.release_freed_memory()
        undo_prepacking(model)

        summary: dict[str, Any] = {
            "train_examples": len(data.train),
            "eval_examples": len(data.eval),
            "trainable_parameters": job.size.trainable,
            "dtype": device.dtype,
            "predicted_memory_bytes": planning.predicted_bytes,
            "peak_memory_bytes": comm.all_reduce_max(memory.peak_bytes(comm.device)),
        } | figures
        checkpoints.make_room(result_bytes)
        saved = export(
            model, job.tokenizer, data.stop_token_ids, origin, summary, settings, comm.device, ranks.is_first
        )
        checkpoints.finish()
        log.info(
            "Trained on %s tokens at %s tokens/s, in %.1f GiB. Saved %s to %s",
            f"{summary['train_tokens']:,}",
            f"{summary['tokens_per_second']:,.0f}",
            summary["peak_memory_bytes"] / memory.GIB,
            saved,
            settings.output_dir,
        )
