"""What loaded the base loads the result: here transformers 4.57, as DeepSpeed-Chat's later steps need."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import reference
from tests.output.exporting import (
    edit_json,
    logits,
    read_tensors,
    save,
    write_tensors,
    write_vocab_and_merges,
)
from tests.tiny import VOCABULARY, error, write_model

PACKAGES = Path(os.environ.get("STEP1_OLD_TRANSFORMERS") or Path(sys.prefix, "transformers-4.57"))
TEXT = "w1 w2 <|end|> w3"
LOAD = f"""
import sys, torch, transformers as tf
found = {{"version": tf.__version__}}
for folder in sys.argv[2:]:
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model, report = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    found[folder] = {{
        "logits": model(torch.arange(3, 20)[None]).logits.detach(),
        "missing": report["missing_keys"],
        "ids": tokenizer.encode({TEXT!r}),
        "template": tokenizer.chat_template,
        "ends": [tokenizer.eos_token_id, model.config.eos_token_id, model.generation_config.eos_token_id],
    }}
torch.save(found, sys.argv[1])
"""


def write_old_llama(folder):
    write_model(folder, "llama", torch.bfloat16)
    old = {
        "rope_theta": 50.0,
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.40.1",
    }
    edit_json(folder / "config.json", "rope_parameters", "dtype", **old)
    edit_json(folder / "tokenizer_config.json", "backend", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>", "unk_token": "<unk>"}')
    return folder


def write_old_opt(folder):
    write_model(folder, dtype=torch.float16)
    write_tensors(folder, {key.removeprefix("model."): t for key, t in read_tensors(folder).items()})
    edit_json(folder / "config.json", "dtype", torch_dtype="float16")
    write_vocab_and_merges(folder, add_bos_token=True)
    return folder


@pytest.mark.skipif(
    not PACKAGES.is_dir(), reason=f"tests/run.sh has not installed transformers 4.57 in {PACKAGES}"
)
def test_transformers_4_57_loads_the_same_model_and_tokenizer(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    new = {"lora_dim": 2, "add_eot_token": True, "eot_token": "<|end|>", "chat_template": template}
    outputs = {}
    for write in (write_old_llama, write_old_opt):
        base = write(tmp_path / write.__name__)
        for flags in ({}, new):
            out = tmp_path / f"out-{len(outputs)}"
            save(base, out, **flags)
            outputs[out] = bool(flags)
    command = [sys.executable, "-c", LOAD, tmp_path / "found.pt", *outputs]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(PACKAGES)}, check=True, timeout=300)
    found = torch.load(tmp_path / "found.pt")
    assert found["version"] == "4.57.6"
    for out, has_new_token in outputs.items():
        old = found[str(out)]
        assert not old["missing"] and error(old["logits"], logits(reference.load(out))) < 1e-5
        assert old["ids"] == AutoTokenizer.from_pretrained(out).encode(TEXT)
        assert (VOCABULARY in old["ids"]) == has_new_token
        assert old["ends"] == ([VOCABULARY, VOCABULARY, [VOCABULARY, 0]] if has_new_token else [0, 0, 0])
        assert old["template"] == (template.read_text() if has_new_token else None)
