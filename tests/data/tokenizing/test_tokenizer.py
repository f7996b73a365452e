from pathlib import Path

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer, GPT2Config

from tests.data.made_up import reported, scored, texts, turns, write_jsonl
from utils.data.tokenizing.tokenizer import end_token_id, load_tokenizer, new_token_ids
from utils.errors import UserError
from utils.settings import Settings

TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def load(tmp_path, tokenizer):
    def run(**flags):
        tokenizer.save_pretrained(tmp_path / "model")
        return load_tokenizer(Settings(model_name_or_path=str(tmp_path / "model"), **flags))

    return run


def test_a_folder_without_tokenizer_files_is_refused(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no tokenizer files"):
        load_tokenizer(Settings(model_name_or_path=str(tmp_path)))


def test_a_tokenizer_without_an_end_token_needs_the_eot_token(load, tokenizer):
    tokenizer.eos_token = None
    with pytest.raises(UserError, match="no end token"):
        load()
    loaded = load(add_eot_token=True)
    assert end_token_id(loaded, Settings(model_name_or_path="", add_eot_token=True)) == len(tokenizer)


@pytest.mark.parametrize(
    ("template", "row", "ending"),
    [
        (None, {"prompt": "the cat", "completion": " sat"}, " sat<|endoftext|>"),
        (None, {"question": "the cat", "answer": "sat"}, " sat<|endoftext|>"),
        (TEMPLATE, {"question": "the cat", "answer": "sat"}, "sat<|im_end|><|endoftext|>"),
    ],
)
def test_the_eot_token_ends_each_example_whole(template, row, ending, load, tokenizer, tmp_path, prepare):
    tokenizer.chat_template = template
    loaded = load(add_eot_token=True)
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), "--add_eot_token", tokenizer=loaded)
    assert scored(data.train, loaded) == [ending]
    assert data.train.tokens[-1] == data.largest_token_id == data.stop_token_ids[-1] == len(tokenizer)


@pytest.mark.parametrize("given", [False, True])
def test_the_saved_tokenizer_prompts_as_in_training(given, load, tmp_path, prepare):
    (tmp_path / "chat.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = load(chat_template=tmp_path / "chat.jinja" if given else None)
    row = {"prompt": "the cat", "completion" if given else "response": "sat"}
    flags = ["--chat_template", tmp_path / "chat.jinja"] * given
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), *flags, tokenizer=loaded)
    loaded.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert texts(data.train, saved) == [saved.apply_chat_template(turns("the cat", "sat"), tokenize=False)]
    assert texts(data.train, saved)[0].startswith("user:\nthe cat" if given else "\n\nHuman: the cat")
    assert ("chat.jinja" if given else "the Human/Assistant form") in reported(data)


def test_a_template_file_that_is_missing_or_no_template_is_refused(load, tmp_path):
    with pytest.raises(UserError, match="cannot be read"):
        load(chat_template=tmp_path / "chat.jinja")
    (tmp_path / "chat.jinja").write_text("chatml")
    with pytest.raises(UserError, match="never uses `messages`"):
        load(chat_template=tmp_path / "chat.jinja")


def test_chatml_makes_tokens_of_its_markers_and_ends_replies_with_one(tmp_path, prepare):
    base = ByT5Tokenizer(extra_ids=0)
    base.save_pretrained(tmp_path / "model")
    settings = Settings(model_name_or_path=str(tmp_path / "model"), chat_template=Path("chatml"))
    loaded = load_tokenizer(settings)
    assert new_token_ids(loaded, settings) == [len(base), len(base) + 1]
    paths = [
        write_jsonl(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate([{"text": "a"}, turns("q", "a")])
    ]
    data = prepare(*paths, "--chat_template", "chatml", tokenizer=loaded)
    assert (
        texts(data.train, loaded)[1] == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"
    )
    assert data.stop_token_ids == (len(base) + 1, base.eos_token_id)


INST = "{% for m in messages %}{{ m.content + '</s>' if m.role == 'assistant'"
INST += " else '[INST] ' + m.content + ' [/INST]' }}{% endfor %}"
PROSE = "You may answer with <b> or <name> tags, as in [NOTE] here.\n"
BY_ROLE = "{% for m in messages %}<|{{ m.role }}|><br>{{ m.content }}<end_of_turn><|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("own", "given", "new"),
    [
        (None, PROSE + BY_ROLE, "<|system|> <end_of_turn> <|user|> <|assistant|>"),
        (None, INST, "[INST] [/INST]"),
        (INST, f"<|date|>{INST}", "<|date|>"),
        (INST, None, ""),
        (None, TEMPLATE, ""),
    ],
)
def test_markers_become_tokens_but_words_and_the_models_own_do_not(
    own, given, new, load, tokenizer, tmp_path
):
    tokenizer.chat_template = own
    (tmp_path / "chat.jinja").write_text(given or "")
    flags = {"chat_template": tmp_path / "chat.jinja" if given else Path("model"), "add_eot_token": True}
    loaded = load(**flags)
    ids = new_token_ids(loaded, Settings(model_name_or_path="", **flags))
    assert ids == list(range(len(tokenizer), len(loaded)))
    assert ids == loaded.encode("<|endoftext|>" + new.replace(" ", ""))
    assert loaded.chat_template == (given or own)


def test_a_model_without_a_template_cannot_use_its_own(load):
    with pytest.raises(UserError, match="no chat template of its own"):
        load(chat_template=Path("model"))
