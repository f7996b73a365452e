"""The memory plan's decisions, and the readings that it rests on."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import OPTConfig

from benchmarks.long_examples import FLAGS, LLAMA_8B
from benchmarks.on_paper import PaperRun
from tests.runs import ROOT, command, launcher
from tests.tiny import write_data, write_model
from utils.cpu import heap
from utils.errors import UserError
from utils.machine import memory
from utils.machine.memory_plan import chunk_tokens, evaluation_tokens
from utils.machine.memory_prediction import Peak, frozen_bytes, predict
from utils.machine.memory_search import tighter
from utils.machine.report import GIB
from utils.settings.command_line import parse_settings

OPT_1_3B = OPTConfig(
    hidden_size=2048, word_embed_proj_dim=2048, ffn_dim=8192, num_hidden_layers=24, num_attention_heads=32
)
STEP = [512] * 27 + [260] * 54  # 27,864 tokens


@cache
def measured(flags, ranks=1, device="cuda"):
    given = ["--model_name_or_path", "opt", "--per_device_train_batch_size", str(len(STEP)), *flags.split()]
    return PaperRun(OPT_1_3B, parse_settings(given), device).search(STEP * ranks, 0, ranks=ranks)


def search_for(flags, gib, host_gib=64, **where):
    return replace(measured(flags, **where), limit=Peak(int(gib * GIB), int(host_gib * GIB)))


def planned(flags, gib, host_gib=64, **where):
    search = search_for(flags, gib, host_gib, **where)
    plan = search.best()
    assert predict(search.size, search.work, plan).device <= gib * GIB
    return plan


def test_the_recipe_gives_up_tokens_then_recomputes_then_checkpoints_then_offloads():
    plans = [planned("--lora_dim 128", gib / 10) for gib in (780, 390, *range(110, 50, -1))]
    assert plans[0].tokens >= sum(STEP) > plans[1].tokens > plans[2].tokens > 2048
    steps = [(plan.offload, plan.tiled, plan.checkpointed_blocks > 0, plan.recomputes) for plan in plans]
    taken = list(dict.fromkeys(steps))
    assert taken[:3] == [(0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 1, 1)] and taken[-1][0]


def test_a_long_example_takes_each_step_only_when_it_must():
    pytest.importorskip("bitsandbytes")
    search = PaperRun(LLAMA_8B, parse_settings(FLAGS.split())).search([20000], 0)
    plans = [replace(search, limit=Peak(gib * GIB // 4, 2**50)).best() for gib in range(480, 31, -1)]
    steps = ("recomputes", "checkpointed_blocks", "tiled", "host_inputs", "host_embeddings", "offload")
    firsts = [next(n for n, plan in enumerate(plans) if getattr(plan, step)) for step in steps]
    assert firsts[0] > 0 and firsts == sorted(set(firsts))
    on_host = predict(search.size, search.work, plans[firsts[4] - 1]).host
    assert plans[firsts[4] - 1].host_inputs * 20000 * 4096 * 2 < on_host
    with pytest.raises(UserError, match="of host memory"):
        replace(search, limit=Peak(8 * GIB, 2 * GIB)).best()


@pytest.mark.parametrize(("gib", "tokens"), [(7.3, 6000), (15.2, 80000), (23, 160000)])
def test_llama_8b_has_room_for_long_examples(gib, tokens):
    pytest.importorskip("bitsandbytes")
    assert PaperRun(LLAMA_8B, parse_settings(FLAGS.split())).search([tokens], gib, 64).best().tokens >= tokens


def test_zero_3_gathers_only_what_it_must():
    flags = "--lora_dim 128 --zero_stage 3"
    assert planned(flags, 40).zero_stage == 0 and planned(f"{flags} --offload", 40).zero_stage == 3
    search = search_for(flags, 40, ranks=8)
    frozen = frozen_bytes(search.size, search.work, search.best())
    assert search.best().zero_stage == 3 and search.best().gathered_bytes == frozen
    assert planned(flags, 4, ranks=8).gathered_bytes < frozen / 2


def test_8_bits_take_little_more_than_half_the_frozen_memory():
    searches = [
        search_for(f"--lora_dim 16 --only_optimize_lora {more}", 8) for more in ("--load_in_8bit", "")
    ]
    eight, sixteen = (frozen_bytes(each.size, each.work, each.best()) for each in searches)
    assert eight <= 0.55 * sixteen


def test_flags_given_by_hand_are_kept():
    assert planned("--lora_dim 128 --gradient_checkpointing", 78).checkpointed_blocks == 24
    by_hand = planned("--lora_dim 128 --max_tokens_per_micro_batch 20000", 24)
    assert by_hand.tokens == 20000 and 0 < by_hand.checkpointed_blocks < 24


def test_what_cannot_fit_is_refused_with_a_figure_and_flags_that_do_fit():
    with pytest.raises(
        UserError, match=r"needs at least \d+\.\d GiB of GPU memory per rank, but has 4.0"
    ) as raised:
        planned("", 4)
    cures = str(raised.value).partition("any of: ")[2].rstrip(".").split("; ")
    assert "--lora_dim 8 --only_optimize_lora" in cures
    for cure in cures:
        flags, _, gpus = cure.partition(" on ")
        planned(flags, 4, ranks=int(gpus.split()[0]) if gpus else 1)


def test_offloading_is_refused_where_the_host_is_too_small():
    with pytest.raises(UserError, match="of host memory per rank"):
        planned("--zero_stage 2 --offload", 40, host_gib=16)


def test_offloaded_state_is_pinned_only_where_the_host_has_room_for_torchs_rounding():
    roomy, tight = (planned("--zero_stage 2 --offload", 40, host_gib=gib) for gib in (80, 40))
    assert roomy.pinned and tight.offload and not tight.pinned
    assert not planned("--zero_stage 2", 40).pinned


def test_offloading_leaves_the_weights_and_the_gradient_on_the_gpu():
    assert planned("", 11).offload
    with pytest.raises(UserError, match="--zero_stage 3 --offload"):
        planned("", 7.5)  # 2.5 GiB of 16-bit weights, and twice that of fp32 gradients


def test_a_cpu_prepacks_only_with_room_to_spare_and_pays_for_it_in_tokens():
    tight, roomy = (search_for("--lora_dim 128", gib, device="cpu") for gib in (14, 24))
    plan = tight.best()
    assert tight.prepacked_if_roomy(plan) == plan
    faster = roomy.prepacked_if_roomy(plan)
    assert faster.prepacked and faster.tokens < plan.tokens
    assert (
        predict(tight.size, tight.work, faster).device < 1.05 * predict(tight.size, tight.work, plan).device
    )


def test_evaluation_stays_within_what_training_was_planned_for():
    kept, checkpointed = (planned(f"--lora_dim 128 {flag}", 78) for flag in ("", "--gradient_checkpointing"))
    search = measured("--lora_dim 128 ")
    small_steps = search.size, replace(search.work, step_tokens=2500)
    assert evaluation_tokens(*small_steps, checkpointed) == chunk_tokens(*small_steps, checkpointed) == 2500
    assert 2500 < evaluation_tokens(*small_steps, kept) < 2500 * 24 / 2


def test_each_tighter_plan_needs_less_until_none_is_left():
    search = search_for("--lora_dim 128", 78)
    plans = [search.best()]
    while plan := tighter(plans[-1], search.work, blocks=24):
        plans.append(plan)
    needs = [predict(search.size, search.work, plan).device for plan in plans]
    assert needs == sorted(needs, reverse=True) and len(set(plans)) == len(plans) < 16
    assert (plans[-1].tokens, plans[-1].checkpointed_blocks, plans[-1].tiled) == (512, 24, True)


@pytest.mark.parametrize(
    ("membership", "base", "files"),
    [
        ("0::/jobs/ours", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/ours",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_tightest_enclosing_control_group_counts(membership, base, files, tmp_path):
    (tmp_path / "self").write_text(f"2:cpu:/other\n{membership}\n")
    for group, limit, used in (("", "max", 0), ("jobs", 1000, 700), ("jobs/ours", 5000, 300)):
        folder = tmp_path / base / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / files[0]).write_text(f"{limit}\n")
        (folder / files[1]).write_text(f"{used}\n")
        (folder / "memory.stat").write_text(f"anon 5\n{files[2]} 150\n")
    assert memory.cgroup_headroom(tmp_path, tmp_path / "self") == 1000 - 700 + 150


def test_dropping_pages_frees_a_mapped_weight_and_changes_no_tensor(tmp_path):
    save_file({"weight": torch.ones(2**24)}, tmp_path / "weights")
    with safe_open(tmp_path / "weights", "pt") as file:
        mapped, borrowed = file.get_tensor("weight"), torch.from_numpy(torch.ones(2**20).numpy().copy())
    assert mapped.sum() == 2**24
    before = memory.resident_bytes()
    for tensor in (mapped, borrowed):
        heap.drop_file_pages(tensor)
    assert before - memory.resident_bytes() > 0.9 * mapped.nbytes
    assert mapped.sum() == 2**24 and borrowed.sum() == 2**20


LARGE = {"hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 12, "word_embed_proj_dim": 1024}


def test_under_zero_3_no_rank_holds_the_whole_model_to_load_it(flags, tmp_path):
    model = write_model(tmp_path / "model", **LARGE)
    (tmp_path / "watch.py").write_text(
        "import runpy, sys\n"
        "sys.path.insert(0, '.')\n"
        "from utils import run\n"
        "from utils.machine.memory import peak_bytes\n"
        "def watched(owner, name):\n"
        "    function = getattr(owner, name)\n"
        "    def call(*given):\n"
        "        result = function(*given)\n"
        "        sys.stdout.write(f'PEAK {name} {peak_bytes(run.torch.device(\"cpu\"))}\\n')\n"
        "        return sys.exit() if name == 'place' else result\n"
        "    setattr(owner, name, call)\n"
        "watched(run, 'check_config'), watched(run.TransformedModel, 'place')\n"
        "runpy.run_path('main.py', run_name='__main__')\n"
    )
    done = command(
        *launcher("torchrun", 2),
        tmp_path / "watch.py",
        *flags,
        "--model_name_or_path",
        model,
        "--zero_stage",
        3,
        "--dtype",
        "fp32",
    )
    peaks = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("PEAK")]
    before, after = (
        [int(peak) for name, peak in peaks if name == wanted] for wanted in ("check_config", "place")
    )
    assert len(after) == 2, done.stderr
    assert max(after) - min(before) < 0.75 * (model / "model.safetensors").stat().st_size


def test_a_run_stays_within_its_limit_and_near_its_prediction(flags, tmp_path):
    model, data = (
        write_model(tmp_path / "model", ffn_dim=16384, num_hidden_layers=8),
        write_data(tmp_path / "data", train=100),
    )
    flags += [
        "--model_name_or_path",
        model,
        "--data_path",
        data,
        "--per_device_train_batch_size",
        100,
        "--lora_dim",
        4,
    ]
    done = command(ROOT / "main.py", *flags, "--dtype", "fp32", "--memory_limit_gb", 1.25)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["memory_plan"]["tokens"] < 2048
    assert summary["peak_memory_bytes"] <= 1.25 * GIB
    assert summary["predicted_memory_bytes"] == pytest.approx(summary["peak_memory_bytes"], rel=0.15)
