"""prompt_eval.py, against transformers' and PEFT's own generation."""

import io
import json
import os
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from rich.cells import cell_len
from rich.console import Console
from transformers import AutoTokenizer, GenerationConfig, GPT2Config

from tests import reference
from tests.data import made_up
from tests.data.made_up import turns, write_jsonl
from tests.model.test_lora_flags import write_adapter
from tests.runs import ROOT, train_here
from tests.tiny import END, make_tokenizer, write_model
from utils.data.prepare import prepare_data
from utils.data.tokenizing.prompt_form import recall_form
from utils.errors import UserError
from utils.prompts import generation
from utils.prompts.comparison import Side, compare, show
from utils.prompts.flags import parse_options
from utils.prompts.generation import Answer
from utils.prompts.generator import TextGenerator, encode_prompt, find_generator
from utils.prompts.questions import BUILT_IN, read_prompts
from utils.settings import Settings

PROMPTS = ["w3 w4", "w40 w41 w42"]
LORA = ["--lora_dim", 4, "--lora_alpha", 8, "--lora_learning_rate", 2e-2, "--per_device_train_batch_size", 4]
TEMPLATE = (
    "{% for m in messages %}{{ 'w90 ' if m.role == 'user' else 'w91 ' }}{{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}w91 {% endif %}"
)


def options_for(baseline, tuned, *flags):
    models = ["--model_name_or_path_baseline", baseline, "--model_name_or_path_finetune", tuned]
    return parse_options([str(flag) for flag in (*models, "--max_new_tokens", 8, *flags)])


def texts(side):
    return [[answer.text for answer in answers] for answers in side.answers]


def generated(model, form="{}", prompts=PROMPTS, **decoding):
    tokenizer, results = make_tokenizer(), []
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(form.format(prompt))])
        torch.manual_seed(1234)
        rows = model.generate(input_ids=ids, max_new_tokens=8, pad_token_id=END, **decoding)[
            :, ids.shape[1] :
        ]
        results.append([tokenizer.decode(row).partition("</s>")[0].strip() for row in rows])
    return results


@pytest.fixture(autouse=True)
def packed_however_few(monkeypatch):
    monkeypatch.setattr(generation, "_LEAST_PACKED_TOKENS", 0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("chat"), "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize(
    ("given", "decoding"),
    [
        ([], {}),
        (["--num_beams", 3, "--num_return_sequences", 2], {"num_beams": 3, "num_return_sequences": 2}),
        (
            ["--top_k", 5, "--num_return_sequences", 3],
            {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
        ),
    ],
)
def test_each_model_answers_in_its_own_format(given, decoding, base, chat_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU draws other samples
    plain, chat = compare(PROMPTS, options_for(base, chat_model, *given))
    assert texts(plain) == generated(reference.load(base), "\n\nHuman: {}\n\nAssistant:", **decoding)
    assert texts(chat) == generated(reference.load(chat_model), "w90 {} </s> w91", **decoding) != texts(plain)


def test_a_models_own_sampling_is_ignored_and_its_stop_tokens_are_not(base, tmp_path):
    words = generated(reference.load(base))[0][0].split()
    stop = next(word for word in words if word != words[0])
    stops = [END, make_tokenizer().convert_tokens_to_ids(stop)]
    GenerationConfig(do_sample=True, temperature=9.0, eos_token_id=stops).save_pretrained(
        write_model(tmp_path, "llama")
    )
    unstopped, stopped = compare(PROMPTS[:1], options_for(base, tmp_path, "--prompt_format", "plain"))
    assert unstopped.answers == [[Answer(" ".join(words), ended=False)]]
    assert stopped.answers == [[Answer(" ".join(words[: words.index(stop)]), ended=True)]]


@pytest.mark.parametrize(
    ("row", "source", "asked"),
    [
        ({"question": "w1", "answer": "w2"}, "data", "chat"),
        (
            {"prompt": "\n\nHuman: w1\n\nAssistant:", "chosen": " w2"},
            "data",
            "\n\nHuman: {prompt}\n\nAssistant:",
        ),
        ({"instruction": "w1", "response": "w2"}, "wangrui6/Zhihu-KOL", " Human: {prompt} Assistant:"),
        ({"prompt": "w1", "completion": " w2"}, "data", "{prompt}"),
    ],
)
def test_the_form_is_that_of_the_training_data_whatever_the_template(
    row, source, asked, flags, base, chat_model, tmp_path
):
    (tmp_path / source).mkdir(parents=True)
    (tmp_path / source / "train.jsonl").write_text((json.dumps(row) + "\n") * 20)
    train_here(*flags, "--model_name_or_path", chat_model, "--data_path", tmp_path / source, "--max_steps", 1)
    before, after = compare(PROMPTS[:1], options_for(base, tmp_path / "out"))
    assert after.form == asked
    assert before.form == ("\n\nHuman: {prompt}\n\nAssistant:" if asked == "chat" else asked)


@pytest.mark.parametrize(
    "given",
    [["--add_eot_token"], ["--chat_template", "chatml"], ["--no-only_optimize_lora"], ["--load_in_4bit"]],
)
def test_an_adapter_alone_answers_as_its_merged_model(given, flags, base, tmp_path):
    if "--load_in_4bit" in given:
        pytest.importorskip("bitsandbytes")
    run, out = [*flags, *LORA, "--model_name_or_path", base, *given], tmp_path / "out"
    train_here(*run)
    if given[0] in ("--add_eot_token", "--chat_template"):
        train_here(*run, "--save_adapter_only", "--output_dir", tmp_path / "alone")
        alone, merged = compare(PROMPTS, options_for(tmp_path / "alone", out))
    else:
        alone, merged = compare(PROMPTS, options_for(out / "adapter", out))
        assert texts(merged) == generated(reference.load(out)) != generated(reference.load(base))
    assert alone.answers == merged.answers


def test_an_adapter_made_by_peft_answers_as_in_peft(base, tmp_path):
    write_adapter(base, tmp_path)
    adapted = compare(PROMPTS, options_for(base, tmp_path, "--prompt_format", "plain"))[1]
    assert texts(adapted) == generated(PeftModel.from_pretrained(reference.load(base), tmp_path))


def test_a_prompt_in_rm_statics_form_is_not_wrapped_again(chat_model):
    generator = find_generator(str(chat_model), options_for(chat_model, chat_model))
    prompt = "Human: w1 Assistant:"
    assert encode_prompt(prompt, generator, "chat") == AutoTokenizer.from_pretrained(chat_model).encode(
        prompt
    )


def test_rows_are_asked_with_their_own_system_prompt_and_turns(chat_model, tmp_path):
    rows = [
        {"system": "w7", "question": "w1", "answer": "w2"},
        {"messages": turns("w1", "w2", "w3", "w4")},
        {"instruction": "w1", "input": "w5", "history": [["w8", "w9"]]},
        {"question": "w1"},
    ]
    prompts = read_prompts(write_jsonl(tmp_path / "p.jsonl", rows), [])
    generator = find_generator(str(chat_model), options_for(chat_model, chat_model))
    assert [generator.tokenizer.decode(encode_prompt(p, generator, "chat", "w6")) for p in prompts] == [
        "w91 w7 </s> w90 w1 </s> w91",
        "w91 w6 </s> w90 w1 </s> w91 w2 </s> w90 w3 </s> w91",
        "w91 w6 </s> w90 w8 </s> w91 w9 </s> w90 w1 w5 </s> w91",
        "w91 w6 </s> w90 w1 </s> w91",
    ]


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["none", "own"])
@pytest.mark.parametrize("question", ["the cat", "Human: the cat Assistant:"])
def test_a_prompt_is_written_as_in_training(question, template, tmp_path):
    tokenizer = made_up.make_tokenizer("<s> $A")
    tokenizer.chat_template = template
    row = {"system": "sun", "history": [["a", "b"]], "prompt": question, "response": " sat"}
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    tokens, loss_mask = prepare_data(
        Settings(model_name_or_path="", data_path=(str(path),)), tokenizer, None
    ).train[0]
    generator = TextGenerator(None, GPT2Config(), tokenizer, None, "", recall_form(tokenizer)[0])
    asked = tokenizer.decode(encode_prompt(read_prompts(path, [])[0], generator, generator.form))
    assert "sun" in asked and loss_mask.any()
    assert tokenizer.decode(tokens.tolist()).removeprefix(asked).split() in (["sat</s>"], ["sat", "</s>"])


def test_both_models_get_the_system_prompt_that_was_trained_with(flags, chat_model, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "w1", "answer": "w2"}])
    trained_with = ["--data_path", data, "--system_prompt", "w50 w51", "--max_steps", 1]
    train_here(*flags, "--model_name_or_path", chat_model, *trained_with)
    for given, form in (
        ([], "w91 w50 w51 </s> w90 {} </s> w91"),
        (["--system_prompt", ""], "w90 {} </s> w91"),
    ):
        sides = compare(PROMPTS, options_for(chat_model, tmp_path / "out", *given))
        assert [texts(side) for side in sides] == [
            generated(reference.load(side.name), form) for side in sides
        ]


def test_answers_stay_within_the_models_positions(opt_folder):
    options = options_for(opt_folder, opt_folder, "--prompt_format", "plain")
    assert len(texts(compare(["w1 " * 318], options)[0])[0][0].split()) == 2
    with pytest.raises(UserError, match="no room for an answer in the 320 positions"):
        compare(["w1 " * 320], options)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("--num_beams 4 --num_beam_groups 2", "diverse beam search"),
        ("--penalty_alpha 0.6", "contrastive search"),
        ("--num_return_sequences 2", "greedy decoding has one answer"),
        ("--num_return_sequences 3 --num_beams 2 --top_k 4", "fewer beams"),
        ("--language Klingon", "invalid choice"),
        ("--prompt_format chat", "has no chat template"),
        ("--model_name_or_path_finetune /no/such/folder", "There is no folder"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(given, complaint, base):
    with pytest.raises(UserError, match=complaint):
        compare(PROMPTS, options_for(base, base, *given.split()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffWhy, then?\r\n\r\n42\r\n"),
        ("p.jsonl", '{"Question": "Why, then?", "answer": "So."}\n{"answer": ""}\n{"question": 42}\n'),
        ("p.csv", 'id;prompt\n1;"Why, then?"\n2;42\n'),
        ("p.csv", 'prompt\n"Why, then?"\n42\n'),
    ],
)
def test_prompts_are_read_from_text_and_data_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    notes = []
    assert read_prompts(tmp_path / name, notes) == ["Why, then?", "42"]
    assert len(notes) == (name == "p.jsonl")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no prompts"),
        ('{"a": "b"}', "no prompts"),
        ('{"prompt": ["a"]}', "where text is expected"),
        ('{"prompt": "\\ud83d"}', "half"),
    ],
)
def test_a_file_without_usable_prompts_is_refused(content, complaint, tmp_path):
    (tmp_path / "p.jsonl").write_text(content)
    with pytest.raises(UserError, match=complaint):
        read_prompts(tmp_path / "p.jsonl", [])


def test_text_is_shown_inert_and_in_straight_columns():
    active, wide = "\x1b[2J\r\u202e[/bold]:smile:", BUILT_IN["Japanese"][-1]
    sides = [Side(active, "{prompt}", [[Answer(text, ended=False)]]) for text in (active, wide)]
    console = Console(file=io.StringIO(), width=70)
    show([active], sides, console)
    shown = console.file.getvalue()
    assert not set(shown) & set("\x1b\r\u202e") and shown.count(r"\x1b[2J\r\u202e[/bold]:smile:") == 4
    assert {cell_len(line) for line in shown.splitlines() if line.startswith("│")} == {70}


def test_the_script_shows_both_answers_from_any_folder(base, chat_model, tmp_path):
    (tmp_path / "mine.txt").write_text(f"é\n{PROMPTS[0]}", encoding="utf-8")
    script = [ROOT / "evaluation_scripts/run_prompt.sh", base, chat_model]
    done = subprocess.run(
        ["bash", *script, "--prompts", "mine.txt", "--max_new_tokens", "8"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "COLUMNS": "120", "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert r"Prompt 1: \xe9" in done.stdout
    _, left, right, _ = [line for line in done.stdout.splitlines() if line.startswith("|")][-1].split("|")
    assert generated(reference.load(base), "\n\nHuman: {}\n\nAssistant:")[0][0] in left
    assert generated(reference.load(chat_model), "w90 {} </s> w91")[0][0] in right
