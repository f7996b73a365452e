"""The base's configuration, tokenizer, licence and code go with the result, and nothing else does."""

import json
import logging
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zlib import crc32

import pytest
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.output.exporting import (
    edit_json,
    logits,
    make_result,
    read_json,
    save,
    write_family,
    write_vocab_and_merges,
)
from tests.tiny import VOCABULARY, WORDS, error, write_model
from utils.model import side_files
from utils.output.export import export

LORA = {"lora_dim": 2, "only_optimize_lora": True}
NEW_END = {"add_eot_token": True, "eot_token": "<|end|>"}
THE_MODELS = [
    *("LICENSE", "MODEL_LICENSE.md", "LICENSE-Apache-2.0.txt", "NOTICE.txt", "USE_POLICY.md"),
    *("USAGE_POLICY", "TERMS.md", "LICENSE.llama2"),
    *(
        "tokenizer.model",
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
    ),
]
NOT_THE_MODELS = [
    *("settings.yaml", "summary.json", "metrics.jsonl", "training_curves.png", "training.log"),
    *("adapter/adapter_config.json", "checkpoints/step-000001/state.json", ".env", ".hidden.model"),
    *("train.jsonl", "data.json", "notes.txt", "token", "credentials.json", "wandb_config.json", "train.py"),
    *("license_plates.csv", "license_key.txt", "pytorch_model.bin", "model.gguf", "original/tokenizer.model"),
]


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


def test_the_models_own_files_are_copied_byte_for_byte_and_no_others(tmp_path, caplog):
    base, out = write_model(tmp_path / "base"), tmp_path / "out"
    edit_json(base / "generation_config.json", temperature=0.7, repetition_penalty=1.1)
    own = names_in(base) | set(THE_MODELS)
    write_files(base, [*THE_MODELS, *NOT_THE_MODELS, "README.md"])
    with caplog.at_level(logging.INFO):
        save(base, out)
    assert names_in(out) == own | {"BASE_MODEL_README.md"}
    assert all(
        (out / name).read_bytes() == (base / name).read_bytes() for name in own - {"model.safetensors"}
    )
    assert "LICENSE" in caplog.text and "Left out: adapter, checkpoints, credentials.json" in caplog.text

    (out / "README.md").write_text("The card of the first result.")
    save(out, tmp_path / "next")
    assert names_in(tmp_path / "next") == own | {"BASE_MODEL_README.md", "BASE_MODEL_README_2.md"}


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_file_modes_follow_the_umask(umask, tmp_path):
    base = write_model(tmp_path / "base")
    for path in base.iterdir():
        path.chmod(0o400)
    before = os.umask(umask)
    try:
        save(base, tmp_path / "out", **LORA, **NEW_END)
    finally:
        os.umask(before)
    for path in (tmp_path / "out").rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask


def test_a_models_own_code_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, out = write_model(tmp_path / "base", "llama"), tmp_path / "out"
    (base / "own_config.py").write_text(
        "from transformers import LlamaConfig\nclass OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    (base / "own_parts.py").write_text("from transformers import LlamaForCausalLM as Parent\n")
    (base / "own_model.py").write_text(
        "from .own_config import OwnConfig\nfrom .own_parts import Parent\n"
        "class Own(Parent):\n    config_class = OwnConfig\n"
    )
    (base / "upload.py").write_text("TOKEN = 'secret'\n")
    auto_map = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.Own"}
    edit_json(base / "config.json", model_type="own", architectures=["Own"], auto_map=auto_map)
    trained = save(base, out, **LORA, trust_remote_code=True)
    assert {path.name for path in out.glob("*.py")} == {"own_config.py", "own_parts.py", "own_model.py"}
    shutil.rmtree(base)
    assert (
        error(logits(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)), logits(trained))
        < 1e-5
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves one repository on loopback. Returns its folder, and the files that were downloaded."""
    repository, downloaded = write_model(tmp_path / "repository"), []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            name = path.partition("/resolve/")[2].partition("/")[2]
            if "/tree/" in path and not path.endswith("templates"):
                listed = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names_in(repository)]
                return name, json.dumps(listed).encode()
            return name, (repository / name).read_bytes() if (repository / name).is_file() else None

        def do_HEAD(self):
            body = self.answer()[1]
            self.send_response(404 if body is None else 200)
            self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{crc32(body or b"")}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            name, body = self.answer()
            downloaded.append(name)
            self.wfile.write(body or b"")

        def log_message(self, *message):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        changes = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (changes | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        yield repository, downloaded
        server.shutdown()


def test_a_hub_models_side_files_are_fetched_before_training_and_kept_for_offline_runs(
    hub, tmp_path, monkeypatch, caplog
):
    repository, downloaded = hub
    own = names_in(repository) | {"LICENSE", "preprocessor_config.json"}
    others = {"pytorch_model.bin", "onnx/model.onnx", "original/tokenizer.model"}
    write_files(repository, ["LICENSE", "preprocessor_config.json", "README.md", *others])
    result = make_result("owner/model")
    assert not others & set(downloaded)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "out").mkdir()
    export(result, tmp_path / "out")
    side_files._fetch.cache_clear()
    save("owner/model", tmp_path / "offline")
    assert "only cached ones are saved: this run is offline" in caplog.text
    for out in (tmp_path / "out", tmp_path / "offline"):
        assert names_in(out) == own | {"BASE_MODEL_README.md"}
        assert not any(path.is_symlink() for path in out.iterdir())


def assert_ends_with(folder, token, index):
    """In the places that llama.cpp's converter and transformers read."""
    assert read_json(folder / "tokenizer_config.json")["eos_token"] == token
    assert read_json(folder / "config.json")["eos_token_id"] == index
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [index, 0]
    assert AutoTokenizer.from_pretrained(folder).eos_token_id == index


@pytest.mark.parametrize("files", ["tokenizer.json", "vocab.json", "vocab.json and special_tokens_map.json"])
def test_a_new_end_token_stops_everywhere(files, tmp_path):
    base, out = write_model(tmp_path / "base", "gpt2"), tmp_path / "out"
    if "vocab.json" in files:
        write_vocab_and_merges(base)
        (base / "generation_config.json").unlink()
    if "special_tokens_map.json" in files:
        (base / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    trained = save(base, out, **LORA, **NEW_END)
    assert_ends_with(out, "<|end|>", VOCABULARY)
    assert read_json(out / "config.json") == read_json(base / "config.json") | {
        "eos_token_id": VOCABULARY,
        "vocab_size": VOCABULARY + 1,
    }
    before = AutoTokenizer.from_pretrained(base)
    text = f"w1 w2{before.eos_token}"
    for after in map(AutoTokenizer.from_pretrained, (out, out / "adapter")):
        assert after.encode(text + "<|end|>") == [*before.encode(text), VOCABULARY]
        assert after.decode([0, VOCABULARY], skip_special_tokens=True) == ""
    assert error(logits(AutoPeftModelForCausalLM.from_pretrained(out / "adapter")), logits(trained)) < 1e-5


def test_a_wrapper_has_its_new_token_in_the_text_configuration(tmp_path):
    base, out = write_family(tmp_path / "base", "gemma4"), tmp_path / "out"
    save(base, out, **LORA, **NEW_END)
    assert_ends_with(out, "<|end|>", VOCABULARY)
    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY + 1)
    before, after = (read_json(folder / "config.json")["text_config"] for folder in (base, out))
    assert after == before | sizes | {"eos_token_id": VOCABULARY}


def test_a_template_writes_the_same_text_after_the_end_token_changed(tmp_path):
    base, out = write_model(tmp_path / "base"), tmp_path / "out"
    template = "\n{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    edit_json(base / "tokenizer_config.json", chat_template=template)
    save(base, out, **NEW_END)
    messages = [{"role": "user", "content": "w1"}]
    assert AutoTokenizer.from_pretrained(out).apply_chat_template(messages, tokenize=False) == "\nw1</s>"


def test_a_new_template_replaces_every_copy_of_the_old_one(tmp_path):
    base, out, new = write_model(tmp_path / "base"), tmp_path / "out", "{{ messages[0].content }} é"
    edit_json(base / "tokenizer_config.json", chat_template="old")
    write_files(base, ["chat_template.jinja", "chat_template.json", "additional_chat_templates/tools.jinja"])
    (tmp_path / "new.jinja").write_text(new)
    save(base, out, **LORA, chat_template=tmp_path / "new.jinja")
    for folder in (out, out / "adapter"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == new
        for name in ("tokenizer_config.json", "chat_template.json"):
            assert read_json(folder / name)["chat_template"] == new
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_an_adapter_has_no_tokenizer_that_it_does_not_need_unless_it_is_saved_alone(tmp_path):
    base, files = write_model(tmp_path / "base"), {"adapter_config.json", "adapter_model.safetensors"}
    save(base, tmp_path / "out", **LORA)
    assert names_in(tmp_path / "out/adapter") == files
    save(base, tmp_path / "alone", **LORA, save_adapter_only=True)
    assert names_in(tmp_path / "alone/adapter") == files | {"tokenizer.json", "tokenizer_config.json"}


def test_a_tokenizer_that_is_only_a_sentencepiece_model_takes_a_new_token(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    base, out = write_model(tmp_path / "base", "llama"), tmp_path / "out"
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with (base / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": VOCABULARY, "model_type": "bpe", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(WORDS), model_writer=file, **options)
    save(base, out, **LORA, **NEW_END)
    assert (out / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    assert read_json(out / "added_tokens.json") == {"<|end|>": VOCABULARY}
    words = AutoTokenizer.from_pretrained(base).encode("w1 w22")
    for tokenizer in map(AutoTokenizer.from_pretrained, (out, out / "adapter")):
        assert tokenizer.encode("w1 w22<|end|>") == [*words, tokenizer.eos_token_id] == [*words, VOCABULARY]
