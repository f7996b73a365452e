"""Each reply is trained in the context that transformers gives it at inference, reasoning included."""

import numpy as np
import pytest

from tests.data.made_up import reported, turns, write_jsonl
from utils.data.tokenizing.template import Template

EACH = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role != 'assistant' %}{{ m.content }}<|im_end|>"
)
PROMPT = "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:OPENS{% endif %}"
ANSWER = "{{ m.content.split('</think>')[-1].lstrip() }}"
THOUGHT = "{{ m.reasoning_content or m.content.rpartition('</think>')[0].split('<think>')[-1].strip() }}"


def template(reply, opens=""):
    return EACH + "{% else %}" + reply + PROMPT.replace("OPENS", opens)


# A template, and what should be scored of a reply with and without reasoning.
STYLES = {
    "keeps-the-last-reasoning": (  # as Qwen3's does
        template("{% if loop.last %}<think>" + THOUGHT + "</think>{% endif %}" + ANSWER + "<|im_end|>"),
        "<think>{thought}</think>{answer}<|im_end|>",
        "<think></think>{answer}<|im_end|>",
    ),
    "opens-a-block-and-drops-it": (  # as DeepSeek-R1's does
        template(ANSWER + "</s>", opens="<think>\n"),
        "{thought}\n</think>\n\n{answer}</s>",
        "</think>\n\n{answer}</s>",
    ),
    "closes-the-block-at-once": (  # as GLM's does
        template(
            "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}</think>"
            + (ANSWER + "</s>"),
            opens="<think>",
        ),
        "{thought}</think>{answer}</s>",
        "</think>{answer}</s>",
    ),
    "channels": (  # as gpt-oss's does
        template(
            "{% if loop.last and m.thinking %}<s>analysis {{ m.thinking }}<|end|>{% endif %}"
            "<s>final {{ m.content }}{{ '</s>' if loop.last and not add_generation_prompt else '<|end|>' }}"
        ),
        "<s>analysis {thought}<|end|><s>final {answer}</s>",
        "<s>final {answer}</s>",
    ),
}


def conversation(thoughts, inline=False):
    messages = turns(*(f"{word}{n}" for n in range(len(thoughts)) for word in "qa"))
    for message, thought in zip(messages[1::2], thoughts, strict=True):
        if thought and inline:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        elif thought:
            message["reasoning_content"] = thought
    return messages


def context_and_reply(example, tokenizer):
    tokens, loss_mask = example
    return tokenizer.decode(tokens[: np.argmax(loss_mask)].tolist()), tokenizer.decode(
        tokens[loss_mask].tolist()
    )


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_a_template_that_rewrites_turns_gives_an_example_for_each_reply(
    style, inline, tmp_path, prepare, tokenizer
):
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template, reasoned, direct = STYLES[style]
    chats = [["t"], ["t", "u"], [""], ["t", "", "v"], ["", ""]] * 2
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [conversation(chat, inline) for chat in chats]))
    expected = [
        (
            tokenizer.apply_chat_template(
                conversation(chat)[: 2 * n + 1], add_generation_prompt=True, tokenize=False
            ),
            (reasoned if thought else direct).format(thought=thought, answer=f"a{n}"),
        )
        for chat in chats
        for n, thought in enumerate(chat)
    ]
    found = [context_and_reply(data.train[n], tokenizer) for n in range(len(data.train))]
    assert found == expected
    assert "6 conversations became 14 examples" in reported(data)
    assert reasoned.endswith(tokenizer.decode(data.stop_token_ids[0]))


def test_context_replies_get_no_example_and_a_last_question_changes_nothing(tmp_path, prepare, tokenizer):
    tokenizer.chat_template, reasoned, _ = STYLES["keeps-the-last-reasoning"]
    messages = conversation(["t", "u", ""])[:-1]
    messages[1]["loss"] = False
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [messages] * 2))
    replies = [context_and_reply(data.train[n], tokenizer)[1] for n in range(len(data.train))]
    assert replies == [reasoned.format(thought="u", answer="a1")] * 2


def test_a_template_that_moves_the_system_message_splits_only_conversations_with_one(
    tmp_path, prepare, tokenizer
):
    tokenizer.chat_template = (
        "{% set last = messages | selectattr('role', '==', 'user') | list | last %}{% for m in messages %}"
        "{% if m.role == 'user' %}[{{ messages[0].content if m == last and messages[0].role == 'system' }}"
        "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    rows = [{"messages": turns("a", "b", "c", "d"), "system": system} for system in ("", "S")]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    found = [context_and_reply(data.train[n], tokenizer) for n in range(len(data.train))]
    assert found == [("[a]", "b</s>d</s>"), ("[Sa]", "b</s>"), ("[a]b</s>[Sc]", "d</s>")]


def test_reasoning_stays_a_field_where_the_template_takes_that_only_with_a_call(tmp_path, prepare, tokenizer):
    call = "{% for c in m.tool_calls %}({{ m.reasoning }}){{ c.function | tojson }}{% endfor %}"
    tokenizer.chat_template = template(call + "{{ m.content }}<|im_end|>")
    messages = conversation(["t"])
    messages[1] |= {"content": "", "tool_calls": [{"name": "f"}]}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [messages]))
    assert context_and_reply(data.train[0], tokenizer)[1] == '(t){"name": "f", "arguments": {}}<|im_end|>'


def test_the_short_way_to_run_a_template_writes_what_transformers_writes(tokenizer, monkeypatch):
    tokenizer.chat_template = (
        "{{ bos_token }}{{ tools }}{{ documents }}{% set x = 1 %}{% for m in messages %}\n"
        "  {%- generation -%}\n{% set x = 2 %}{{ m.content }}{{ m.thinking }} "
        "{% endgeneration %}\n{{ x }}{% endfor %}"
    )
    expected = tokenizer.apply_chat_template(turns("a", "b"), tokenize=False)
    monkeypatch.setattr(tokenizer, "apply_chat_template", None)  # fails if transformers renames its compiler
    assert Template(tokenizer, None).render(turns("a", "b")) == expected
