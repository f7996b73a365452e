"""--init_adapter and prompt_eval.py read the adapters of experts as PEFT does."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import reference
from tests.model.families import load, write_family
from tests.runs import train_here
from tests.tiny import error
from utils.prompts import generation
from utils.prompts.generator import find_generator


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", ["experts.gate_up_proj", "experts.down_proj"]),
        ("gpt_oss", ["1.mlp.experts.gate_up_proj", "experts.down_proj"]),
        ("llama4_text", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_pefts_adapter_trains_on_and_ours_is_read_back(family, targets, flags, data_folder, tmp_path):
    base, start, out = write_family(tmp_path / "base", family), tmp_path / "start", tmp_path / "out"
    config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    model = get_peft_model(load(base), config)
    model.save_pretrained(start)
    first = train_here(*flags, "--model_name_or_path", base, "--init_adapter", start)["evaluations"][0]
    rows = reference.read_rows(base, data_folder)[1]
    assert reference.mean_loss(model, rows).item() == pytest.approx(first["loss"], rel=1e-5)
    options = SimpleNamespace(add_eot_token=False, trust_remote_code=False, prompt_format="auto")
    generator = find_generator(str(out / "adapter"), options)
    asked = generation._load(generator, "fp32", torch.device("cpu"))[0]
    assert error(asked(rows[0][None]).logits, load(out)(rows[0][None]).logits) < 1e-5
