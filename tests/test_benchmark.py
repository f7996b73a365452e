"""The benchmark gives every contender the same work, and reports what they did."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import compare
from benchmarks.contenders import Contender, list_contenders
from benchmarks.options import parse_options
from benchmarks.peers.job import Job
from benchmarks.peers.model import load_for_autocast
from benchmarks.peers.trl_setting import SWEEPS, TrlSetting
from benchmarks.survey import operations_per_token
from benchmarks.workload import data_folder, model_folder
from utils.data.examples import Examples
from utils.errors import UserError
from utils.settings.command_line import parse_settings

ROOT = Path(__file__).parent.parent
FACTS = {
    "device": "cpu",
    "hardware": "a machine",
    "versions": {},
    "matmul_rate": 1e12,
    "operations_per_token": 1e9,
    "operations_per_token_shared": 1e8,
    "mean_length": 205,
    "eval_tokens": 600,
}

# Stands in for a contender: a slow warm-up step, then 100 and 300 tokens at the rate in its first argument.
REPORTER = """
import json, pathlib, sys
rate, trainable, output = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3].partition("=")[2])
output.mkdir()
steps = [(200, 1000), (100, 100 / rate), (300, 300 / rate)]
(output / "metrics.jsonl").write_text("\\n".join(json.dumps(dict(tokens=t, seconds=s)) for t, s in steps))
summary = dict(skipped_steps=0, save_seconds=0, peak_memory_bytes=2**30, trainable_parameters=trainable)
summary["evaluations"] = [dict(loss=5, seconds=9), dict(loss=4, seconds=2)]
(output / "summary.json").write_text(json.dumps(summary))
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    work = tmp_path_factory.mktemp("benchmark")
    model = str(model_folder(work, "tiny"))
    data = str(data_folder(work, model, "short", rows=(24, 6), examples_per_step=8))
    flags = "--dtype fp32 --dropout 0 --lora_dim 4 --examples_per_step 8 --max_seq_len 48"
    flags += " --warmup_steps 1 --steps 2"
    given = parse_options([*flags.split(), "--model", model, "--data", data, "--work", str(work)])
    return given.on_device("cpu")


def load_job(options, *flags):
    job = Job.load(parse_settings([*options.shared_flags(), *flags]))
    return replace(job, device=torch.device("cpu"))


def test_chat_examples_average_205_tokens_in_every_step(options):
    data = data_folder(options.work, options.model, "chat", rows=(256, 8), examples_per_step=64)
    job = load_job(replace(options, data=str(data), max_seq_len=512, examples_per_step=64))
    assert (len(job.train), job.train.lengths.max()) == (256, 512)
    assert [job.train.lengths[step].mean() for step in job.steps] == pytest.approx([205] * 3, abs=3)


@pytest.mark.parametrize("train", ["lora", "lora_only", "full"])
def test_operations_per_token_are_those_that_torch_counts(options, train):
    pytest.importorskip("peft")
    job = load_job(replace(options, train=train, lora_dim=32))
    model = load_for_autocast(job, "eager")
    model.enable_input_require_grads()  # the formula does not single out the first block
    tokens = torch.tensor(job.train.tokens[None, :20], dtype=torch.long)
    job = replace(job, train=Examples.from_lists(tokens.tolist()), steps=[np.array([0])])
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, logits_to_keep=19).logits.sum().backward()
    # Eager attention also computes the masked half of the scores, which is about 2% here.
    assert operations_per_token(job) == pytest.approx(counter.get_total_flops() / 20 * 0.985, rel=0.015)


@pytest.mark.parametrize(
    ("lengths", "least", "most"),
    [("replies", 0.7, 1), ("system_prompt", 0.08, 0.2), ("documents", 0.2, 0.45)],
)
def test_utilisation_counts_only_the_work_that_is_done(options, lengths, least, most):
    data = data_folder(options.work, options.model, lengths, rows=(24, 8), examples_per_step=8)
    job = load_job(replace(options, data=str(data), max_seq_len=1280))
    assert least < operations_per_token(job, share=True) / operations_per_token(job) < most


def test_trl_and_the_plain_loop_reach_the_same_loss(options, tmp_path):
    pytest.importorskip("trl")
    from benchmarks.peers import plain, trl_trainer

    def outcome(name, train, *arguments):
        train(load_job(options, f"--output_dir={tmp_path / name}"), *arguments)
        summary = json.loads((tmp_path / name / "summary.json").read_text())
        return [summary["trainable_parameters"], *(each["loss"] for each in summary["evaluations"])]

    expected = outcome("plain", plain.train)
    assert expected[2] < expected[1] - 0.01
    for name in ("b4", "b3+logits"):
        assert outcome(name, trl_trainer.train, TrlSetting.parse(name), 1) == pytest.approx(
            expected, rel=1e-5
        )


def test_a_setting_whose_examples_see_each_other_is_refused(options, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from benchmarks.peers import trl_trainer

    honest = trl_trainer.hidden_states

    def leaking(model, inputs):
        return honest(model, inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])})

    monkeypatch.setattr(trl_trainer, "hidden_states", leaking)
    with pytest.raises(UserError, match="attend to each other"):
        trl_trainer.train(load_job(options, f"--output_dir={tmp_path}"), TrlSetting.parse("b4+flat"), 1)


def test_grouping_keeps_the_examples_and_the_size_of_a_step():
    pytest.importorskip("trl")
    from benchmarks.peers.trl_trainer import group_by_length

    lengths = np.array([5, 80, 20, 70, 10, 60, 30, 40])
    steps = group_by_length([np.arange(4), np.arange(4, 8)], lengths, batch_size=2)
    assert [lengths[step].tolist() for step in steps] == [[80, 70, 30, 20], [60, 40, 10, 5]]


def test_the_product_shares_a_step_among_its_ranks(options):
    options = replace(options, ranks=2, zero_stage=3, product_flags=["--compile"], contenders=["product"])
    (product,) = list_contenders(options, "cpu")
    settings = parse_settings(product.arguments[product.arguments.index(str(ROOT / "main.py")) + 1 :])
    assert (settings.examples_per_step(2), settings.zero_stage, settings.compile) == (8, 3, True)


@pytest.mark.parametrize("device", SWEEPS)
def test_a_sweep_runs_each_setting_with_and_without_the_tuned_allocator(device):
    flags = ["--contenders", "trl", "--trl", "sweep", "default", "--tune_allocator", "both"]
    options = parse_options(flags).on_device(device)
    assert len({TrlSetting.parse(name) for name in options.trl}) == len(SWEEPS[device])
    assert [each.tuned for each in list_contenders(options, device)] == [False, True] * len(SWEEPS[device])


def compare_stand_ins(options, monkeypatch, contenders, **changes):
    monkeypatch.setattr(compare, "survey_apart", lambda options: (options, FACTS))
    monkeypatch.setattr(compare, "list_contenders", lambda *_: contenders)
    return compare.compare(replace(options, **changes))


def test_the_report_leaves_out_the_warm_up_and_survives_a_failing_peer(options, tmp_path, monkeypatch):
    contenders = [
        Contender("product", "product", ["-c", REPORTER, "600", "10"]),
        Contender("padded", "padded", ["-c", "raise MemoryError('no room')"]),
        Contender("trl", "trl slow", ["-c", REPORTER, "100", "11"]),
        Contender("trl", "trl fast", ["-c", REPORTER, "200", "10"]),
    ]
    compare_stand_ins(options, monkeypatch, contenders, results=tmp_path)
    order = [run["name"] for run in json.loads((tmp_path / "results.json").read_text())["runs"]]
    assert order == ["product", "padded", "trl slow", "trl fast", "product", "trl fast"]
    report = (tmp_path / "results.md").read_text()
    assert "| trl fast | 200 | 200, 200 | 3.00x | 20% | 300 | 1000.0 |" in report
    assert "| 1.00 | 5.0000 | 4.0000 |" in report
    assert "- padded: exit status 1: MemoryError: no room" in report
    assert "- trl slow: not equal work: 11 trainable parameters, where product has 10" in report


def test_the_deadline_ends_a_run_and_starts_no_other(options, tmp_path, monkeypatch):
    endless = Contender("plain", "plain", ["-c", "import signal; signal.pause()"])
    runs = compare_stand_ins(options, monkeypatch, [endless, endless], results=tmp_path, deadline=1)
    assert runs[1].failure == "repeat 1 was not started before the deadline"
    assert "- plain: " in (tmp_path / "results.md").read_text()


def test_the_gpu_suite_goes_on_after_a_failing_stage(tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/usr/bin/env bash\n[[ $* == *recipe_log* ]] && exit 1\necho "$@"\n[[ $2 != pytest ]]\n'
    )
    python.chmod(0o755)
    command = ["bash", ROOT / "benchmarks/gpu_suite.sh"]
    variables = {"PYTHON": str(python), "RESULTS": "results", "WORK": "work"}
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | variables).returncode == 1
    outcomes = [line.split()[1:3] for line in (tmp_path / "results/stages.txt").read_text().splitlines()]
    later = ["fp16", "bf16", "small_card", "benchmark", "shared", "unshared", "small_steps", "experts"]
    later += ["int8", "long"]
    assert outcomes == [["tests", "failed"], *([stage, "passed"] for stage in later)]

    def flags(stage, skip):
        return (tmp_path / f"results/{stage}.log").read_text().splitlines()[0].split()[skip:]

    assert parse_settings(flags("fp16", 1)).dtype == "fp16"
    assert parse_settings(flags("small_card", 1)).memory_limit_gb == 7
    assert parse_options(flags("benchmark", 2)).shape == "1.3b"
    assert parse_options(flags("shared", 2)).lengths == "system_prompt"
    assert parse_options(flags("small_steps", 2)).examples_per_step == 16
    assert parse_options(flags("int8", 2)).product_flags == ["--load_in_8bit", ""]
    assert "--memory_limit_gb" in flags("long", 2)


def test_the_runner_of_contenders_does_not_import_torch():
    """Its memory would count towards their peaks."""
    check = "import sys, benchmarks.compare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
