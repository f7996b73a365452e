"""Flags, YAML, keywords and `Settings(...)` accept and refuse the same values, and help with wrong names."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from utils.errors import UserError
from utils.prompts.flags import parse_options
from utils.settings import Settings, hints, version_0_1
from utils.settings.command_line import make_parser, parse_settings
from utils.settings.flags import FLAGS
from utils.settings.sources import make_settings, read_keywords


def from_flags(values, tmp_path=None):
    return parse_settings(["--model_name_or_path=m", *(f"--{name}={v}" for name, v in values.items())])


def from_yaml(values, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"model_name_or_path": "m"} | values))
    return parse_settings(["--config", str(tmp_path / "run.yaml")])


def from_keywords(values, tmp_path=None):
    return make_settings(read_keywords({"model_name_or_path": "m"} | values))


def directly(values, tmp_path=None):
    return Settings(**{"model_name_or_path": "m"} | values)


WAYS = [from_flags, from_yaml, from_keywords, directly]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("lora_dim", -3, "whole number of at least 0"),
        ("lora_dim", 1.5, "whole number"),
        ("zero_stage", 9, "0, 1, 2, 3|'0', '1', '2', '3'"),
        ("zero_stage", "two", "whole number"),
        ("learning_rate", float("nan"), "number of at least 0"),
        ("num_train_epochs", 0, "above 0"),
        ("warmup_ratio", 1, "below 1"),
        ("dtype", "half", "bf16"),
        ("data_split", "1,1", "three shares"),
        ("lora_alpha", 2, "needs LoRA"),
    ],
)
def test_a_bad_value_is_refused_however_it_is_given(way, name, value, complaint, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*({complaint})"):
        way({name: value}, tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_a_good_value_gets_its_fields_type_however_it_is_given(way, tmp_path):
    given = {"lora_dim": "8", "learning_rate": 1, "data_path": "a b.csv", "output_dir": "~/out"}
    settings = way(given | {"data_split": "1,19,0", "prompt_column": 0}, tmp_path)
    assert (settings.lora_dim, repr(settings.learning_rate), settings.prompt_column) == (8, "1.0", "0")
    assert (settings.data_path, settings.data_split) == (("a b.csv",), (1, 19, 0))
    assert settings.output_dir == Path.home() / "out"


@pytest.mark.parametrize("way", [from_keywords, directly])
@pytest.mark.parametrize(
    "values",
    [{"lora_dim": True}, {"offload": "false"}, {"seed": [1]}, {"system_prompt": {}}, {"data_path": [None]}],
)
def test_a_python_value_of_the_wrong_kind_is_refused(way, values):
    with pytest.raises(UserError, match=f"{next(iter(values))}: "):
        way(values)


def test_numpy_numbers_and_none():
    assert type(directly({"seed": np.int64(3)}).seed) is int
    assert from_keywords({"seed": None}).seed == 1234
    with pytest.raises(UserError, match="--seed"):
        directly({"seed": None})


def test_keywords_override_their_config(tmp_path):
    (tmp_path / "run.yaml").write_text("lora_dim: 4\nseed: 7\n")
    settings = from_keywords({"config": str(tmp_path / "run.yaml"), "lora_dim": 8})
    assert (settings.lora_dim, settings.seed) == (8, 7)


@pytest.mark.parametrize("way", [from_flags, from_yaml, from_keywords])
@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ("lora_r", "Use (--)?lora_dim instead"),
        ("lora_target_modules", "Use (--)?lora_module_name"),
        ("warmup_steps", "Use (--)?num_warmup_steps"),
        ("max_length", "Use (--)?max_seq_len"),
        ("lr", "Use (--)?learning_rate"),
        ("bf16", "Use (--dtype bf16|dtype: bf16|dtype='bf16') instead"),
        ("packing", "Leave it out"),
        ("lerning_rate", "Did you mean (--)?learning_rate"),
        ("Lora-Dim", "Did you mean (--)?lora_dim"),
        ("max_lenght", "Did you mean (--)?max_seq_len"),
    ],
)
def test_a_name_from_elsewhere_or_a_typo_gets_our_name(way, given, ours, tmp_path):
    with pytest.raises(UserError, match=ours):
        way({given: 1}, tmp_path)


def test_every_wrong_flag_of_a_command_is_answered_at_once_and_no_right_one():
    with pytest.raises(UserError) as raised:
        parse_settings(["--seed", "1", "--lora_r", "8", "--bf16", "--zzz"])
    assert str(raised.value).splitlines()[1:-1] == [
        "--lora_r: Use --lora_dim instead.",
        "--bf16: Use --dtype bf16 instead.",
    ]


def test_prompt_eval_suggests_only_its_own_flags():
    models = ["--model_name_or_path_baseline", "a", "--model_name_or_path_finetune", "b"]
    with pytest.raises(UserError, match="Did you mean --num_beams") as raised:
        parse_options([*models, "--num_baems", "2", "--lora_r", "8"])
    assert "lora_dim" not in str(raised.value)


def test_the_table_leads_from_other_names_to_valid_settings():
    assert not any(map(hints.is_from_elsewhere, FLAGS))
    for name, _, value in (ours.partition(" ") for ours in hints._OURS):
        assert name in FLAGS and (not value or str(getattr(directly({name: value}), name)) == value)


def test_each_abbreviation_of_version_0_1_means_what_it_did():
    parser = make_parser()
    for name in version_0_1.FLAGS:
        for start in (name[:length] for length in range(1, len(name))):
            if sum(other.startswith(start) for other in version_0_1.FLAGS) == 1:
                assert parser._completions(parser._in_full(f"--{start}"))[0] == f"--{name}"
    settings = parse_settings(["--model", "m", "--w=0.5", "--prompt", "q", "--lr", "linear"])
    assert (settings.weight_decay, settings.prompt_column, settings.lr_scheduler_type) == (0.5, "q", "linear")
    with pytest.raises(UserError, match="ambiguous"):
        parse_settings(["--model", "m", "--lora", "8"])
