"""Every chat format gives the conversation that OpenAI's gives."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.made_up import reported, scored, texts, turns, write_jsonl
from utils.errors import UserError

SCHEMA = {"type": "object"}
TOOL = {"name": "add", "parameters": SCHEMA}
CALL = {"name": "add", "arguments": {"a": 1}}
SUM = '{"sum": 2}'
THOUGHT = "<think>\nhm\n</think>\n\n"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def typed(role, *parts):
    return said(role, [{"type": kind, "value": value} for kind, value in parts])


def parts(role, *held):
    return {"role": role, "parts": list(held)}


WITH_A_TOOL = {
    "openai": {
        "tools": [{"type": "function", "function": TOOL}],
        "parallel_tool_calls": False,
        "messages": [
            said("developer", "s"),
            said("user", "q"),
            said("assistant", None, reasoning="hm", tool_calls=[{"id": "1", "function": CALL}]),
            said("tool", SUM, tool_call_id="1"),
            said("assistant", "a"),
        ],
    },
    "openai-responses": {
        "tools": [TOOL],
        "messages": [
            said("system", "s"),
            said("user", [{"type": "input_text", "text": "q"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": SUM},
            said("assistant", [{"type": "output_text", "text": "a"}], type="message"),
        ],
    },
    "anthropic": {
        "system": "s",
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "messages": [
            said("user", "q"),
            said(
                "assistant",
                [
                    {"type": "thinking", "thinking": "hm", "signature": "x"},
                    {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
                ],
            ),
            said("user", [{"type": "tool_result", "tool_use_id": "1", "content": SUM}]),
            said("assistant", "a"),
        ],
    },
    "gemini": {
        "systemInstruction": parts("system", {"text": "s"}),
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"parts": [{"text": "q"}]},
            parts(
                "model", {"text": "hm", "thought": True}, {"functionCall": {"name": "add", "args": {"a": 1}}}
            ),
            parts("user", {"functionResponse": {"name": "add", "response": {"sum": 2}}}),
            parts("model", {"text": "a"}),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "s"}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "add", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": "q"}]),
            said(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "hm"}}},
                    {"toolUse": {"toolUseId": "1", "name": "add", "input": {"a": 1}}},
                ],
            ),
            said("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"sum": 2}}]}}]),
            said("assistant", [{"text": "a"}]),
        ],
    },
    "ms-swift": {
        "tools": json.dumps([TOOL]),
        "messages": [
            said("system", "s"),
            said("user", "q"),
            said("assistant", THOUGHT),
            said("tool_call", json.dumps(CALL)),
            said("tool_response", SUM),
            said("assistant", "a", loss=True),
        ],
    },
    "sharegpt": {
        "system": "s",
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": f"{THOUGHT}<tool_call>{json.dumps(CALL)}</tool_call>"},
            {"from": "observation", "value": SUM},
            {"from": "gpt", "value": "a"},
        ],
    },
    "llama-factory": {
        "tools": json.dumps([TOOL]),
        "messages": [
            typed("system", ("text", "s")),
            typed("user", ("text", "q")),
            typed("assistant", ("reasoning", "hm"), ("tool_call", json.dumps(CALL))),
            typed("tool", ("text", SUM)),
            typed("assistant", ("text", "a")) | {"loss_weight": 1.0},
        ],
    },
}


@pytest.mark.parametrize("name", WITH_A_TOOL)
def test_reasoning_calls_and_results_in_every_format(name, tmp_path, prepare, tokenizer):
    paths = [write_jsonl(tmp_path / "a.jsonl", [WITH_A_TOOL[name]])]
    if name in ("gemini", "bedrock", "llama-factory"):  # the others mix types, which Arrow cannot
        pq.write_table(pa.Table.from_pylist([WITH_A_TOOL[name]]), tmp_path / "a.parquet")
        paths.append(tmp_path / "a.parquet")
    listed, call = json.dumps([{"type": "function", "function": TOOL}]), f" {THOUGHT} {json.dumps(CALL)}</s>"
    for path in paths:
        data = prepare(path)
        assert texts(data.train, tokenizer) == [
            f"\n\nTools: {listed}\n\nSystem: s\n\nHuman: q\n\nAssistant:{call}"
            f"\n\nTool: {SUM}\n\nAssistant: a</s>"
        ]
        assert scored(data.train, tokenizer) == [call, " a</s>"]


TWO_TURNS = [said("system", "s"), *turns("a", "b", "c", "d")]


@pytest.mark.parametrize(
    "saved",
    [
        {"conversation": [{"system": "s", "input": "a", "output": "b"}, {"input": "c", "output": "d"}]},
        {"system": "s", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"system": "s", "query": "c", "response": "d", "history": [["a", "b"]], "rejected_response": "e"},
        {"system": "s", "query": "c", "response": "d", "history": ["a", "b"]},
        {"messages": [{"author": m["role"], "content": m["content"]} for m in TWO_TURNS]},
        {"dialog": TWO_TURNS},
        {"system": "s", "conversations": ["a", "b", "c", "d"]},
        {"messages": [m | {"role": m["role"].replace("assistant", "Chatbot")} for m in TWO_TURNS]},
        {"messages": TWO_TURNS, "response": "another reply"},
        TWO_TURNS,
        [TWO_TURNS],
        {"data": [TWO_TURNS]},
    ],
)
def test_other_ways_to_store_turns(saved, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [saved]))
    expected = "\n\nSystem: s\n\nHuman: a\n\nAssistant: b</s>\n\nHuman: c\n\nAssistant: d</s>"
    assert texts(data.train, tokenizer) == [expected]
    assert scored(data.train, tokenizer) == [" b</s>", " d</s>"]


def test_each_bare_list_is_a_row_but_a_table_of_turns_is_not_one(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [turns("a", "b"), turns("c"), turns("c", "d")]))
    assert [scored(data.train, tokenizer, n) for n in (0, 1)] == [[" b</s>"], [" d</s>"]]
    assert "row 2 (line 2)" in reported(data)
    table = [m | {"conversation_id": n // 2} for n, m in enumerate(turns("a", "b", "c", "d"))]
    with pytest.raises(UserError, match="not recognised"):
        prepare(write_jsonl(tmp_path / "a.json", [table]))


def marked(**mark):
    messages = turns("a", "b", "c", "d")
    return {"messages": [messages[0], messages[1] | mark, *messages[2:]]}


@pytest.mark.parametrize(
    "row",
    [
        marked(loss=False),
        marked(loss_weight=0.0),
        marked(weight="0"),
        marked(train=False),
        marked(loss_mask=0),
        {"prompt": json.dumps(turns("a", "b", "c")), "completion": json.dumps([said("assistant", "d")])},
        {"prompt": turns("a", "b", "c"), "completion": [said("assistant", "d")]},
        {"prompt": turns("a", "b", "c"), "completion": "d"},
        {"messages": turns("a", "b", "c"), "completion": [said("assistant", "d")]},
        *({name: turns("a", "b", "c"), "response": "d"} for name in ("messages", "context", "history")),
        {"prompt": turns("a", "b", "c"), "chosen": turns("a", "b", "c", "d")},
        {"input": {"messages": turns("a", "b", "c")}, "preferred_output": [said("assistant", "d")]},
    ],
)
def test_a_reply_that_is_context_is_not_scored(row, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert texts(data.train, tokenizer) == [
        "\n\nHuman: a\n\nAssistant: b</s>\n\nHuman: c\n\nAssistant: d</s>"
    ]
    assert scored(data.train, tokenizer) == [" d</s>"]


@pytest.mark.parametrize(
    "row",
    [
        *(
            {"question": "q", name: "hm", "answer": "a"}
            for name in ("Complex_CoT", "rationale", "Thought Process")
        ),
        *(
            {"messages": [said("user", "q"), said("assistant", "a", **{n: "hm"})]}
            for n in ("thinking", "cot")
        ),
        {"messages": turns("q", "a"), "reasoning_trace": ["hm"], "reasoning_language": "English"},
        {"messages": turns("q", f"{THOUGHT}a"), "reasoning": "on"},
        {
            "messages": [
                said("user", "q"),
                said("assistant", "hm", channel="analysis"),
                said("assistant", "a"),
            ]
        },
        {"messages": turns("q"), "reasoning": "hm", "answer": "a"},
        {"prompt": "q", "thinking": "<think>hm</think>", "completion": "a"},
        {"question": "q", "reasoning": "hm", "response": f"{THOUGHT}a"},
    ],
)
def test_reasoning_under_any_usual_name_opens_the_reply_once(row, tmp_path, prepare, tokenizer):
    assert scored(prepare(write_jsonl(tmp_path / "a.jsonl", [row])).train, tokenizer) == [f" {THOUGHT}a</s>"]
