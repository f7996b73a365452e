"""--eval_only from top to bottom: data, plan, a frozen model, each example's loss."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from utils.cpu import heap
from utils.data.examples import Examples
from utils.data.prepare import PreparedData, prepare_data
from utils.data.preview import render_preview
from utils.data.tokenizing.prompt_form import recall_system_prompt
from utils.errors import Stopped, UserError
from utils.machine import kernel_check
from utils.machine.device_check import Device, DeviceCheck
from utils.machine.memory_plan import ModelSize
from utils.machine.ranks import Ranks
from utils.model.configuration import position_limit
from utils.model.loading import DTYPES, build_meta_model, check_token_ids, load_model
from utils.model.objective import Objective
from utils.model.size import matmul_shapes, measure
from utils.model.trained import TrainedModel, find_trained
from utils.model.transforms.pipeline import TransformedModel
from utils.output.evaluation_files import EXAMPLES, write_evaluation
from utils.output.ownership import model_files
from utils.printable import printable
from utils.settings import Settings
from utils.training.already_merged import refuse_merged_adapter
from utils.training.distributed import Communicator, init_distributed
from utils.training.engine import placement_for, running_engine
from utils.training.engine_config import make_config
from utils.training.evaluation import Scores, score_examples, summarize
from utils.training.int8_checks import settle_int8
from utils.training.planning import Planning, plan_memory
from utils.training.reporting import as_json, log_evaluation
from utils.training.startup_checks import take_fastest_path
from utils.training.stopping import StopAgreed, Stopping
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)

WORST_SHOWN = 5
_PLANNED_EXAMPLES = 256  # enough to fill a micro-batch
_SHOWN_TOKENS = 40


@dataclass(frozen=True)
class Job:
    """All that is known before a weight is loaded."""

    given: Settings
    trained: TrainedModel
    data: PreparedData
    meta: TransformedModel
    size: ModelSize


def _model_and_data(given: Settings) -> tuple[TrainedModel, PreparedData]:
    trained = find_trained(given)
    settings = trained.settings
    if settings.system_prompt is None and (system := recall_system_prompt(trained.tokenizer)):
        log.info(
            "Rows without a system prompt get the one that was trained with; --system_prompt '' gives none."
        )
        settings = replace(settings, system_prompt=system)
    data = prepare_data(settings, trained.tokenizer, position_limit(trained.config))
    # The memory plan and the start-up comparison look at the examples that will be computed.
    return trained, replace(data, train=data.eval)


def preview(settings: Settings, count: int) -> str:
    trained, data = _model_and_data(settings)
    return render_preview(data, trained.tokenizer, count)


def prepare(settings: Settings, device_check: DeviceCheck) -> Job:
    trained, data = _model_and_data(settings)
    meta = trained.transform(build_meta_model(trained.config, trained.settings))
    device_check.submit(matmul_shapes(meta.model, trained.settings.lora_dim))
    check_token_ids(meta.model, data.largest_token_id)
    log.info("\n".join(data.report))
    size = measure(meta)
    size = replace(size, frozen=size.frozen + size.trainable, trainable=0, head_trains=False)
    return Job(settings, trained, data, meta, size)


def _plan(job: Job, dtype: str, comm: Communicator) -> Planning:
    settings = job.trained.settings
    is_partitioned = settings.zero_stage == 3  # the lower stages partition only what training adds
    settings = replace(
        settings,
        per_device_train_batch_size=_PLANNED_EXAMPLES,
        gradient_accumulation_steps=1,
        max_steps=1,
        zero_stage=3 if is_partitioned else 0,
        offload=settings.offload and is_partitioned,
    )
    planning = plan_memory(settings, job.size, job.meta, job.data, DTYPES[dtype], comm)
    log.info("Memory: about %.1f GiB", planning.predicted_bytes / 2**30)
    return planning


def _score(job: Job, dtype: str, comm: Communicator) -> tuple[Scores, float]:
    """On an engine without an optimizer. Also returns the seconds that the scoring took."""
    trained, examples, planning = job.trained, job.data.eval, _plan(job, dtype, comm)
    settings = trained.settings
    config = make_config(settings, planning.plan, dtype, 0, {})
    transformed = trained.transform(load_model(trained.config, settings))
    refuse_merged_adapter(transformed, settings)
    trained.place(transformed, placement_for(planning.plan, config, DTYPES[dtype], comm.device))
    objective, longest = Objective(transformed, DTYPES[dtype]), int(examples.lengths.max())
    kernel_check.allow_triton(bool(settings.compile))
    with running_engine(objective, None, config) as engine:
        trainer = Trainer(engine, comm, planning, 0.0, Stopping(comm))
        take_fastest_path(trainer, examples, longest)
        settle_int8(trainer, examples)
        started = time.perf_counter()
        try:
            scores = score_examples(trainer, examples, settings.per_device_eval_batch_size)
        except StopAgreed:
            raise Stopped("The evaluation was stopped.", trainer.stopping.agreed_signal) from None
        return scores, time.perf_counter() - started


def _rows(scores: Scores, examples: Examples, order: np.ndarray) -> Iterator[dict[str, Any]]:
    origins = examples.origins
    assert origins
    for index in order.tolist():
        origin = origins.table[index]
        place = {
            "file": origins.files[origin["file"]],
            "row": int(origin["row"]),
            "line": int(origin["line"]) or None,
        }
        metrics = scores.metrics(slice(index, index + 1))
        del metrics["ppl"]
        yield as_json(place | metrics | {"scored_tokens": int(scores.labels[index])})


def _show_worst(job: Job, scores: Scores, worst: np.ndarray) -> None:
    def text(tokens: np.ndarray) -> str:
        return printable(" ".join(job.trained.tokenizer.decode(tokens, skip_special_tokens=True).split()))

    log.info("The highest losses:")
    for index, row in zip(worst, _rows(scores, job.data.eval, worst), strict=True):
        tokens, loss_mask = job.data.eval[index]
        log.info("  %.4f  %s, row %d", row["loss"], printable(row["file"]), row["row"])
        shown = text(tokens[:_SHOWN_TOKENS])
        if "exact_match" in row:
            prompt, reply = tokens[: loss_mask.argmax()], tokens[loss_mask]
            shown = f"{text(prompt[-_SHOWN_TOKENS:])}  =>  {text(reply[:_SHOWN_TOKENS])}"
        log.info("          %s", shown)


def _report(job: Job, scores: Scores, seconds: float, dtype: str) -> None:
    given, examples = job.given, job.data.eval
    evaluation = summarize(scores, examples, 0, seconds)
    log_evaluation(evaluation)
    order = np.argsort(-scores.losses / scores.labels, kind="stable")
    _show_worst(job, scores, order[:WORST_SHOWN])
    summary = {
        "model": given.model_name_or_path,
        "adapter": given.init_adapter and str(given.init_adapter),
        "eval_examples": len(examples),
        "dtype": dtype,
        "evaluations": [as_json(asdict(evaluation))],
    }
    folder = write_evaluation(given.output_dir, summary, _rows(scores, examples, order))
    log.info("Each example's loss is in %s, the highest first.", folder / EXAMPLES)


def _say_what_is_evaluated(given: Settings) -> None:
    adapter, output = given.init_adapter, given.output_dir
    log.info("Evaluating %s%s", given.model_name_or_path, f" with the adapter {adapter}" if adapter else "")
    if model_files(output) and not Path(adapter or given.model_name_or_path).resolve().is_relative_to(
        output.resolve()
    ):
        log.info("Note: to evaluate the result in %s instead, give it as --model_name_or_path.", output)


def evaluate_model(job: Job, device: Device, ranks: Ranks) -> None:
    log.info(device.describe(ranks))
    _say_what_is_evaluated(job.given)
    dtype = device.dtype
    with init_distributed(ranks, torch.device(device.torch_name)) as comm:
        if job.given.check:
            _plan(job, dtype, comm)
            log.info("All checks passed.")
            return
        scores, seconds = _score(job, dtype, comm)
        if dtype == "fp16" and job.given.dtype == "auto" and not np.isfinite(scores.losses).all():
            log.info("This model's activations overflow fp16, so it is evaluated in fp32.")
            heap.release_freed_memory()
            scores, seconds = _score(job, dtype := "fp32", comm)
        if not np.isfinite(scores.losses).all():
            cure = (
                "Use --dtype bf16 or fp32."
                if dtype == "fp16"
                else "Check that the model's weights are finite."
            )
            raise UserError("The evaluation loss is not finite.", cure)
        if ranks.is_first:
            _report(job, scores, seconds, dtype)
