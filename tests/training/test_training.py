"""Whole runs on the real DeepSpeed engine end with the weights of a plain loop, whatever the layout."""

import json
from functools import cache, partial

import pytest
import torch

from tests import reference
from tests.runs import WHOLE_IF_IT_FITS, logged, train_here, train_on_two_ranks
from tests.tiny import error, write_model
from tests.transformed import starting_adapter

# 13 examples at 4 a step: each epoch ends with a step of one, which leaves the second rank none.
RECIPE = [
    *("--num_train_epochs", 2, "--num_warmup_steps", 1, "--weight_decay", 0.1, "--max_grad_norm", 2),
    *("--learning_rate", 2e-3, "--lora_learning_rate", 1e-2),
]
KINDS = {"lora": ["--lora_dim", 4], "adapters": ["--lora_dim", 4, "--only_optimize_lora"], "full": []}
SMALL = "--max_tokens_per_micro_batch 45"
CHECKPOINTED = f"--gradient_checkpointing {SMALL}"
LAYOUTS = [
    *(("opt", "lora", f"--zero_stage {stage} {more}") for stage in range(4) for more in ("", CHECKPOINTED)),
    *(
        ("opt", "lora", f"--zero_stage {n} --offload {more}")
        for n in (1, 2, 3)
        for more in (SMALL, CHECKPOINTED)
    ),
    *(("opt", "full", f"--zero_stage {stage} {SMALL}") for stage in range(4)),
    ("opt", "lora", "--max_tokens_per_micro_batch 1"),
    ("opt", "lora", f"--zero_stage 3 {SMALL} {WHOLE_IF_IT_FITS}"),
    ("opt", "adapters", f"--zero_stage 3 {CHECKPOINTED}"),
    ("llama", "adapters", f"--zero_stage 3 {SMALL}"),
    ("llama", "full", f"--zero_stage 3 --offload {CHECKPOINTED}"),
    ("gpt2", "adapters", f"--zero_stage 2 {CHECKPOINTED}"),
    ("bloom", "full", f"--zero_stage 2 {SMALL}"),
    ("bloom", "adapters", f"--zero_stage 3 {CHECKPOINTED}"),
]
# Two ranks are slow, so they offload only together with all else that saves memory.
ON_TWO_RANKS = [layout for layout in LAYOUTS if "--offload" not in layout[2] or CHECKPOINTED in layout[2]]
HALF_ON_TWO_RANKS = [
    ("opt+gelu", "lora", f"--dtype {dtype} --save_dtype fp32 --zero_stage {stage} {SMALL}")
    for dtype, stage in (("bf16", 3), ("fp16", 3), ("fp16", 0), ("bf16", 2), ("fp16", 1))
]
# Of each weight's update, and of the losses. Adam makes the sign of every gradient count in full, so
# 16-bit rounding shows far more in the first.
BOUNDS = {"fp32": (1e-3, 1e-5), "fp16": (0.12, 3e-4), "bf16": (0.3, 3e-3)}


def name_of(layout):
    return " ".join(layout).replace("--", "")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    @cache
    def folder(name):
        architecture, _, activation = name.partition("+")
        changes = {"activation_function": activation} if activation else {}
        return write_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture(scope="module")
def flags_for(model_folder, data_folder):
    def flags(layout, output):
        architecture, kind, more = layout
        source = ["--model_name_or_path", model_folder(architecture), "--data_path", data_folder]
        return [*source, *RECIPE, *KINDS[kind], *more.split(), "--output_dir", output]

    return flags


@pytest.fixture(scope="module")
def assert_matches_plain_loop(model_folder, data_folder, flags_for, tmp_path_factory):
    @cache
    def plain_loop(architecture, kind):
        folder = model_folder(architecture)
        rows, held_out = reference.read_rows(folder, data_folder)
        if kind == "full":
            model = reference.load(folder)
        else:
            start = starting_adapter(folder, tmp_path_factory.mktemp("start"), rank=4)
            model = reference.with_adapter(folder, start, train_others=kind == "lora")
        losses = reference.train(model, rows, 4, 8, rate=2e-3, adapter_rate=1e-2, decay=0.1, clip=2, warmup=1)
        final_loss = reference.mean_loss(model, held_out).item()
        return (model if kind == "full" else model.merge_and_unload()).state_dict(), losses, final_loss

    def check(layout, output, dtype="fp32"):
        weights_within, losses_within = BOUNDS[dtype]
        want, losses, final_loss = plain_loop(*layout[:2])
        start, got = reference.load(model_folder(layout[0])).state_dict(), reference.load(output).state_dict()
        for name in want:
            # A bias on the keys cannot change attention, so Adam is left amplifying rounding noise.
            if not name.endswith(("k_proj.bias", "query_key_value.bias")):
                assert error(got[name] - start[name], want[name] - start[name]) < weights_within, name
        summary = json.loads((output / "summary.json").read_text())
        assert logged(output, "loss") == pytest.approx(losses, rel=losses_within)
        assert summary["evaluations"][-1]["loss"] == pytest.approx(final_loss, rel=losses_within)
        assert summary["optimizer_steps"] == 8 and summary["packed"] == (layout[0] != "bloom")

    return check


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_one_rank(layout, flags_for, assert_matches_plain_loop, tmp_path):
    train_here(
        *flags_for(layout, tmp_path), "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2
    )
    assert_matches_plain_loop(layout, tmp_path)


@pytest.fixture(scope="module")
def two_rank_outputs(flags_for, tmp_path_factory):
    outputs = {layout: tmp_path_factory.mktemp("two-ranks") for layout in [*ON_TWO_RANKS, *HALF_ON_TWO_RANKS]}
    runs = [
        [*flags_for(layout, output), "--per_device_train_batch_size", 2] for layout, output in outputs.items()
    ]
    train_on_two_ranks(runs, tmp_path_factory.mktemp("launch"))
    return outputs


@pytest.mark.parametrize("layout", ON_TWO_RANKS, ids=name_of)
def test_two_ranks(layout, two_rank_outputs, assert_matches_plain_loop):
    assert_matches_plain_loop(layout, two_rank_outputs[layout])
    plan = json.loads((two_rank_outputs[layout] / "summary.json").read_text())["memory_plan"]
    assert bool(plan["gathered_bytes"]) == (WHOLE_IF_IT_FITS in layout[2])


@pytest.mark.parametrize("layout", HALF_ON_TWO_RANKS, ids=lambda layout: layout[2])
def test_two_ranks_in_sixteen_bits(layout, two_rank_outputs, assert_matches_plain_loop):
    assert_matches_plain_loop(layout, two_rank_outputs[layout], dtype=layout[2].split()[1])


@pytest.mark.parametrize("where", [pytest.param("gpu", marks=pytest.mark.cuda), "anywhere"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "layout",
    [
        # With ReLU, plain autocast itself strays from fp32 by more than these bounds.
        *(("opt+gelu", "lora", f"--zero_stage {stage} {SMALL}") for stage in range(4)),
        ("opt+gelu", "lora", f"--zero_stage 2 --offload {CHECKPOINTED}"),
        ("opt+gelu", "lora", f"--zero_stage 3 --offload {CHECKPOINTED}"),
        ("llama", "full", f"--zero_stage 3 {CHECKPOINTED}"),
    ],
    ids=name_of,
)
def test_sixteen_bits(layout, dtype, where, flags_for, assert_matches_plain_loop, tmp_path):
    """Below main.py's checks a CPU runs fp16 too, so the loss scale is tested on every machine."""
    if where == "anywhere" and torch.cuda.is_available():
        pytest.skip("it runs on the GPU")
    train_here(
        *flags_for(layout, tmp_path),
        "--per_device_train_batch_size",
        4,
        "--dtype",
        dtype,
        "--save_dtype",
        "fp32",
    )
    assert_matches_plain_loop(layout, tmp_path, dtype)


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "layout", [("opt", "lora", "--compile"), ("llama", "adapters", f"--compile {CHECKPOINTED}")]
)
def test_compiled_blocks(layout, dtype, flags_for, assert_matches_plain_loop, tmp_path, monkeypatch):
    if dtype == "fp32":
        # Traced in full, but with no code generated, which takes a CPU minutes.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    more = ["--per_device_train_batch_size", 4, "--dtype", dtype, "--save_dtype", "fp32"]
    assert train_here(*flags_for(layout, tmp_path), *more)["compiled"]
    assert_matches_plain_loop(layout, tmp_path, dtype)
