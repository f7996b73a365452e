"""A run from top to bottom: data, plan, model, engine, training, export."""

import json
import logging
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from utils.cpu import heap
from utils.cpu.dropout import fast_cpu_dropout
from utils.data.batching.steps import count_steps
from utils.data.prepare import PreparedData, prepare_data
from utils.data.preview import render_preview
from utils.data.tokenizing.tokenizer import load_tokenizer, new_token_ids
from utils.errors import Fp16Overflow, UserError
from utils.export_checkpoint import with_whole_model
from utils.machine import memory
from utils.machine.device_check import Device, DeviceCheck
from utils.machine.memory_plan import ModelSize, Path
from utils.machine.ranks import Ranks
from utils.model.base_model import LoadedModel
from utils.model.configuration import load_config, position_limit
from utils.model.load_failures import explain_loading
from utils.model.loading import DTYPES, build_meta_model, check_token_ids, open_model
from utils.model.objective import Objective
from utils.model.size import matmul_shapes, measure
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices, choose, trains_adapters_only
from utils.output.curves import draw_curves
from utils.output.export import ExportJob, bytes_to_save, export, files_to_save
from utils.output.folder import OutputFolder, check_space
from utils.output.model_card import write_cards
from utils.output.ownership import SETTINGS, SUMMARY
from utils.output.settings_file import write_settings
from utils.output.staging import staged
from utils.settings import Settings
from utils.training.already_merged import refuse_merged_adapter
from utils.training.best import BestWeights, check_keeping_best, report_best
from utils.training.checkpoints import Checkpoints, Resumed, claim_output
from utils.training.distributed import Communicator, init_distributed
from utils.training.engine import (
    check_config,
    make_optimizer,
    placement_for,
    running_engine,
    take_master_weights,
)
from utils.training.engine_config import Config, make_config, read_overlay
from utils.training.loop import TrainingLoop, refuse_zero_rate
from utils.training.planning import Planning, plan_memory
from utils.training.reporting import Reporter, figures
from utils.training.save_and_restore import restore_best, restore_optimizer, restore_weights, trainable
from utils.training.startup_checks import run_startup_checks
from utils.training.stopping import Stopping
from utils.training.trackers import tracker_names
from utils.training.train_state import TrainState
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that is known before a weight is loaded."""

    settings: Settings
    config: Any
    tokenizer: Any
    data: PreparedData
    meta: TransformedModel  # on the meta device

    def transform(self, loaded: LoadedModel, choices: Choices) -> TransformedModel:
        return TransformedModel(loaded, self.settings, choices, new_token_ids(self.tokenizer, self.settings))


@dataclass(frozen=True)
class Run:
    """A job on its ranks, once it has claimed the output folder."""

    job: Job
    steps: int
    meta: TransformedModel  # the job's, unless a resumed run trains something else
    size: ModelSize
    comm: Communicator
    checkpoints: Checkpoints
    stopping: Stopping

    @property
    def result_bytes(self) -> int:
        return bytes_to_save(self.size, self.job.settings) if self.comm.ranks.is_first else 0

    @property
    def output(self) -> OutputFolder | None:
        """For the logs and the result, which only the first rank writes."""
        return self.checkpoints.output if self.comm.ranks.is_first else None


@dataclass(frozen=True)
class Setup:
    """What follows from the dtype."""

    dtype: str
    planning: Planning
    engine_config: Config
    overflows_fp16: bool = False


def _config_and_tokenizer(settings: Settings) -> tuple[Any, Any]:
    config = load_config(settings)
    with explain_loading(settings.model_name_or_path):
        return config, load_tokenizer(settings)


def preview(settings: Settings, count: int) -> str:
    settings = with_whole_model(settings)
    config, tokenizer = _config_and_tokenizer(settings)
    return render_preview(prepare_data(settings, tokenizer, position_limit(config)), tokenizer, count)


def prepare(settings: Settings, device_check: DeviceCheck) -> Job:
    tracker_names(settings)
    settings = with_whole_model(settings)
    config, tokenizer = _config_and_tokenizer(settings)
    loaded = build_meta_model(config, settings)
    choices = Choices(trains_adapters_only(loaded.model, settings))
    meta = TransformedModel(loaded, settings, choices, new_token_ids(tokenizer, settings))
    device_check.submit(matmul_shapes(loaded.model, settings.lora_dim))
    data = prepare_data(settings, tokenizer, position_limit(config))
    check_token_ids(loaded.model, data.largest_token_id)
    log.info("\n".join(data.report))
    return Job(settings, config, tokenizer, data, meta)


def _measure(job: Job, resumed: Resumed | None) -> tuple[TransformedModel, ModelSize]:
    """A resumed run trains what it began with, whatever a new one would choose."""
    settings, meta = job.settings, job.meta
    if resumed and (choices := Choices.from_checkpoint(resumed.state)) != meta.choices:
        meta = job.transform(build_meta_model(job.config, settings), choices)
    size = measure(meta)
    log.info("Model: %s, of which %s stay frozen", settings.model_name_or_path, f"{size.frozen:,} parameters")
    for group in meta.groups:
        log.info("Training %s (%s parameters) at rate %g", group.name, f"{group.size:,}", group.learning_rate)
    return meta, size


def _set_up(run: Run, dtype: str) -> Setup:
    settings, earlier = run.job.settings, run.checkpoints.earlier_plan(dtype)
    overlay = read_overlay(settings, dtype, run.comm.ranks.world_size)
    size = run.size
    if settings.keeps_best and run.comm.device.type == "cpu":  # there, the best weights take the same memory
        share = 4 * size.trainable // run.comm.ranks.world_size
        size = replace(size, frozen=size.frozen + share // DTYPES[dtype].itemsize)
    planning = plan_memory(settings, size, run.meta, run.job.data, DTYPES[dtype], run.comm, earlier)
    config = make_config(settings, planning.plan, dtype, run.size.trainable, overlay)
    check_config(config)
    return Setup(dtype, planning, config)


def _set_up_without_fp16(run: Run) -> Setup:
    """A GPU that was given fp16 can only emulate bf16, so that is for where fp32 does not fit."""
    resumed = run.checkpoints.resumed
    setup = None
    if not (resumed and resumed.state.get("overflows_fp16") and resumed.state["dtype"] == "bf16"):
        with suppress(UserError):
            setup = _set_up(run, "fp32")
    how = "fp32" if setup else "emulated bf16, which needs less memory than fp32"
    setup = setup or _set_up(run, "bf16")
    log.info("This model's activations overflow fp16, so it trains in %s.", how)
    return replace(setup, overflows_fp16=True)


def _load(run: Run) -> TransformedModel:
    job, resumed = run.job, run.checkpoints.resumed
    heap.return_freed_host_memory()
    loaded = open_model(job.config, job.settings)
    run.checkpoints.check_model(loaded.model)
    if resumed:
        return job.transform(loaded, Choices.from_checkpoint(resumed.state))
    transformed = job.transform(
        loaded, choose(loaded.model, job.tokenizer, job.data.train.tokens, job.settings)
    )
    refuse_merged_adapter(transformed, job.settings)
    return transformed


def _train(run: Run, setup: Setup) -> tuple[TransformedModel, dict[str, Any]]:
    """Returns the trained model, and the figures for summary.json."""
    settings, data, comm, checkpoints = run.job.settings, run.job.data, run.comm, run.checkpoints
    dtype, planning, resumed = DTYPES[setup.dtype], setup.planning, checkpoints.resumed
    transformed = _load(run)
    parameters = sum(group.size for group in transformed.groups)
    rounded = transformed.place(placement_for(planning.plan, setup.engine_config, dtype, comm.device))
    objective, optimizer = Objective(transformed, dtype), make_optimizer(transformed.groups)
    state = TrainState(run.steps, transformed.choices, setup.dtype, setup.overflows_fp16)
    if resumed:
        state.restore(resumed.state["history"])
    best = BestWeights(trainable(transformed.model), comm) if settings.keeps_best else None
    with running_engine(objective, optimizer, setup.engine_config) as engine, fast_cpu_dropout(comm.device):
        restore_weights(checkpoints, engine, transformed.model, rounded)
        trainer = Trainer(engine, comm, planning, settings.max_grad_norm, run.stopping)
        run_startup_checks(trainer, data, state, settings)
        restore_optimizer(checkpoints, trainer, optimizer)
        if best:
            restore_best(checkpoints, state, best)
        checkpoints.begin(parameters, run.result_bytes)
        with Reporter(settings, state, run.output) as reporter:
            if run.output:
                write_settings(_as_begun(run, transformed.choices), run.output.work / SETTINGS)
            TrainingLoop(trainer, optimizer, data, state, reporter, checkpoints, best).run()
        take_master_weights(engine, trainer.parameters, trainer.plan.offload)
    saved_step = report_best(state, settings.keeps_best) if comm.ranks.is_first else None
    summary = {
        "train_examples": len(data.train),
        "eval_examples": len(data.eval),
        "trainable_parameters": parameters,
        "dtype": setup.dtype,
        "predicted_memory_bytes": trainer.planning.predicted_bytes,
        "peak_memory_bytes": comm.all_reduce_max(memory.peak_bytes(comm.device)),
        **figures(state),
        "saved_step": saved_step,
        "stopped_early": state.step < state.steps,
        "seconds_to_first_step": reporter.seconds_to_first_step,
        "packed": objective.path.packed,
        "shared_prefixes": objective.path.shares_prefixes,
        "chunked_loss": objective.path.chunked,
        "compiled": objective.blocks.compiled,
        "graph_replays": objective.transformed.graphs.replays,
        "resumed_after_step": resumed and resumed.step,
        "checkpoint_seconds": checkpoints.seconds,
        "unquantized_layers": state.unquantized_layers,
        "memory_plan": trainer.plan.to_json(),
    }
    objective.take(Path())
    if best:
        best.put_back()
    transformed.release()
    return transformed, summary


def _as_begun(run: Run, choices: Choices) -> Settings:
    """The settings that repeat this run, also if it began under other defaults."""
    settings = run.job.settings
    if choices.adapters_only != run.job.meta.choices.adapters_only:
        settings = replace(settings, only_optimize_lora=choices.adapters_only)
    return replace(settings, lora_init=run.checkpoints.as_begun.get("--lora_init", settings.lora_init))


def _free_memory() -> None:
    heap.return_freed_host_memory()
    heap.release_freed_memory()


def _train_in_a_dtype_that_works(run: Run, setup: Setup) -> tuple[TransformedModel, dict[str, Any]]:
    try:
        return _train(run, setup)
    except Fp16Overflow:
        if run.job.settings.dtype != "auto":
            raise
    _free_memory()  # only now, since the traceback held on to the model
    setup = _set_up_without_fp16(run)
    log.info(setup.planning.describe())
    return _train(run, setup)


def _save(run: Run, transformed: TransformedModel, summary: dict[str, Any]) -> None:
    job, output = run.job, run.output
    run.checkpoints.make_room(run.result_bytes)
    started = time.perf_counter()
    with staged(output) if output else nullcontext() as folder:
        result = ExportJob(transformed, job.tokenizer, job.data.stop_token_ids, job.settings)
        saved = export(result, folder)
        if output and folder:
            draw_curves(output.work, folder)
            write_cards(result, summary, folder, output)
            summary |= saved.figures | {"save_seconds": time.perf_counter() - started}
            summary["peak_memory_bytes"] = max(
                summary["peak_memory_bytes"], memory.peak_bytes(run.comm.device)
            )
            (folder / SUMMARY).write_text(json.dumps(summary, indent=2))
    run.checkpoints.finish()
    log.info(
        "Trained on %s tokens at %s tokens/s, computing %.0f%% of them, in %.1f GiB. Saved %s to %s",
        f"{summary['train_tokens']:,}",
        f"{summary['tokens_per_second']:,.0f}",
        100 * summary["computed_share"],
        summary["peak_memory_bytes"] / memory.GIB,
        saved.description,
        job.settings.output_dir,
    )


def fine_tune(job: Job, device: Device, ranks: Ranks) -> None:
    settings, data = job.settings, job.data
    examples_per_step = settings.examples_per_step(ranks.world_size)
    steps = count_steps(len(data.train), examples_per_step, settings.num_train_epochs, settings.max_steps)
    refuse_zero_rate(settings, job.meta.groups, steps)
    log.info(device.describe(ranks))
    log.info("Steps: %s of %s examples", f"{steps:,}", f"{min(examples_per_step, len(data.train)):,}")

    with (
        init_distributed(ranks, torch.device(device.torch_name)) as comm,
        claim_output(settings, {SUMMARY, *files_to_save(settings)}, steps, comm) as output,
        Stopping(comm) as stopping,
    ):
        if len(set(comm.all_gather_object(device.dtype))) > 1:
            raise UserError(
                "The ranks' devices differ, and so do their dtypes.", "Give --dtype fp16 or fp32."
            )
        checkpoints = Checkpoints(settings, data, output, comm)
        resumed = checkpoints.find(job.meta.choices.adapters_only)
        run = Run(job, steps, *_measure(job, resumed), comm, checkpoints, stopping)
        check_keeping_best(settings, data, run.size.trainable, comm)
        if run.output:
            check_space(run.output, run.result_bytes, resuming=bool(resumed))
        # Trained weights might pass the start-up check, and then overflow on other examples.
        overflowed = resumed and resumed.state.get("overflows_fp16") and device.dtype == "fp16"
        setup = _set_up_without_fp16(run) if overflowed else _set_up(run, device.dtype)
        log.info(setup.planning.describe())
        if settings.check:
            log.info("All checks passed.")
            return

        transformed, summary = _train_in_a_dtype_that_works(run, setup)
        _free_memory()
        _save(run, transformed, summary)
