"""Prompts asked together, against transformers' greedy answer to each alone."""

import pytest
import torch
from transformers import GenerationConfig

from tests import reference
from tests.model import families
from tests.prompts.test_prompt_eval import generated, options_for, texts
from tests.tiny import ARCHITECTURES, END, PADDED, make_model, make_tokenizer, write_model
from utils.prompts import generation, packed_decoding
from utils.prompts.comparison import Side
from utils.prompts.generator import find_generator
from utils.prompts.packed_decoding import PackedDecoder


def words(first, count):
    return " ".join(f"w{first + n}" for n in range(count))


UNRELATED = [words(length, length) for length in (9, 1, 30, 4, 2, 12)]
# Branches at two depths, a repeat, and one that is the start of others.
RELATED = [f"{words(50, 14)} {end}".strip() for end in ("w1 w2 w3", "w1 w2 w7", "w8", "", "w8")]


@pytest.fixture(autouse=True)
def fed(monkeypatch):
    """How many tokens each pass of packed decoding took."""
    counts, feed = [], PackedDecoder._feed

    def counting(self, ids, rows, cache):
        counts.append(len(rows))
        return feed(self, ids, rows, cache)

    monkeypatch.setattr(PackedDecoder, "_feed", counting)
    monkeypatch.setattr(generation, "_LEAST_PACKED_TOKENS", 0)
    return counts


def answer(model, prompts, *flags):
    options = options_for(model, model, *flags)
    encoded = [make_tokenizer().encode(prompt) for prompt in prompts]
    return Side("", "", generation.answer_all(find_generator(str(model), options), encoded, options))


# For Qwen2, transformers puts its own class in place of the made-up tokenizer.
@pytest.mark.parametrize("name", [name for name in (*ARCHITECTURES, *families.FAMILIES) if name != "qwen2"])
def test_prompts_asked_together_get_the_answers_that_they_get_alone(name, tmp_path, monkeypatch, fed):
    monkeypatch.setattr(generation, "_BATCH_TOKENS", 80)
    monkeypatch.setattr(packed_decoding, "_MOST_GROWTH", 1)
    monkeypatch.setattr(packed_decoding, "_FED_AT_ONCE", 11)
    is_dense, prompts = name in ARCHITECTURES, UNRELATED + RELATED
    folder = (write_model if is_dense else families.write_family)(tmp_path, name)
    own = (reference.load if is_dense else families.load)(folder)
    assert texts(answer(folder, prompts)) == generated(own, prompts=prompts)
    assert bool(fed) == (name not in {*PADDED, *families.PADDED, "phi3"})  # that one has LongRoPE


def test_no_token_is_computed_twice_or_after_a_stop(tmp_path, fed):
    unstopped = generated(reference.load(write_model(tmp_path, "llama")), prompts=RELATED)
    stop = unstopped[0][0].split()[2]
    stops = [END, make_tokenizer().convert_tokens_to_ids(stop)]
    GenerationConfig(eos_token_id=stops).save_pretrained(tmp_path)
    expected = [[f"{text} ".partition(f"{stop} ")[0].strip()] for (text,) in unstopped]
    assert texts(answer(tmp_path, RELATED)) == expected != unstopped
    _, prompts, *answers = fed  # the first pass measures the cache
    assert prompts == 14 + 3 + 1 + 1
    assert sum(answers) == sum(min(7, len(text.split())) for (text,) in expected)


@pytest.mark.parametrize("most", [1, 8])
def test_each_answer_ends_at_its_own_limit(most, tmp_path, fed):
    model = reference.load(write_model(tmp_path, "gpt2", max_position_embeddings=18))
    for prompt, (text,) in zip(
        RELATED, texts(answer(tmp_path, RELATED, "--max_new_tokens", most)), strict=True
    ):
        ids = torch.tensor([make_tokenizer().encode(prompt)])
        own = model.generate(ids, max_new_tokens=min(most, 18 - ids.shape[1]), pad_token_id=END)
        assert text == make_tokenizer().decode(own[0, ids.shape[1] :]).partition("</s>")[0].strip()
    assert fed


def test_one_word_and_one_new_token(tmp_path):
    own = generated(reference.load(write_model(tmp_path, "llama")), prompts=["w3"])
    assert texts(answer(tmp_path, ["w3"], "--max_new_tokens", 1)) == [own[0][0].split()[:1]]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "qwen3_moe", "jamba"])
@pytest.mark.parametrize("least_packed", [0, 10**6])
def test_a_bf16_model_takes_the_likeliest_token_up_to_rounding(name, least_packed, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_LEAST_PACKED_TOKENS", least_packed)
    model = make_model(name) if name in ARCHITECTURES else families.make_family(name)
    model.bfloat16().save_pretrained(tmp_path)
    (tokenizer := make_tokenizer()).save_pretrained(tmp_path)
    exact, checked = families.load(tmp_path), 0
    for prompt, (text,) in zip(RELATED, texts(answer(tmp_path, RELATED)), strict=True):
        ids, start = torch.tensor(tokenizer.encode(f"{prompt} {text}")), len(prompt.split())
        logits = exact(ids[None]).logits[0, start - 1 : -1]
        behind = logits.amax(1) - logits.gather(1, ids[start:, None])[:, 0]
        assert (behind <= 0.1 * logits.std(1)).all()
        checked += len(behind)
    assert checked > 20
