"""--lora_alpha, --use_rslora, --lora_dropout and --init_adapter, against PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from lora import lora_layers
from tests import reference
from tests.runs import train_here
from tests.tiny import error, make_model, write_model
from tests.transformed import transform
from utils.errors import UserError
from utils.settings import Settings

STEPS = ["--lora_learning_rate", 1e-2, "--per_device_train_batch_size", 5]


def write_adapter(base, folder, **options):
    """Made by PEFT alone, with neither factor zero."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    model = get_peft_model(reference.load(base), LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter) * parameter.requires_grad)
    model.save_pretrained(folder)
    return folder


def loss_with(base, adapter, rows):
    return reference.mean_loss(PeftModel.from_pretrained(reference.load(base), adapter), rows).item()


@pytest.mark.parametrize(
    ("given", "scaling", "dropout"),
    [
        ([], 1 / 4, 0),
        (["--lora_alpha", 0.5], 1 / 8, 0),
        (["--lora_alpha", 3, "--use_rslora", "--lora_dropout", 0.25], 3 / 2, 0.25),
    ],
)
def test_peft_reloads_the_scaling_and_the_dropout(
    given, scaling, dropout, flags, opt_folder, data_folder, tmp_path
):
    last = train_here(*flags, *STEPS, "--lora_dim", 4, "--only_optimize_lora", *given)["evaluations"][-1]
    model = PeftModel.from_pretrained(reference.load(opt_folder), tmp_path / "out/adapter")
    layer = model.base_model.model.model.decoder.layers[1].fc2
    assert layer.scaling["default"] == scaling and getattr(layer.lora_dropout["default"], "p", 0) == dropout
    rows = reference.read_rows(opt_folder, data_folder)[1]
    for reloaded in (model, reference.load(tmp_path / "out")):
        assert reference.mean_loss(reloaded, rows).item() == pytest.approx(last["loss"], rel=1e-5)


@pytest.mark.parametrize("quantize", [[], ["--load_in_4bit"]])
def test_lora_dropout_acts_in_training_only(quantize, flags, opt_folder, tmp_path):
    if quantize:
        pytest.importorskip("bitsandbytes")
    start = ["--init_adapter", write_adapter(opt_folder, tmp_path / "start"), "--max_steps", 1, *quantize]
    plain, dropped = (
        train_here(*flags, *start, "--lora_dropout", rate, "--output_dir", tmp_path / rate)["evaluations"]
        for rate in ("1e-9", "0.5")  # at 0, siblings are computed together, which rounds differently
    )
    assert plain[0]["loss"] == dropped[0]["loss"] and plain[1]["loss"] != dropped[1]["loss"]


@pytest.mark.parametrize(
    ("architecture", "stage", "options"),
    [
        ("llama", 0, {"target_modules": ["q_proj", "v_proj", "lm_head"], "use_rslora": True}),
        ("gpt2", 3, {"fan_in_fan_out": True}),
    ],
)
def test_training_goes_on_from_an_adapter_as_peft_would(
    architecture, stage, options, flags, data_folder, tmp_path
):
    base = write_model(tmp_path / "base", architecture)
    start = write_adapter(base, tmp_path / "start", **options)
    given = ["--model_name_or_path", base, "--init_adapter", start, "--zero_stage", stage]
    first, last = train_here(*flags, *STEPS, *given)["evaluations"]
    train_rows, rows = reference.read_rows(base, data_folder)
    assert first["loss"] == pytest.approx(loss_with(base, start, rows), rel=1e-5)
    assert last["loss"] == pytest.approx(loss_with(base, tmp_path / "out/adapter", rows), rel=1e-5)

    model = reference.with_adapter(base, start, train_others=False)
    reference.train(model, train_rows, 5, 3, 0, adapter_rate=1e-2)
    model.save_pretrained(tmp_path / "peft")
    got, want = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out/adapter", "peft"))
    assert got.keys() == want.keys()
    assert max(error(got[key], want[key]) for key in want) < 1e-3


@pytest.mark.parametrize("token", [[], ["--add_eot_token"]])
def test_what_else_an_adapter_trained_is_carried_on_even_when_frozen(token, flags, opt_folder, tmp_path):
    first, second = tmp_path / "out", tmp_path / "second"
    before = train_here(*flags, *STEPS, *token, "--lora_dim", 4, "--lora_module_name", "fc1")["evaluations"]
    again = ["--init_adapter", first, "--only_optimize_lora", "--lora_module_name", "q_proj"]
    after = train_here(*flags, *STEPS, *token, *again, "--output_dir", second)["evaluations"]
    assert after[0]["loss"] == pytest.approx(before[-1]["loss"], rel=1e-6)
    merged, base = reference.load(second), reference.load(opt_folder)
    base.resize_token_embeddings(merged.config.vocab_size)
    adapted = PeftModel.from_pretrained(base, second / "adapter")
    assert {name.rpartition(".")[2] for name in adapted.peft_config["default"].target_modules} == {
        "fc1",
        "q_proj",
    }
    tokens = torch.arange(3, 30)[None]
    assert error(adapted(input_ids=tokens).logits, merged(input_ids=tokens).logits) < 1e-5


def rewrite_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_factor(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("options", "damage", "given", "complaint"),
    [
        ({}, None, ["--lora_dim", 8], "--lora_dim is 8, but.*made with 4"),
        ({}, None, ["--lora_alpha", 1], "--lora_alpha is 1.0, but.*made with 6"),
        ({"use_dora": True}, None, [], "use_dora.*only plain LoRA"),
        ({"rank_pattern": {"fc1": 2}}, None, [], "rank_pattern"),
        ({"target_modules": ["fc1", "embed_tokens"]}, None, [], "LoRA on embeddings"),
        ({"target_modules": ["lm_head"]}, None, [], "lm_head"),
        ({"modules_to_save": ["lm_head"]}, None, [], "this model ties them"),
        ({}, lambda f: rewrite_config(f, init_lora_weights="pissa"), [], "pissa"),
        ({}, lambda f: rewrite_config(f, r=5), [], r"is \[64, 4\], but this model needs \[64, 5\]"),
        ({}, lambda f: rewrite_config(f, r="4"), [], "r cannot be '4'"),
        ({}, lambda f: rewrite_config(f, peft_type="IA3"), [], "not describe a LoRA"),
        ({}, lambda f: (f / "adapter_config.json").unlink(), [], "has no adapter_config.json"),
        ({}, lambda f: (f / "adapter_model.safetensors").write_bytes(b"cut"), [], "damaged"),
        ({}, drop_a_factor, [], "one of the two factors"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_be_continued_is_refused(
    options, damage, given, complaint, flags, opt_folder, tmp_path
):
    start = write_adapter(opt_folder, tmp_path / "start", **options)
    if damage:
        damage(start)
    with pytest.raises(UserError, match=complaint):
        train_here(*flags, "--init_adapter", start, *given, "--check")


def test_an_adapter_of_another_model_is_refused(flags, tmp_path):
    start = write_adapter(write_model(tmp_path / "llama", "llama"), tmp_path / "start")
    with pytest.raises(UserError, match="which this model lacks"):
        train_here(*flags, "--init_adapter", start, "--check")


def test_an_adapter_in_pefts_older_format_loads(flags, opt_folder, data_folder, tmp_path):
    start = write_adapter(opt_folder, tmp_path / "start")
    expected = loss_with(opt_folder, start, reference.read_rows(opt_folder, data_folder)[1])
    torch.save(load_file(start / "adapter_model.safetensors"), start / "adapter_model.bin")
    (start / "adapter_model.safetensors").unlink()
    first = train_here(*flags, "--init_adapter", start)["evaluations"][0]
    assert first["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "is_pefts"),
    [
        ({}, False),
        ({"lora_alpha": 8.0}, True),
        ({"use_rslora": True}, True),
        ({"lora_init": "peft"}, True),
        ({"lora_alpha": 8.0, "lora_init": "deepspeed_chat"}, False),
    ],
)
def test_a_peft_recipe_starts_as_it_does_in_peft(flags, is_pefts):
    ours = transform(make_model("llama"), Settings(model_name_or_path="model", lora_dim=8, **flags)).model
    theirs = get_peft_model(
        make_model("llama"), LoraConfig(r=8, target_modules="all-linear")
    ).base_model.model
    for name, layer in lora_layers(ours).items():
        pefts = theirs.get_submodule(name).lora_A["default"].weight
        want = pefts if is_pefts else torch.empty_like(pefts).uniform_(-(8**-0.5), 8**-0.5)
        assert layer.lora_right_weight.abs().max().item() == pytest.approx(want.abs().max().item(), rel=0.03)
        assert layer.lora_right_weight.std().item() == pytest.approx(want.std().item(), rel=0.12)
