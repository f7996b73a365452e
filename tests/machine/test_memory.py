"""The memory plan's decisions, and the readings that it rests on."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import OPTConfig

from tests.runs import ROOT, command, launcher
from tests.tiny import write_data, write_model
from tests.transformed import transform
from utils.cpu import heap
from utils.errors import UserError
from utils.machine import memory
from utils.machine.memory_plan import (
    GIB,
    Workload,
    chunk_tokens,
    evaluation_tokens,
    make_plan,
    predict,
    prepack_if_roomy,
    tighter,
)
from utils.model.loading import build_meta_model
from utils.model.size import measure
from utils.settings.command_line import parse_settings

OPT_1_3B = OPTConfig(
    hidden_size=2048, word_embed_proj_dim=2048, ffn_dim=8192, num_hidden_layers=24, num_attention_heads=32
)
RECIPE = Workload("cuda", 2, ranks=1, longest=512, typical=260, step_tokens=28000, process_bytes=2 * GIB)


def settings_and_size(flags):
    settings = parse_settings(["--model_name_or_path", "opt", *flags.split()])
    model = build_meta_model(OPT_1_3B, settings)
    return settings, measure(transform(model, settings), settings.lora_dim)


def planned(flags, gib, host_gib=64, work=RECIPE):
    settings, size = settings_and_size(flags)
    plan = make_plan(size, work, settings, int(gib * GIB), int(host_gib * GIB))
    assert predict(size, work, plan)[0] <= gib * GIB
    return plan


def test_the_recipe_gives_up_tokens_then_recomputes_then_offloads():
    plans = {gib: planned("--lora_dim 128", gib) for gib in (78, 39, 11, 8.5, 7, 5.5)}
    assert plans[78].tokens >= RECIPE.step_tokens > plans[39].tokens > plans[11].tokens > 2048
    assert [plans[gib].checkpointed_blocks for gib in (78, 39, 11)] == [0, 0, 0]
    assert 0 < plans[8.5].checkpointed_blocks < plans[7].checkpointed_blocks
    assert [gib for gib, plan in plans.items() if plan.offload] == [5.5]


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
        planned(flags, 4, work=replace(RECIPE, ranks=int(gpus.split()[0]) if gpus else 1))


def test_offloading_is_refused_where_the_host_is_too_small():
    with pytest.raises(UserError, match="of host memory per rank"):
        planned("--zero_stage 2 --offload", 40, host_gib=16)


def test_offloaded_state_is_pinned_only_where_the_host_has_room_for_torchs_rounding():
    roomy, tight = (planned("--zero_stage 2 --offload", 40, host_gib=gib) for gib in (80, 40))
    assert roomy.pinned and tight.offload and not tight.pinned
    assert not planned("--zero_stage 2", 40).pinned


def test_offloading_leaves_room_for_deepspeeds_copy_of_the_weights_at_start_up():
    assert planned("", 11).offload
    with pytest.raises(UserError, match="--zero_stage 3 --offload"):
        planned("", 9.5)  # twice the 4.9 GiB of fp32 weights


def test_a_cpu_prepacks_only_with_room_to_spare_and_pays_for_it_in_tokens():
    (settings, size), work = settings_and_size("--lora_dim 128"), replace(RECIPE, device="cpu")
    plan = planned("--lora_dim 128", 14, work=work)
    assert prepack_if_roomy(size, work, settings, plan, 14 * GIB) == plan
    faster = prepack_if_roomy(size, work, settings, plan, 24 * GIB)
    assert faster.prepacked and faster.tokens < plan.tokens
    assert predict(size, work, faster)[0] < 1.05 * predict(size, work, plan)[0]


def test_evaluation_stays_within_what_training_was_planned_for():
    small_steps, size = replace(RECIPE, step_tokens=2500), SimpleNamespace(blocks=24, vocabulary=50272)
    kept, checkpointed = (
        planned(f"--lora_dim 128 {flag}", 78, work=small_steps) for flag in ("", "--gradient_checkpointing")
    )
    assert (
        evaluation_tokens(size, small_steps, checkpointed)
        == chunk_tokens(size, small_steps, checkpointed)
        == 2500
    )
    assert 2500 < evaluation_tokens(size, small_steps, kept) < 2500 * 24 / 2


def test_each_tighter_plan_needs_less_until_none_is_left():
    plans = [planned("--lora_dim 128", 78)]
    while plan := tighter(plans[-1], RECIPE, blocks=24):
        assert (plan.tokens, -plan.checkpointed_blocks) < (plans[-1].tokens, -plans[-1].checkpointed_blocks)
        plans.append(plan)
    assert (plans[-1].tokens, plans[-1].checkpointed_blocks) == (512, 24) and len(plans) < 16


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
