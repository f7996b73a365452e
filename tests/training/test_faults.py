"""Gradients that are not finite, memory that runs out, and models that do not match their data."""

import json
import logging
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import reference
from tests.runs import command, train_here
from tests.tiny import WORDS, error, write_model
from utils.errors import UserError
from utils.model.objective import Objective
from utils.training import loss_scale, trainer

STEPS = ["--per_device_train_batch_size", 4, "--learning_rate", 1e-3, "--lr_scheduler_type", "constant"]


def weights(folder):
    return torch.cat([parameter.flatten() for parameter in reference.load(folder).parameters()])


def poison(monkeypatch, steps):
    """Make the loss of these steps NaN."""
    accumulate, backward, calls = trainer.Trainer.accumulate, trainer.Trainer.backward, []
    monkeypatch.setattr(trainer.Trainer, "accumulate", lambda *given: calls.append(1) or accumulate(*given))

    def poisoned(self, batch, weight, is_last):
        factor = torch.nan if len(calls) in steps else 1
        return backward(self, batch, weight * factor, is_last) * factor

    monkeypatch.setattr(trainer.Trainer, "backward", poisoned)


@pytest.mark.parametrize("layout", ["0", "1", "2", "3", "1 --offload", "2 --offload", "3 --offload"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(layout, flags, tmp_path, monkeypatch):
    flags += [
        *STEPS,
        "--zero_stage",
        *layout.split(),
        "--per_device_train_batch_size",
        13,
        "--max_tokens_per_micro_batch",
        150,
    ]
    train_here(*flags, "--max_steps", 2, "--output_dir", tmp_path / "clean")
    poison(monkeypatch, steps={2})
    summary = train_here(*flags, "--max_steps", 3)
    assert (summary["optimizer_steps"], summary["skipped_steps"]) == (2, 1)
    assert error(weights(tmp_path / "out"), weights(tmp_path / "clean")) < 1e-5


@pytest.mark.parametrize(("steps", "complaint"), [(50, "8 of 9 steps"), (3, "2 of 3 steps")])
def test_a_run_that_keeps_skipping_fails_and_saves_nothing(steps, complaint, flags, tmp_path, monkeypatch):
    poison(monkeypatch, steps=range(2, 100))
    with pytest.raises(UserError, match=complaint):
        train_here(*flags, *STEPS, "--max_steps", steps)
    assert not (tmp_path / "out/model.safetensors").exists() and not (tmp_path / "out/summary.json").exists()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_loss_scale_that_overflows_costs_no_step(stage, flags, tmp_path, monkeypatch):
    flags += [*STEPS, "--dtype", "fp16", "--zero_stage", stage]
    want = train_here(*flags)["evaluations"][-1]["loss"]
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**28)
    summary = train_here(*flags)
    assert summary["skipped_steps"] == 0 and summary["evaluations"][-1]["loss"] == pytest.approx(
        want, rel=1e-4
    )


def test_a_bad_step_that_the_scale_did_not_cause_leaves_the_scale_alone(flags, monkeypatch):
    backward, finish, scales = trainer.Trainer.backward, trainer.Trainer.finish, []

    def first_step_is_bad(self, batch, weight, is_last):
        return backward(self, batch, weight if scales else torch.inf, is_last)

    def noting_the_scale(self, *given):
        result = finish(self, *given)
        scales.append(self.loss_scale.value)
        return result

    monkeypatch.setattr(trainer.Trainer, "backward", first_step_is_bad)
    monkeypatch.setattr(trainer.Trainer, "finish", noting_the_scale)
    assert train_here(*flags, *STEPS, "--dtype", "fp16")["skipped_steps"] == 1
    assert scales[0] == loss_scale.FIRST


def test_the_loss_scale_keeps_gradients_that_fp16_would_lose(flags, monkeypatch):
    """As in a step of ten million tokens."""
    monkeypatch.setattr(trainer, "count_labels", lambda *_: 10**7)
    norms, finish = [], trainer.Trainer.finish
    monkeypatch.setattr(trainer.Trainer, "finish", lambda *given: norms.append(finish(*given)) or norms[-1])
    for dtype in ("fp32", "fp16"):
        train_here(*flags, "--dtype", dtype)
    assert norms[1].grad_norm == pytest.approx(norms[0].grad_norm, rel=5e-3)


def run_out_above(monkeypatch, tokens):
    forward = Objective.forward

    def limited(self, batch, **options):
        if torch.is_grad_enabled() and len(batch.labels) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, batch, **options)

    monkeypatch.setattr(Objective, "forward", limited)


def test_a_step_that_runs_out_of_memory_is_redone_with_the_same_examples(
    flags, tmp_path, monkeypatch, caplog
):
    flags += [*STEPS, "--per_device_train_batch_size", 7]
    train_here(*flags, "--output_dir", tmp_path / "clean")
    run_out_above(monkeypatch, 64)
    with caplog.at_level(logging.WARNING):
        assert train_here(*flags)["memory_plan"]["recomputed_blocks"] == 2
    assert "Memory is short" in caplog.text
    assert error(weights(tmp_path / "out"), weights(tmp_path / "clean")) < 1e-5


@pytest.mark.parametrize(
    ("stage", "tokens", "cure"), [(2, 64, "--gradient_checkpointing"), (0, 8, "--max_seq_len")]
)
def test_running_out_beyond_repair_names_the_cure(stage, tokens, cure, flags, monkeypatch):
    run_out_above(monkeypatch, tokens)
    with pytest.raises(UserError, match=cure):
        train_here(*flags, "--zero_stage", stage)


def test_a_tokenizer_larger_than_the_model_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="only 50 embeddings"):
        train_here(*flags, "--model_name_or_path", write_model(tmp_path / "model", vocab_size=50))


def test_missing_weights_are_refused(flags, tmp_path):
    path = write_model(tmp_path / "model") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "1.fc1" not in name}, path)
    with pytest.raises(UserError, match="lacks 2 tensors"):
        train_here(*flags, "--model_name_or_path", path.parent)


def test_without_a_compiler_the_run_goes_on_uncompiled(flags, monkeypatch, caplog):
    def no_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **options: compile_with(code, backend=no_compiler))
    with caplog.at_level(logging.WARNING):
        assert not train_here(*flags, "--compile")["compiled"]
    assert caplog.text.count("Not using compiled blocks") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", ["opt", "llama", "gpt2"])
def test_micro_batches_never_wait_for_the_gpu(architecture, flags, tmp_path, monkeypatch):
    accumulate = trainer.Trainer.accumulate

    def strictly(self, step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return accumulate(self, self.stage(step.examples, step.chosen))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.Trainer, "accumulate", strictly)
    model = write_model(tmp_path / "model", architecture)
    more = ["--dtype", "bf16", "--dropout", 0.1, "--lora_dim", 8, "--max_tokens_per_micro_batch", 100]
    assert train_here(*flags, "--model_name_or_path", model, *more)["optimizer_steps"] == 1


@pytest.mark.cuda
def test_a_real_shortage_of_gpu_memory_is_survived(flags, tmp_path):
    """A budget given by hand is checked against the plan, so here the plan is made to guess too low."""
    (tmp_path / "hopeful.py").write_text(
        "import runpy, sys\n"
        "sys.path.insert(0, '.')\n"
        "from utils.machine import memory_prediction as p\n"
        "p.working_bytes = lambda *_: p.Peak(0, 0)\n"
        "runpy.run_path('main.py', run_name='__main__')\n"
    )
    model, data = write_model(tmp_path / "model", ffn_dim=16384), tmp_path / "rows.jsonl"
    rows = (
        {"text": " ".join(random.Random(n).choices(WORDS, k=30))} for n in range(1000)
    )  # they share little
    data.write_text("\n".join(map(json.dumps, rows)))
    more = ["--model_name_or_path", model, "--data_path", data, "--per_device_train_batch_size", 1000]
    done = command(tmp_path / "hopeful.py", *flags, *more, "--memory_limit_gb", 1, gpu=True)
    assert done.returncode == 0 and "Memory is short" in done.stdout, done.stdout + done.stderr
