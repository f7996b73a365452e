"""A settings.yaml that version 0.1 wrote repeats its run. The fixture is one, with relative paths."""

from dataclasses import replace

import pytest

from tests.runs import ROOT, logged, train_here
from tests.tiny import write_data, write_model
from utils.settings.command_line import parse_settings

FIXTURE = ROOT / "tests/fixtures/settings/version-0.1.yaml"
WRITTEN = FIXTURE.read_text()
# What that version logged for this file, on the model and data below.
LOSSES = [4.824243433335248, 4.804419668097245, 4.8501942952473955]


@pytest.fixture
def read(tmp_path):
    def read(text, *flags):
        (tmp_path / "settings.yaml").write_text(text)
        settings = parse_settings(["--config", str(tmp_path / "settings.yaml"), *flags])
        return settings.lora_init, settings.only_optimize_lora

    return read


def test_the_run_is_repeated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model", "llama")
    write_data(tmp_path / "data")
    train_here("--config", FIXTURE)
    assert logged(tmp_path / "old", "loss") == pytest.approx(LOSSES, rel=1e-5)


def test_only_the_defaults_that_changed_are_spelled_out(tmp_path):
    (tmp_path / "bare.yaml").write_text(WRITTEN.split("\n", 2)[2])
    old, bare = (parse_settings(["--config", str(path)]) for path in (FIXTURE, tmp_path / "bare.yaml"))
    assert old == replace(bare, lora_init="deepspeed_chat", only_optimize_lora=False) != bare


def test_what_the_file_or_a_flag_says_is_kept(read):
    assert read("\ufeff" + WRITTEN.replace("\n", "\r\n")) == ("deepspeed_chat", False)
    assert read(WRITTEN.replace("optimize_lora: null", "optimize_lora: true")) == ("deepspeed_chat", True)
    assert read(WRITTEN.replace("\n- q_proj\n- v_proj", " []")) == ("deepspeed_chat", None)
    assert read(WRITTEN, "--lora_init", "peft", "--only_optimize_lora") == ("peft", True)


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN + "lora_init: null\n",
        WRITTEN.replace("dim: 4", "dim: 0").replace("alpha: 8.0", "alpha: 1.0"),
        "\n".join([*WRITTEN.splitlines()[:3], "lora_dim: 4", "lora_module_name: q_proj"]),
    ],
    ids=["written today", "without LoRA", "written by hand under the heading"],
)
def test_other_files_get_todays_defaults(text, read):
    assert read(text) == (None, None)
