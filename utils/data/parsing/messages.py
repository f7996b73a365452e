"""One normaliser for the messages of every chat format. It gives the form that chat templates take.

Formats differ in three ways: the names of a message's fields, typed parts in place of a string, and whether
reasoning, calls and results are messages of their own. A reply that is only context gets a `weight` of 0.
"""

import json
import re
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from utils.data.parsing.names import is_reasoning
from utils.data.parsing.tools import call_id, link_calls_to_results, read_calls, read_tools
from utils.data.reading.json_rows import decoded
from utils.data.reading.records import (
    ROLES,
    Conversation,
    Message,
    Unusable,
    column_name,
    optional_text,
    split_reasoning,
    with_column_names,
)
from utils.errors import UserError

_SPEAKERS = ("role", "from", "author", "speaker")
_CONTENTS = ("content", "value", "parts", "text", "output", "summary", "refusal")
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
# xtuner and ms-swift can put a whole exchange in one object.
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("user", "assistant"))
_KNOWN = {
    *(*_SPEAKERS, *_CONTENTS, *_WEIGHTS, *(name for pair in _EXCHANGES for name in pair)),
    *(
        "system",
        "type",
        "channel",
        "name",
        "arguments",
        "tool_calls",
        "function_call",
        "tool_call_id",
        "call_id",
    ),
}
# The kinds of part, by their type or their one field, without case or underscores.
_CALLS = ("toolcall", "tooluse", "functioncall")
_RESULTS = ("toolresult", "toolresponse", "functionresponse", "functioncalloutput")
_THOUGHTS = ("reasoning", "thinking", "reasoningcontent")
# Some sets have a switch under the name of the reasoning.
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high", "0", "1")
_MESSAGE_AS_JSON = re.compile(r'\s*\[?\s*\{.*?"(role|from)"\s*:', re.DOTALL)


@dataclass
class _Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def holds_messages(value: Any) -> bool:
    """Never true of text, since a reply may well be JSON that looks like messages."""
    if isinstance(value, list):
        return not value or holds_messages(value[0]) or is_message_as_json(value[0])
    if not isinstance(value, dict):
        return False
    return any(column_name(name) in ("role", "from", "parts", "messages") for name in value)


def is_message_as_json(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGE_AS_JSON.match(value))


def unread_fields(message: dict[str, Any]) -> dict[str, Any]:
    fields = with_column_names(message)
    return {name: value for name, value in fields.items() if name not in _KNOWN and not is_reasoning(name)}


def read_messages(value: Any, name: str) -> list[Message]:
    value = decoded(value, name)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if not value:
        raise Unusable(f"{name} is missing or empty")
    if isinstance(value, list) and _are_bare_turns(value):
        return alternating(value, name)
    messages: list[Message] = []
    for item in value if isinstance(value, list) else [value]:
        # Nearly every message is this simple, and preparation spends much of its time here.
        if type(item) is dict and len(item) == 2:
            role, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
            if type(content) is str and role in ("user", "assistant", "human", "gpt", "system"):
                _append(messages, {"role": ROLES[role], "content": content})
                continue
        _add_item(messages, item, name)
    if not messages:
        raise Unusable(f"{name} is missing or empty")
    return messages


def _are_bare_turns(items: list[Any]) -> bool:
    """As LIMA stores them. Of an odd number, the first may be a system prompt."""
    return len(items) % 2 == 0 and all(type(item) is str and not item.startswith("{") for item in items)


def alternating(texts: list[Any], name: str) -> list[Message]:
    return [
        {"role": role, "content": optional_text(text, name)}
        for role, text in zip(cycle(("user", "assistant")), texts)
    ]


def awaits_reply(value: Any) -> bool:
    """Whether these are messages that do not end in a reply."""
    try:
        return read_messages(value, "messages")[-1]["role"] != "assistant"
    except (Unusable, UserError):  # explained when the row is read
        return False


def conversation(messages: list[Message], system: str, tools: Any) -> Conversation:
    if system.strip():
        own = messages[0]["content"] if messages[0]["role"] == "system" else None
        if own is None:
            messages = [{"role": "system", "content": system}, *messages]
        elif system.strip() not in own:
            both = f"{system}\n\n{own}" if own.strip() else system
            messages = [messages[0] | {"content": both}, *messages[1:]]
    if not all(message["content"].strip() for message in messages):
        messages = [m for m in messages if m["role"] != "system" or m["content"].strip()]
        if not messages or any(
            m["role"] != "tool" and not m["content"].strip() and "tool_calls" not in m for m in messages
        ):
            raise Unusable("a message is empty")
    if any("tool_calls" in message for message in messages):
        link_calls_to_results(messages)
    return Conversation(messages, read_tools(tools) if tools else [])


def text_of(value: Any, name: str) -> str:
    """Text that may be written in parts, as Gemini's and Bedrock's system prompts are."""
    if isinstance(value, dict) and (inner := next((n for n in _CONTENTS if n in value), None)):
        return text_of(value[inner], name)
    if isinstance(value, list):
        return "\n".join(text_of(part, name) for part in value)
    return optional_text(value, name)


def reasoning_text(value: Any, name: str) -> str:
    while isinstance(value, dict) and (inner := next((n for n in value if _is_thought(n)), None)):
        value = value[inner]
    text = text_of(value, name).strip("\n") if isinstance(value, str | list | dict) else ""
    if text.strip().casefold() in ("", *_SWITCHES):
        return ""
    return split_reasoning(text)[0] if text.rstrip().endswith("</think>") else text


def _is_thought(name: str) -> bool:
    return _kind(name) in (*_THOUGHTS, "reasoningtext")


def _kind(name: Any) -> str:
    return str(name).casefold().replace("_", "")


def _append(messages: list[Message], message: Message, continues: bool = False) -> None:
    """Reasoning and calls that were written as messages of their own join the reply that they belong to."""
    last = messages[-1] if messages else None
    if last and last["role"] == message["role"] == "assistant":
        only_reasons = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
        if continues or only_reasons:
            for name, value in message.items():
                joins = name in ("content", "reasoning_content", "tool_calls") and name in last
                last[name] = last[name] + value if joins else value
            return
    messages.append(message)


def _add_item(messages: list[Message], item: Any, name: str) -> None:
    if isinstance(item, str) and item.startswith("{"):  # `datasets` stores uneven objects as JSON text
        item = decoded(item, f"a message of {name}")
    if not isinstance(item, dict):
        raise UserError(f"{name} holds {item!r:.40} where a message with a role and content is expected.")
    item = {key: value for key, value in with_column_names(item).items() if value is not None}
    speaker = next((item[key] for key in _SPEAKERS if item.get(key)), "")
    speaker = optional_text(speaker, "a role").strip().casefold()
    if speaker:
        _add_message(messages, item, speaker, name)
    elif pair := next((pair for pair in _EXCHANGES if pair[1] in item and pair[0] in item), None):
        rest = {key: value for key, value in item.items() if key not in (*pair, "system")}
        for role, key, more in (
            ("system", "system", {}),
            ("user", pair[0], {}),
            ("assistant", pair[1], rest),
        ):
            if item.get(key) or role == "assistant":
                _add_message(messages, more | {"content": item[key]}, role, name)
    elif _kind(item.get("type")) in (*_CALLS, *_RESULTS, *_THOUGHTS):  # an item of OpenAI's Responses API
        role = "tool" if _kind(item["type"]) in _RESULTS else "assistant"
        _add_message(messages, {"content": [item], "channel": "continued"}, role, name)
    else:
        _add_message(messages, item, "user" if "parts" in item else "", name)


def _add_message(messages: list[Message], item: dict[str, Any], speaker: str, name: str) -> None:
    if speaker not in ROLES:
        problem = f"has the unknown role {speaker!r}" if speaker else "has no role"
        raise UserError(f"a message of {name} {problem}.", f"The roles are {', '.join(ROLES)}.")
    role, parts = ROLES[speaker], _Parts()
    content = next((item[key] for key in _CONTENTS if key in item), None)
    if speaker in ("function_call", "tool_call") and not item.get("tool_calls"):
        thought, content = split_reasoning(str(content)) if _opens_reasoning(content) else ("", content)
        parts.thoughts.append(thought)
        parts.calls += read_calls(content)
    elif role == "tool" and not _holds_results(content):
        parts.texts.append(_result_text(content))
    elif item.get("channel") == "analysis":
        parts.thoughts.append(text_of(content, "a message"))
    else:
        for part in content if isinstance(content, list) else [content]:
            _add_part(parts, part)
    parts.calls += read_calls(item.get("tool_calls") or item.get("function_call"))
    messages += parts.results
    if parts.results and not "".join(parts.texts).strip() and not parts.calls:
        return

    message: Message = {"role": role, "content": "".join(parts.texts)}
    if "name" in item:
        message["name"] = optional_text(item["name"], "a name")
    if (called := call_id(item)) is not None:
        message["tool_call_id"] = called
    if role == "assistant":
        thoughts = [*parts.thoughts, *(reasoning_text(item[key], key) for key in item if is_reasoning(key))]
        if reasoning := "\n\n".join(filter(None, dict.fromkeys(thoughts))):
            message["reasoning_content"] = reasoning
        if any(str(item.get(key)).casefold() in ("0", "0.0", "false") for key in _WEIGHTS):
            message["weight"] = 0
    if parts.calls:
        message["tool_calls"] = parts.calls
    _append(messages, message, speaker == "tool_call" or item.get("channel") == "continued")


def _opens_reasoning(content: Any) -> bool:
    return isinstance(content, str) and content.lstrip().startswith("<think>")


def _typed(part: dict[str, Any]) -> tuple[str, Any]:
    """The kind of a part and what it holds. Some formats have a `type`, and others name a field after it."""
    for name, value in part.items():
        if _kind(name) in (*_CALLS, *_RESULTS, *_THOUGHTS) and value is not None:
            return _kind(name), value
    if part.get("thought") is True:
        return "reasoning", part.get("text")
    return _kind(part.get("type", "text")), part.get("value", part)


def _holds_results(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(p, dict) and _typed(p)[0] in _RESULTS for p in content
    )


def _add_part(parts: _Parts, part: Any) -> None:
    if not isinstance(part, dict):
        parts.texts.append(optional_text(part, "a message"))
        return
    kind, held = _typed(part)
    if kind in _CALLS:
        parts.calls += read_calls(held)
    elif kind in _RESULTS:
        parts.results.append(_result(held))
    elif kind in _THOUGHTS:
        parts.thoughts.append(reasoning_text(held, "the reasoning"))
    elif "text" in part or "refusal" in part:
        parts.texts.append(optional_text(part.get("text", part.get("refusal")), "a message"))
    elif kind == "text" and (name := next((n for n in ("value", "content") if n in part), None)):
        parts.texts.append(optional_text(part[name], "a message"))
    else:
        found = part.get("type") or next(iter(part), "")
        raise UserError(f"a message has a part of type {found!r}; only text can be trained on.")


def _result(held: Any) -> Message:
    fields = held if isinstance(held, dict) else {}
    content = next((fields[name] for name in ("content", "response", "output") if name in fields), held)
    known = {"tool_call_id": call_id(fields), "name": fields.get("name")}
    return {"role": "tool", "content": _result_text(content)} | {k: v for k, v in known.items() if v}


def _result_text(content: Any) -> str:
    """A tool may return any JSON, bare or in parts."""
    if isinstance(content, list) and all(isinstance(part, str) or _is_result_part(part) for part in content):
        held = (p if isinstance(p, str) else p.get("text", p.get("json", p.get("value"))) for p in content)
        return "".join(map(_result_text, held))
    if isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return optional_text(content, "a tool's result")


def _is_result_part(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") == "text" or set(part) in ({"text"}, {"json"}))
