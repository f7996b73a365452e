"""A checkpoint that is already in bitsandbytes' 4 bits, against transformers' loading of it."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import reference
from tests.runs import train_here
from tests.tiny import make_tokenizer, write_model
from utils.errors import UserError

pytest.importorskip("bitsandbytes")


def write_in_4bit(folder, architecture, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    source = write_model(folder / "source", architecture)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    return folder / "base"


@pytest.mark.parametrize(
    ("architecture", "stage", "options"),
    [
        ("llama", 0, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("gpt2", 3, {"bnb_4bit_quant_storage": torch.bfloat16, "llm_int8_skip_modules": ["lm_head", "c_fc"]}),
    ],
)
def test_it_trains_on_the_stored_values(architecture, stage, options, flags, data_folder, tmp_path):
    base, out = write_in_4bit(tmp_path, architecture, **options), tmp_path / "out"
    given = ["--model_name_or_path", base, "--lora_dim", 4, "--zero_stage", stage, "--learning_rate", 1e-2]
    first, *_, last = train_here(*flags, *given)["evaluations"]
    rows = reference.read_rows(base, data_folder)[1]
    # In training mode: otherwise bitsandbytes turns to a bf16 kernel on some CPUs.
    model = AutoModelForCausalLM.from_pretrained(base, device_map="cpu").train()
    assert reference.mean_loss(model, rows).item() == pytest.approx(first["loss"], rel=1e-5)
    adapted = PeftModel.from_pretrained(model, out / "adapter").train()
    assert reference.mean_loss(adapted, rows).item() == pytest.approx(last["loss"], rel=1e-5)
    assert last["loss"] < first["loss"]
    assert "quantization_config" not in (out / "config.json").read_text()
    assert reference.mean_loss(reference.load(out), rows).item() == pytest.approx(last["loss"], rel=1e-5)


def test_without_lora_it_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="Add --lora_dim"):
        train_here(*flags, "--model_name_or_path", write_in_4bit(tmp_path, "llama"))
