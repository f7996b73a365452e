"""Which tokens are scored: against transformers' own marks, and against a count of bytes."""

import json
import random
import re
from itertools import accumulate

import pytest
from tokenizers import normalizers
from transformers import ByT5Tokenizer

from tests.data.made_up import WORDS, make_tokenizer, reported, scored, texts, turns, write_jsonl
from utils.data.tokenizing import encode
from utils.errors import UserError

# Between « and » is what should be scored. The code under test never sees those marks.
PROMPT = "{% if add_generation_prompt %}HEADER{% endif %}"
EACH = "{% for m in messages %}{% if m.role == 'assistant' %}REPLY{% else %}OTHER{% endif %}{% endfor %}"


def template(header, reply, other, before="", after="", prompt=PROMPT):
    each = EACH.replace("REPLY", "HEADER" + reply).replace("OTHER", other)
    # In Jinja's strings, since it would trim a line break after a tag.
    return (before + each + after + prompt).replace("HEADER", header).replace("¶", "{{ '\\n' }}")


CHATML = (
    "<|im_start|>assistant¶",
    "«{{ m.content }}<|im_end|>»¶",
    "<|im_start|>{{ m.role }}¶{{ m.content }}<|im_end|>¶",
)
TEMPLATES = {
    "chatml": template(*CHATML),
    "default-system": template(*CHATML, before="<s><|im_start|>system¶the cat sat user assistant<|im_end|>¶"),
    "always-prompts": template(*CHATML, prompt="HEADER"),
    "never-prompts": template(*CHATML, prompt=""),
    "end-after-last": template(*CHATML, after="{% if not add_generation_prompt %}</s>{% endif %}"),
    "no-header": template("", "« {{ m.content | trim }} </s>»", "<s>[INST] {{ m.content | trim }} [/INST]"),
    "space-in-header": template("Assistant: ", "«{{ m.content }}</s>»¶", "{{ m.role }}: {{ m.content }}¶"),
    "escapes": template("A:", "«{{ m.content | tojson }}<|end|>»", "Q:{{ m.content | tojson }}"),
    "thinks-in-last-turn": template(
        CHATML[0], "«{% if loop.last %}<think></think>{% endif %}{{ m.content }}<|im_end|>»¶", CHATML[2]
    ),
    "prompt-opens-thinking": template(
        CHATML[0],
        "{% if loop.last %}<think>¶{% endif %}«{{ m.content }}<|im_end|>»¶",
        CHATML[2],
        prompt="{% if add_generation_prompt %}HEADER<think>¶{% endif %}",
    ),
    "other-closer-at-end": template(
        CHATML[0], "«{{ m.content }}{% if loop.last %}</s>{% else %}<|end|>{% endif %}»", CHATML[2]
    ),
}


REWRITING = ("thinks-in-last-turn", "prompt-opens-thinking", "other-closer-at-end")


def unmarked(source):
    return re.sub("[«»]", "", source)


def with_generation_marks(source):
    return source.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def sentence(chance):
    words = chance.choices([*WORDS, "🙂", "\n", "Assistant:", "<|end|>x", "[/INST]"], k=chance.randint(0, 5))
    edges = chance.choices(["", "", " ", "\n", "  "], k=2)
    return edges[0] + chance.choice(WORDS) + " ".join(words) + edges[1]


def conversations(seed):
    chance = random.Random(seed)
    found = [turns(*(sentence(chance) for _ in range(2 * chance.randint(1, 4)))) for _ in range(19)]
    return [[{"role": "system", "content": sentence(chance)}] * chance.randint(0, 1) + m for m in found]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_are_scored_as_transformers_would_with_marks(name, kind, tmp_path, prepare):
    tokenizer, marked = make_tokenizer("<s> $A", kind), with_generation_marks(TEMPLATES[name])
    reference = make_tokenizer(kind=kind)
    reference.backend_tokenizer.post_processor = None  # it would trim spaces from the offsets
    for seed, source in enumerate([unmarked(TEMPLATES[name]), marked, unmarked(TEMPLATES[name])]):
        tokenizer.chat_template = source
        chats = conversations(seed)
        data = prepare(
            write_jsonl(tmp_path / "a.jsonl", [{"messages": m} for m in chats]), tokenizer=tokenizer
        )
        if name in REWRITING:
            chats = [m[: n + 1] for m in chats for n in range(len(m)) if m[n]["role"] == "assistant"]
        assert len(data.train) == len(chats)
        for number, messages in enumerate(chats):
            expected = reference.apply_chat_template(
                messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
            )
            expected_mask = list(map(bool, expected["assistant_masks"]))
            if name in REWRITING:  # only the last reply is scored
                start = max(
                    n for n in range(len(expected_mask)) if expected_mask[n] > expected_mask[n - 1] and n
                )
                expected_mask[:start] = [False] * start
            tokens, loss_mask = data.train[number]
            assert tokens.tolist() == expected["input_ids"]
            assert loss_mask.tolist() == expected_mask, messages


@pytest.mark.parametrize("seed", range(5))
def test_a_token_is_scored_if_it_holds_a_byte_of_the_reply(seed, tmp_path, prepare):
    tokenizer, chance = make_tokenizer("</s> $A"), random.Random(seed)
    wholes = [f"the {sentence(chance)} cats" for _ in range(19)]
    cuts = [chance.randint(1, len(whole) - 1) for whole in wholes]
    rows = [{"prompt": whole[:at], "completion": whole[at:]} for whole, at in zip(wholes, cuts, strict=True)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    for number, row in enumerate(rows):
        ids = tokenizer.encode(wholes[number])
        # A byte-level token has one character for each byte.
        ends = accumulate(map(len, tokenizer.convert_ids_to_tokens(ids[1:])))
        expected = [False, *(end > len(row["prompt"].encode()) for end in ends), True]
        assert [a.tolist() for a in data.train[number]] == [[*ids, tokenizer.eos_token_id], expected]


@pytest.mark.parametrize("change", ["nothing", "composes", "lowers", "adds a space"])
def test_counting_bytes_gives_the_marks_that_the_tokenizers_offsets_give(change, monkeypatch):
    tokenizer, chance = make_tokenizer(), random.Random(0)
    backend = tokenizer.backend_tokenizer
    backend.normalizer = {"composes": normalizers.NFC(), "lowers": normalizers.Lowercase()}.get(change)
    backend.pre_tokenizer.add_prefix_space = change == "adds a space"
    passages = []
    for _ in range(200):
        text = "".join(chance.choices([sentence(chance), "e\u0301", "İ", "🙂", "</s>", " ", "\n"], k=6))
        places = sorted(chance.sample(range(len(text) + 1), 4))
        passages.append(encode.Passage(text, [tuple(places[:2]), tuple(places[2:])], templated=True))

    def marks():
        return [loss_mask.tolist() for _, loss_mask in encode.Encoder(tokenizer, 0).encode(passages)]

    assert (encode._token_bytes(backend) is None) == (change == "lowers")
    counted = marks()
    monkeypatch.setattr(encode, "_token_bytes", lambda _: None)
    assert counted == marks()


def test_the_token_that_straddles_prompt_and_reply_is_scored(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the sun", "completion": "flower is"}]))
    assert scored(data.train, tokenizer) == [" sunflower is</s>"]


def test_spaces_around_a_reply_are_scored_where_the_tokenizer_trims_offsets(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the cat", "completion": "  sat "}]))
    assert scored(data.train, tokenizer) == ["  sat </s>"]


def test_a_tokenizer_without_offsets_gives_the_same_marks(tmp_path, prepare):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    rows = [{"messages": turns("猫", "née", "b", "c")}, {"prompt": "the sun", "completion": "flower"}]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    assert scored(data.train, tokenizer) == [" née</s>", " c</s>"]
    assert scored(data.train, tokenizer, 1) == ["flower</s>"]


@pytest.fixture
def chat(tmp_path, prepare, tokenizer):
    def run(source, *rows, flags=()):
        tokenizer.chat_template = unmarked(source)
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        return prepare(write_jsonl(tmp_path / "a.jsonl", rows), *flags)

    return run


@pytest.mark.parametrize(
    ("name", "stop"),
    [("chatml", "<|im_end|>"), ("end-after-last", "<|im_end|>"), ("other-closer-at-end", "</s>")],
)
def test_generation_stops_at_the_token_that_closes_a_last_reply(name, stop, chat, tokenizer):
    data = chat(TEMPLATES[name], turns("a", "b", "c", "d"))
    assert tokenizer.convert_ids_to_tokens(list(data.stop_token_ids)) == [stop]


def test_a_template_without_an_end_token_gets_one_after_each_reply(chat, tokenizer):
    data = chat(template("A:", " {{ m.content }}¶", "Q: {{ m.content }}¶"), turns("a", "b", "c", "d"))
    assert texts(data.train, tokenizer) == ["Q: a\nA: b</s>\nQ: c\nA: d</s>\n"]
    assert scored(data.train, tokenizer) == [" b</s>", " d</s>"]
    assert data.stop_token_ids == (tokenizer.eos_token_id,)
    assert "does not end every reply" in reported(data)


def test_train_on_all_scores_the_whole_conversation(chat):
    data = chat(TEMPLATES["chatml"], turns("a", "b"), flags=["--train_on", "all"])
    assert data.train.loss_mask.tolist() == [False] + [True] * (len(data.train.tokens) - 1)


def test_greetings_replies_of_weight_zero_and_last_questions_are_not_scored(chat, tokenizer):
    messages = turns("", "hello", "a", "b", "c", "d", "e", "f", "g")[1:]
    messages[2]["weight"] = 0
    messages[5]["role"] = "assistant"
    data = chat(TEMPLATES["chatml"], messages, turns("unanswered"))
    assert scored(data.train, tokenizer) == ["d<|im_end|>", "e<|im_end|>", "f<|im_end|>"]
    assert "1 skipped: it has no reply to score" in reported(data)


CALL = {"name": "add", "arguments": {"a": 1}}
SAID = [
    ("system", "s"),
    ("human", "q"),
    ("function_call", json.dumps(CALL)),
    ("observation", "r"),
    ("gpt", "a"),
]
WITH_TOOLS = {"conversations": [{"from": f, "value": v} for f, v in SAID], "tools": [{"name": "add"}]}
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


def test_a_template_with_tools_writes_them_its_own_way(chat, tokenizer):
    source = template(
        CHATML[0],
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
        "{{ '<|end|>' if m.tool_calls else '<|im_end|>' }}",
        "<|im_start|>{{ m.role }}¶{{ m.content }} {{ m.tool_call_id }}<|im_end|>",
        before="{{ tools | tojson }}",
    )
    data = chat(source, WITH_TOOLS)
    assert scored(data.train, tokenizer) == [json.dumps(CALL) + "<|end|>", "a<|im_end|>"]
    assert set(tokenizer.convert_ids_to_tokens(list(data.stop_token_ids))) == {"<|end|>", "<|im_end|>"}
    assert "Note" not in reported(data)


def test_a_last_call_that_is_closed_like_a_last_reply_is_not_closed_again(chat, tokenizer):
    reply = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    source = template(CHATML[0], reply + "{{ '</s>' if loop.last else '<|end|>' }}", CHATML[2])
    data = chat(source, {"conversations": WITH_TOOLS["conversations"][:3]})
    assert scored(data.train, tokenizer) == [json.dumps(CALL) + "</s>"]


def test_reasoning_is_scored_where_the_template_otherwise_writes_an_empty_block(chat, tokenizer):
    tokenizer.add_tokens(["<think>", "</think>"])
    reply = "{% if '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}<|im_end|>"
    prompt = "{% if add_generation_prompt %}HEADER<think></think>{% endif %}"
    data = chat(
        template(CHATML[0], reply, CHATML[2], prompt=prompt), turns("a", "b", "c", "<think>d</think>e")
    )
    assert scored(data.train, tokenizer) == ["b<|im_end|>", "d</think>e<|im_end|>"]


def test_what_a_template_has_no_place_for_becomes_plain_text(chat, tokenizer):
    data = chat(template("A:", "{{ m.content }}</s>", "Q:{{ m.content }}", before=STRICT), WITH_TOOLS)
    listed = json.dumps([{"type": "function", "function": {"name": "add"}}])
    assert texts(data.train, tokenizer) == [f"Q:s\n\nTools: {listed}\n\nqA:{json.dumps(CALL)}</s>Q:rA:a</s>"]
    assert scored(data.train, tokenizer) == [json.dumps(CALL) + "</s>", "a</s>"]
    assert reported(data).count("Note: the chat template has no") == 3


def test_a_conversation_that_the_template_rejects_is_skipped_with_its_reason(chat):
    data = chat(template(*CHATML, before=STRICT), turns("a", "b"), turns("a") + turns("a", "b"))
    assert len(data.train) == 1
    assert re.search(r"1 skipped: the chat template says 'roles must alternate'.*row 2", reported(data))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[0].content }}", "leaves out the assistant's replies"),
    ],
)
def test_a_broken_or_unsafe_template_is_refused(source, message, chat):
    with pytest.raises(UserError, match=message):
        chat(source, turns("a", "b"))
