"""--config, the settings file that a run leaves, and the page that lists the flags."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from tests.runs import ROOT, command, train_here
from utils import run
from utils.data.sources.resolve import find_sources
from utils.errors import UserError
from utils.output.settings_file import portable_values, write_settings
from utils.prompts.flags import PromptEvalFlags
from utils.settings import Settings
from utils.settings.command_line import describe, parse_settings

CLEAN = """\
model_name_or_path: owner/model
data_path: [a.jsonl, b.csv]
data_split: 1,19,0
learning_rate: 1e-4
prompt_column: 007
response_column: no
lora_dim: 8
only_optimize_lora: false
gradient_checkpointing: true
max_steps:
"""
AS_FLAGS = (
    "--model_name_or_path owner/model --data_path a.jsonl b.csv --data_split 1,19,0 --learning_rate 1e-4 "
    "--prompt_column 007 --response_column no --lora_dim 8 --no-only_optimize_lora --gradient_checkpointing"
)


@pytest.fixture
def read(tmp_path):
    def read(content, *flags):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_settings([*flags, "--config", str(path)])

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# mine\n" + CLEAN.replace("[a.jsonl, b.csv]", "\n  - a.jsonl\n  - 'b.csv'"),
        CLEAN.replace("1,19,0", "[1, 19, 0]").replace("true", "Yes").replace("8", '"8"'),
    ],
)
def test_a_file_means_what_its_flags_mean(content, read):
    assert read(content) == parse_settings(AS_FLAGS.split())


def test_flags_override_the_file_wherever_they_stand(read):
    settings = read(CLEAN, "--lora_dim", "0", "--data_path", "c", "--no-gradient_checkpointing")
    assert (settings.lora_dim, settings.data_path, settings.gradient_checkpointing) == (0, ("c",), False)
    assert settings.learning_rate == 1e-4


def test_a_path_may_start_at_home(read):
    assert read(CLEAN + "output_dir: ~/out").output_dir == Path.home() / "out"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN + "lora-alpha: 2", "(?s)line 11.*Did you mean lora_alpha"),
        (CLEAN + "lora_dim: 2", "line 11: lora_dim is given twice"),
        (CLEAN + "seed: 1.5", "line 11: seed: '1.5' is not a whole number"),
        (CLEAN + "seed: [1]", "plain values"),
        (CLEAN + "dtype: half", "not one of auto"),
        (CLEAN + "offload: maybe", "neither true nor false"),
        (CLEAN + "offload: true", "needs ZeRO"),
        (CLEAN + "seed: !!python/object/apply:os.getpid []", "plain values"),
        (CLEAN + "\tseed: 1", "not valid YAML.*line 11"),
        ((CLEAN + "# é").encode("latin-1"), "UTF-8"),
        ("--lora_dim 8", "holds no settings"),
        ("", "holds no settings"),
        ("seed: 1", "--model_name_or_path is required"),
    ],
)
def test_a_mistake_in_the_file_is_named(content, complaint, read):
    with pytest.raises(UserError, match=complaint):
        read(content)


@pytest.mark.parametrize("flag", ["--lora_alpha=2", "--use_rslora", "--lora_dropout=0.1", "--load_in_4bit"])
def test_lora_flags_need_lora(flag):
    with pytest.raises(UserError, match="needs LoRA"):
        parse_settings(["--model_name_or_path", "model", flag])


def test_the_written_file_repeats_the_run_from_another_folder(opt_folder, data_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(opt_folder.parent)
    given = ["--model_name_or_path", opt_folder.name, "--data_path", f"{data_folder.name}::train"]
    given += ["--lora_dim", "4", "--lora_dropout", "0.1", "--seed", "5", "--dtype", "fp32"]
    given += ["--data_split", "9,1,0", "--overwrite_output_dir", "--output_dir", str(tmp_path / "first")]
    train_here(*given)
    settings = parse_settings(given)
    write_settings(settings, tmp_path / "settings.yaml")
    expected = portable_values(settings)

    monkeypatch.chdir(tmp_path)
    assert yaml.safe_load(Path("settings.yaml").read_text()) == expected
    again = parse_settings(["--config", "settings.yaml"])
    assert portable_values(again) == expected and not again.overwrite_output_dir
    train_here("--config", "settings.yaml", "--output_dir", "second")
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["local/jsonfile", "rm-static"])
def test_a_source_stays_what_it_was_in_the_written_file(name, tmp_path, monkeypatch):
    for folder in ("data", "rm-static"):
        (tmp_path / "Dahoas" / folder).mkdir(parents=True)
        (tmp_path / "Dahoas" / folder / "train.json").write_text("[]")

    def source(settings):
        (found,) = find_sources(settings, tmp_path)
        return found.named, found.shares, [path.resolve() for path in found.train]

    monkeypatch.chdir(tmp_path / "Dahoas")
    settings = parse_settings(["--model_name_or_path", "owner/model", "--data_path", name])
    expected = source(settings)
    write_settings(settings, tmp_path / "settings.yaml")
    monkeypatch.chdir(tmp_path)
    assert source(parse_settings(["--config", "settings.yaml"])) == expected


@pytest.mark.parametrize("script", ["main.py", "prompt_eval.py"])
def test_help_imports_no_large_library(script):
    done = command("-X", "importtime", ROOT / script, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "utils.settings" in imported
    assert not imported & {"yaml", "torch", "transformers", "numpy", "rich"}


def test_data_can_be_previewed_without_weights(opt_folder, data_folder, tmp_path):
    for path in opt_folder.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    given = ["--model_name_or_path", str(tmp_path), "--data_path", str(data_folder)]
    assert "13 train examples" in run.preview(parse_settings([*given, "--preview_data", "0"]), 0)
    with pytest.raises(UserError, match="holds no weights"):
        train_here(*given)


def documented(page):
    return dict(
        re.findall(r"^\| `--(\w+)[^`]*` \| (.*) \|$", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    )


def test_the_docs_describe_every_flag_as_help_does():
    rows = {name: text.replace("`", "").replace("\\|", "|") for name, text in documented("flags.md").items()}
    assert rows == {flag.name: describe(flag) for flag in fields(Settings)}
    assert documented("prompts.md").keys() == {flag.name for flag in fields(PromptEvalFlags)}
