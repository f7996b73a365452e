"""Tools and tool calls as each API writes them, brought into OpenAI's form, which chat templates take."""

import re
from typing import Any

from utils.data.reading.json_rows import decoded
from utils.data.reading.records import Message
from utils.errors import UserError

_GROUPS = ("tools", "functionDeclarations", "function_declarations")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for item in _items(value, "tools"):
        if isinstance(item, dict) and (group := next((name for name in _GROUPS if name in item), None)):
            tools += read_tools(item[group])
        else:
            tools.append(_tool(item))
    return tools


def read_calls(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>"):
        value = _TAGGED_CALL.findall(value) or value
    return [_call(item) for item in _items(value, "a tool call")]


def _items(value: Any, name: str) -> list[Any]:
    value = decoded(value, name) or []
    return [decoded(item, name) for item in (value if isinstance(value, list) else [value])]


def _function(item: Any, name: str) -> dict[str, Any]:
    function = item.get("function", item.get("toolSpec", item)) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UserError(f"{name} holds {item!r:.40} where a function with a name is expected.")
    return function


def _tool(tool: Any) -> dict[str, Any]:
    function = _function(tool, "tools")
    if "function" in tool:
        return tool
    for field in ("inputSchema", "input_schema"):  # Bedrock's and Anthropic's
        if isinstance(schema := function.get(field), dict):
            function = {name: value for name, value in function.items() if name != field}
            function["parameters"] = schema.get("json", schema)
    return {"type": "function", "function": function}


def _call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    given = (function[name] for name in ("arguments", "parameters", "args", "input") if name in function)
    arguments = decoded(next(given, None), "a tool call's arguments")
    return {
        "id": call_id(call) or call.get("id"),
        "type": "function",
        "function": {"name": str(function["name"]), "arguments": arguments or {}},
    }


def call_id(fields: dict[str, Any]) -> Any:
    names = ("tool_call_id", "call_id", "toolUseId", "tool_use_id")
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def link_calls_to_results(messages: list[Message]) -> None:
    """ShareGPT pairs them by order alone, but templates ask for ids (Mistral's, of nine characters)."""
    waiting: list[dict[str, Any]] = []
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for number, call in enumerate(waiting):
                call["id"] = call["id"] or f"c{position:05d}{number:03d}"
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
