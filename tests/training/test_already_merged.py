"""An adapter's update is never applied twice."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests import reference
from tests.runs import train_here
from tests.tiny import make_tokenizer, write_model
from utils.errors import UserError


@pytest.fixture(params=["llama", "gpt2"])
def go_on(request, data_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("base"), request.param)

    def train(model, *more):
        return train_here("--data_path", data_folder, "--model_name_or_path", model, *more)

    train("base", "--lora_dim", 4, "--lora_learning_rate", 0.02, "--output_dir", "out")
    return train


def test_a_model_with_the_adapter_merged_is_refused_under_any_name(go_on):
    def refused(model, adapter):
        with pytest.raises(UserError, match="applied twice"):
            go_on(model, "--init_adapter", adapter)

    shutil.copytree("out/adapter", "adapter")
    shutil.copytree("out", "bare", ignore=shutil.ignore_patterns("adapter", "summary.json"))
    merged = PeftModel.from_pretrained(reference.load("base"), "adapter").merge_and_unload()
    merged.to(torch.bfloat16).save_pretrained("by-peft")
    make_tokenizer().save_pretrained("by-peft")
    refused("out", "out")
    refused("bare", "adapter")
    refused("by-peft", "adapter")
    go_on(shutil.copytree("base", "moved"), "--init_adapter", "out")

    shutil.rmtree("base")
    refused("out", "adapter")
    refused("bare", "out")
    shutil.copytree("adapter", "moved/adapter")
    go_on("moved", "--init_adapter", "moved")


def test_an_adapter_that_was_trained_on_a_merged_model_goes_on_from_it(go_on):
    go_on("out", "--lora_dim", 4, "--output_dir", "second")
    assert go_on("out", "--init_adapter", "second", "--output_dir", "third")["optimizer_steps"]
