"""Each flag does its job."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs import ROOT, command, launcher, logged, train_here
from tests.tiny import make_model, write_model
from tests.transformed import transform
from utils.errors import UserError
from utils.settings.command_line import parse_settings
from utils.training import trainer


def settings_of(flags):
    return parse_settings(["--model_name_or_path", "model", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--lora_dim -1", "whole number of at least 0"),
        ("--learning_rate nan", "number of at least 0"),
        ("--dropout 1", "below 1"),
        ("--data_split 0,5,5", "first share"),
        ("--data_split 1,1", "three shares"),
        ("--zero_stage 4", "invalid choice"),
        ("--offload", "needs ZeRO"),
        ("--only_optimize_lora", "needs LoRA"),
        ("--save_adapter_only", "needs LoRA"),
        ("--no_such_flag", "unrecognized"),
    ],
)
def test_a_bad_flag_is_explained(flags, complaint):
    with pytest.raises(UserError, match=complaint):
        settings_of(flags)


@pytest.mark.parametrize(("flag", "code"), [("--help", 0), ("--lora_dim=x", 1)])
def test_help_and_mistakes_are_answered_without_torch(flag, code):
    done = command("-X", "importtime", ROOT / "main.py", flag)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code and "utils.settings" in imported
    assert not imported & {"torch", "transformers", "numpy"} and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("architecture", "flags", "expected"),
    [
        ("opt", "", {"fc1.weight": 1e-5, "embed_tokens.weight": 1e-5}),
        (
            "opt",
            "--lora_dim 4",
            {"fc1.lora_left_weight": 5e-4, "fc1.weight": None, "fc1.bias": 1e-3, "embed_tokens.weight": 1e-3},
        ),
        (
            "opt",
            "--lora_dim 4 --learning_rate 0.1",
            {"fc1.lora_left_weight": 5e-4, "final_layer_norm.weight": 0.1},
        ),
        (
            "opt",
            "--lora_dim 4 --learning_rate 0.1 --only_optimize_lora",
            {"fc1.lora_left_weight": 0.1, "fc1.bias": None},
        ),
        ("opt-350m", "--lora_dim 4", {"project_in.weight": None, "embed_positions.weight": 1e-3}),
        ("gpt2", "--lora_dim 4", {"c_attn.lora_right_weight": 5e-4, "wte.weight": None, "ln_f.weight": None}),
        ("llama", "--lora_dim 4 --no-only_optimize_lora", {"norm.weight": 1e-3, "lm_head.weight": None}),
        (
            "llama",
            "--lora_dim 4 --lora_module_name q_proj v_proj --lora_learning_rate 0.2",
            {"v_proj.lora_left_weight": 0.2, "k_proj.weight": None, "embed_tokens.weight": None},
        ),
        (
            "llama",
            "--lora_dim 4 --lora_module_name q_proj k_proj v_proj o_proj gate_proj up_proj down_proj",
            {"down_proj.lora_left_weight": 5e-4, "norm.weight": None, "embed_tokens.weight": None},
        ),
        (
            "llama",
            "--lora_dim 4 --lora_module_name layers.",
            {"norm.weight": 1e-3, "embed_tokens.weight": 1e-3},
        ),
        ("gpt2", "--lora_dim 4 --lora_module_name h.1.", {"wte.weight": 1e-3, "h.0.mlp.c_fc.weight": None}),
        ("opt", "--lora_dim 4 --lora_module_name q_proj", {"embed_tokens.weight": 1e-3, "fc1.weight": None}),
        (
            "llama",
            "--lora_dim 4 --lora_module_name all-linear --learning_rate 0.1",
            {"up_proj.lora_left_weight": 0.1, "lm_head.weight": None, "embed_tokens.weight": None},
        ),
        ("opt-350m", "--lora_dim 4 --lora_module_name all-linear", {"project_in.lora_left_weight": 5e-4}),
    ],
)
def test_what_trains_and_at_which_rate(architecture, flags, expected):
    model = make_model(architecture)
    groups = transform(model, settings_of(f"{flags} --weight_decay 0.3")).groups
    group_of = {id(parameter): group for group in groups for parameter in group.parameters}
    for ending, rate in expected.items():
        found = [p for name, p in model.named_parameters() if name.endswith(ending)]
        assert found and all(p.requires_grad == (rate is not None) for p in found), ending
        assert rate is None or {group_of[id(p)].learning_rate for p in found} == {rate}, ending
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_bias_or_norm = name.endswith("bias") or "norm" in name or "ln_" in name
            assert group_of[id(parameter)].weight_decay == (0 if is_bias_or_norm else 0.3), name


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("cosine", [0, 1, 0.75, 0.25]),
        ("cosine_with_restarts", [0, 1, 0.75, 0.25]),
        ("linear", [0, 1, 2 / 3, 1 / 3]),
        ("polynomial", [0, 1, 2 / 3, 1 / 3 + 1e-4 * 2 / 3]),  # it ends at 1e-4 of the rate
        ("constant", [1, 1, 1, 1]),
        ("constant_with_warmup", [0, 1, 1, 1]),
    ],
)
def test_schedules_over_max_steps_that_outlast_an_epoch(schedule, factors, flags, tmp_path):
    more = [
        "--lr_scheduler_type",
        schedule,
        "--num_warmup_steps",
        1,
        "--max_steps",
        4,
        "--learning_rate",
        0.01,
    ]
    summary = train_here(*flags, *more, "--per_device_train_batch_size", 5, "--max_eval_examples", 2)
    assert logged(tmp_path / "out", "learning_rate") == pytest.approx([0.01 * f for f in factors], rel=1e-4)
    assert [evaluation["step"] for evaluation in summary["evaluations"]] == [0, 3, 4]
    assert (summary["train_examples"], summary["eval_examples"], summary["optimizer_steps"]) == (13, 2, 4)


def test_a_warm_up_as_long_as_the_run_still_saves(flags):
    more = ["--lr_scheduler_type", "polynomial", "--num_warmup_steps", 2, "--max_steps", 2]
    assert train_here(*flags, *more)["optimizer_steps"] == 2


def test_dropout_follows_the_seed_and_survives_gradient_checkpointing(flags, tmp_path):
    def losses(*more):
        train_here(*flags, "--learning_rate", 0.01, "--max_steps", 2, *more)
        return logged(tmp_path / "out", "loss")

    dropped = losses("--dropout", 0.3)
    assert dropped == pytest.approx(losses("--dropout", 0.3, "--gradient_checkpointing"), rel=1e-5)
    assert dropped != pytest.approx(losses("--dropout", 0.3, "--seed", 1), rel=1e-4)
    assert dropped != pytest.approx(losses(), rel=1e-4)


def test_the_evaluation_batch_size_bounds_batches_and_changes_no_result(flags, monkeypatch):
    whole, sizes, collate = train_here(*flags)["evaluations"][0], [], trainer.collate
    monkeypatch.setattr(trainer, "collate", lambda *given: sizes.append(len(given[1])) or collate(*given))
    cut = train_here(*flags, "--per_device_eval_batch_size", 2)["evaluations"][0]
    assert sorted(sizes[-3:]) == [1, 2, 2] and cut["loss"] == pytest.approx(whole["loss"], rel=1e-6)


def test_a_deepspeed_file_is_laid_over_ours(flags, tmp_path, monkeypatch):
    given = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "gradient_accumulation_steps": 2}
    (tmp_path / "ds.json").write_text(
        json.dumps(given | {"zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}}), "utf-8-sig"
    )
    engines, step = [], trainer.step_engine
    monkeypatch.setattr(trainer, "step_engine", lambda *given: engines.append(given[0]) or step(*given))
    train_here(
        *flags,
        "--zero_stage",
        2,
        "--gradient_accumulation_steps",
        2,
        "--deepspeed_config",
        tmp_path / "ds.json",
    )
    assert engines[0].zero_reduce_bucket_size() == 5000 and engines[0].gradient_clipping() == 1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"zero_optimization": {"stage": 3}}', "--zero_stage"),
        ('{"fp16": {"enabled": true}}', "--dtype"),
        ('{"train_batch_size": 7}', "batch size"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}', "--offload"),
        ('{"optimizer": {"type": "Lamb"}}', "--learning_rate"),
        ('{"zero_optimization": {"no_such_key": 1}}', "no_such_key"),
        ("[1]", "JSON object"),
        ("{", "line 1"),
    ],
)
def test_a_deepspeed_file_that_conflicts_or_is_broken_is_refused(text, complaint, flags, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UserError, match=complaint):
        train_here(*flags, "--deepspeed_config", tmp_path / "ds.json")


@pytest.mark.parametrize(("name", "ranks"), [("python", 1), ("torchrun", 2), ("deepspeed", 2)])
def test_each_launcher_trains_logs_once_and_draws_curves(name, ranks, flags, tmp_path):
    more = [
        "--lora_dim",
        4,
        "--per_device_train_batch_size",
        4 // ranks,
        "--learning_rate",
        0.01,
        "--num_train_epochs",
        2,
    ]
    more += [
        "--print_loss",
        "--enable_tensorboard",
        "--tensorboard_path",
        tmp_path / "board",
        "--deepspeed",
        "--compute_fp32_loss",
    ]
    done = command(*launcher(name, ranks), ROOT / "main.py", *flags, *more)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    perplexities = [float(line.split()[1].rstrip(",")) for line in lines if line.startswith("ppl: ")]
    assert len(perplexities) == 3 and perplexities[-1] < perplexities[0]
    assert sum(line.startswith("step ") for line in lines) == 8 and "\r" not in done.stdout + done.stderr
    curves = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in curves.Scalars("eval/ppl")] == pytest.approx(perplexities, rel=1e-4)
    assert len(curves.Scalars("train/loss")) == 8


def test_check_reports_without_loading_weights_or_writing(flags, tmp_path):
    model = write_model(tmp_path / "model")
    save_file({"unrelated": torch.zeros(1)}, model / "model.safetensors")  # loading this would fail
    done = command(ROOT / "main.py", *flags, "--model_name_or_path", model, "--check")
    assert done.returncode == 0, done.stderr
    assert all(
        part in done.stdout for part in (torch.__version__, "13 train examples", "tokens a micro-batch")
    )
    assert not (tmp_path / "out").exists()
