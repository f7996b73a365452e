"""The data path through main.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.data.made_up import turns, write_jsonl

MAIN = Path(__file__).parents[2] / "main.py"
# It closes a reply with a token that is not the model's end token, and has no generation marks.
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONVERSATIONS = [
    turns("the cat", "sat is 42"),
    turns("the sun", "is the sunflower", "née", "cats sat"),
    turns("flower", "猫 is the cat"),
]


@pytest.fixture
def run_main(tmp_path, tokenizer):
    def run(*flags, loadable=True):
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
        config.intermediate_size += not loadable
        for part in (config, tokenizer):
            part.save_pretrained(tmp_path / "model")
        write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
        paths = "--model_name_or_path model --data_path chats.jsonl --data_output_path cache --output_dir out"
        command = [sys.executable, MAIN, *paths.split(), *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # threads only slow so small a model
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("template", "stop"), [(None, "</s>"), (CHATML, "<|im_end|>")], ids=["none", "chatml"]
)
def test_an_overfitted_model_gives_each_reply_and_stops(template, stop, run_main, tokenizer, tmp_path):
    tokenizer.chat_template = template
    run_main("--dtype", "fp32", "--max_steps", "80", "--learning_rate", "1e-2")
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for messages in CONVERSATIONS:
        for turn in range(1, len(messages), 2):
            prompt = saved.apply_chat_template(
                messages[:turn], add_generation_prompt=True, return_tensors="pt"
            )
            generated = model.generate(**prompt, max_new_tokens=30, do_sample=False)
            reply = saved.decode(generated[0, prompt["input_ids"].shape[1] :])
            assert reply.lstrip() == messages[turn]["content"] + stop


def test_the_preview_loads_no_weights_and_writes_no_model(run_main, tmp_path):
    printed = run_main("--preview_data", "1", loadable=False)
    assert "3 rows read" in printed
    assert "Human: the cat\n\nAssistant:⟦ sat is 42</s>⟧" in printed
    assert not (tmp_path / "out").exists()


def test_the_preview_escapes_what_the_terminal_cannot_show(run_main, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"Assistant:\u27e6 sat is 42</s>\u27e7" in run_main("--preview_data", "1", loadable=False)
