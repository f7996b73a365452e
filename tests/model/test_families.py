"""Each family through training, merging and PEFT, against transformers' own loss on single examples."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoTokenizer

from tests.model.families import FAMILIES, PADDED, load, own_losses, write_family
from tests.runs import logged, train_here, train_on_two_ranks
from tests.tiny import dialogues, error
from utils.data.prepare import prepare_data
from utils.errors import UserError
from utils.settings.command_line import parse_settings

RATE = 1e-2
# Every step has all the examples.
STEPS = ["--max_steps", 2, "--per_device_train_batch_size", 8, "--lr_scheduler_type", "constant"]
STEPS += ["--learning_rate", RATE, "--max_grad_norm", 0]


@pytest.fixture(scope="module")
def replies(tmp_path_factory):
    """Only the replies are scored, and the prompts share a prefix."""
    path = tmp_path_factory.mktemp("replies") / "rows.jsonl"
    rows = [
        {"prompt": "w7 w3 " * 4 + row["prompt"], "completion": row["chosen"][:48].rpartition(" ")[0]}
        for row in dialogues(7, 3)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags_for(base, replies, out):
    return [
        "--model_name_or_path",
        base,
        "--data_path",
        replies,
        "--eval_data_path",
        replies,
        "--output_dir",
        out,
    ]


def read_examples(flags, base):
    settings = parse_settings(list(map(str, flags)))
    return prepare_data(settings, AutoTokenizer.from_pretrained(base), 320).train


def adapted_names(out):
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    return {name.rpartition(".")[2] for name in config["target_modules"]}, config.get("target_parameters", [])


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_merges_and_loads_in_peft(family, rank, replies, tmp_path):
    base, out = write_family(tmp_path / "base", family), tmp_path / "out"
    flags = flags_for(base, replies, out)
    summary = train_here(*flags, *STEPS, "--lora_dim", rank)
    assert summary["chunked_loss"] and summary["packed"] == summary["shared_prefixes"] == (
        family not in PADDED
    )
    examples, last = read_examples(flags, base), summary["evaluations"][-1]["loss"]
    assert examples.lengths.min() <= 20 < examples.lengths.max()

    model = load(base, out / "adapter" if rank else None)
    assert own_losses(load(out), examples)[1].item() == pytest.approx(last, rel=1e-5)
    if rank:
        assert own_losses(model, examples)[1].item() == pytest.approx(last, rel=1e-5)
        assert all(tensor.any() for tensor in load_file(out / "adapter/adapter_model.safetensors").values())
        modules, parameters = adapted_names(out)
        assert not modules & {"router", "gate", "dt_proj"}
        # Before transformers gave LongCat's experts its usual interface, they got no adapters.
        is_unusual = family == "longcat_flash" and not any(
            hasattr(m, "is_transposed") for m in model.modules()
        )
        assert bool(parameters) == (family not in ("phi3", "mamba2", "mistral3") and not is_unusual)
        return
    total, language, _ = own_losses(model, examples)
    total.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert logged(out, "loss")[0] == pytest.approx(language.item(), rel=1e-5)
    assert logged(out, "grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "mamba2", "jamba"])
def test_in_4_bits_the_merged_model_is_the_one_that_trained(family, replies, tmp_path):
    pytest.importorskip("bitsandbytes")
    base, out = write_family(tmp_path / "base", family), tmp_path / "out"
    flags = flags_for(base, replies, out)
    first, *_, last = train_here(*flags, *STEPS, "--lora_dim", 4, "--load_in_4bit")["evaluations"]
    examples = read_examples(flags, base)
    assert own_losses(load(out), examples)[1].item() == pytest.approx(last["loss"], rel=1e-5)
    assert 1e-5 < abs(own_losses(load(base), examples)[1].item() / first["loss"] - 1) < 2e-2
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("family", "scope", "modules", "experts"),
    [
        ("qwen3_moe", ["self_attn"], {"q_proj", "k_proj", "v_proj", "o_proj"}, 0),
        ("qwen3_moe", ["experts"], set(), 4),
        ("qwen3_moe", ["q_proj", "gate_proj"], {"q_proj"}, 2),
        ("gpt_oss", ["layers.1."], {"q_proj", "k_proj", "v_proj", "o_proj"}, 2),
    ],
)
def test_a_scope_picks_experts_and_routers(family, scope, modules, experts, replies, tmp_path):
    base, out = write_family(tmp_path / "base", family), tmp_path / "out"
    flags = flags_for(base, replies, out)
    summary = train_here(*flags, *STEPS, "--lora_dim", 4, "--lora_dropout", 0.1, "--lora_module_name", *scope)
    found, parameters = adapted_names(out)
    assert (found, len(parameters)) == (modules, experts)
    loss = own_losses(load(base, out / "adapter").eval(), read_examples(flags, base))[1]
    assert loss.item() == pytest.approx(summary["evaluations"][-1]["loss"], rel=1e-5)


def test_a_scope_of_layers_that_cannot_train_is_refused_before_training(replies, tmp_path):
    flags = flags_for(write_family(tmp_path / "base", "mamba2"), replies, tmp_path / "out")
    with pytest.raises(UserError, match=r"reads the weights of mixer\.out_proj directly"):
        train_here(*flags, "--lora_dim", 4, "--lora_module_name", "out_proj", "--check")


def test_the_padded_path_names_the_kernels_that_would_help(replies, tmp_path, caplog):
    with caplog.at_level("INFO"):
        train_here(*flags_for(write_family(tmp_path / "base", "mamba2"), replies, tmp_path / "out"), *STEPS)
    assert "padded" in caplog.text and "pip install mamba-ssm causal-conv1d" in caplog.text


def test_two_ranks_match_one_under_every_zero_stage(replies, tmp_path):
    """With many experts and small micro-batches, so that experts go without tokens and a rank runs short."""
    base = write_family(tmp_path / "base", "mixtral", num_local_experts=24)
    runs = {"1": [1, 0], "2": [2, 4], "3": [3, 4, "--gradient_checkpointing"], "3q": [3, 4, "--load_in_4bit"]}

    def flags(name, ranks):
        stage, rank, *more = runs[name]
        layout = [
            "--zero_stage",
            stage,
            "--per_device_train_batch_size",
            4,
            "--max_tokens_per_micro_batch",
            16,
        ]
        common = [*flags_for(base, replies, tmp_path / f"{name}-{ranks}"), *STEPS, "--lora_dim", rank, *more]
        return common + layout * (ranks == 2)

    train_on_two_ranks([flags(name, 2) for name in runs], tmp_path)
    for name in runs:
        train_here(*flags(name, 1))
        one, two = (tmp_path / f"{name}-{ranks}" for ranks in (1, 2))
        for key in ("loss", "grad_norm", "router_loss"):
            assert logged(two, key) == pytest.approx(logged(one, key), rel=1e-4)
        assert error(*(load(folder)(torch.arange(3, 30)[None]).logits for folder in (two, one))) < 1e-3


@pytest.mark.skipif("laguna" not in CONFIG_MAPPING, reason="this transformers has no Laguna")
def test_names_that_pefts_renaming_would_spoil(replies, tmp_path, monkeypatch):
    sizes = FAMILIES["qwen3_moe"] | {"shared_expert_intermediate_size": 16}
    monkeypatch.setitem(FAMILIES, "laguna", sizes)
    base, out = write_family(tmp_path / "base", "laguna"), tmp_path / "out"
    flags = flags_for(base, replies, out)
    last = train_here(*flags, *STEPS, "--lora_dim", 4)["evaluations"][-1]["loss"]
    in_peft = own_losses(load(base, out / "adapter"), read_examples(flags, base))[1]
    again = train_here(*flags, "--init_adapter", out / "adapter", "--output_dir", tmp_path / "again")
    assert [in_peft.item(), again["evaluations"][0]["loss"]] == pytest.approx([last] * 2, rel=1e-5)
