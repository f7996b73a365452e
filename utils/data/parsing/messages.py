"""OpenAI and ShareGPT messages, tool calls and tools, brought into the form that chat templates take."""

from typing import Any

from utils.data.reading.json_rows import decoded
from utils.data.reading.records import Conversation, Message, Unusable, optional_text, with_column_names
from utils.errors import UserError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
KEPT_FIELDS = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")


def read_messages(value: Any, name: str) -> list[Message]:
    value = decoded(value, name)
    if not value:
        raise Unusable(f"{name} is missing or empty")
    return [_message(item, name) for item in (value if isinstance(value, list) else [value])]


def conversation(messages: list[Message], system: str, tools: Any) -> Conversation:
    if system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    messages = [m for m in messages if m["role"] != "system" or m["content"].strip()]
    if not messages or any(
        m["role"] != "tool" and not m["content"].strip() and "tool_calls" not in m for m in messages
    ):
        raise Unusable("a message is empty")
    _link_calls_to_results(messages)
    return Conversation(messages, [_tool(tool) for tool in _objects(tools, "tools")])


def _message(item: Any, name: str) -> Message:
    if isinstance(item, str) and item.startswith("{"):  # `datasets` stores uneven objects as JSON text
        item = decoded(item, f"a message of {name}")
    if not isinstance(item, dict):
        raise UserError(f"{name} holds {item!r:.40} where a message with a role and content is expected.")
    item = with_column_names(item)
    speaker = optional_text(item.get("role") or item.get("from"), "a role").strip().casefold()
    if speaker not in ROLES:
        problem = f"has the unknown role {speaker!r}" if speaker else "has no role"
        raise UserError(f"a message of {name} {problem}.", f"The roles are {', '.join(ROLES)}.")
    content = item.get("value") if item.get("content") is None else item["content"]
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    message: Message = {"role": ROLES[speaker], "content": _content(content)}
    message |= {field: item[field] for field in KEPT_FIELDS if item.get(field) is not None}
    if calls := _objects(calls, "a tool call"):
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return optional_text(content, "a message")
    for part in content:
        if isinstance(part, dict) and "text" not in part:
            raise UserError(
                f"a message has a part of type {part.get('type')!r}; only text can be trained on."
            )
    return "".join(optional_text(p["text"] if isinstance(p, dict) else p, "a message") for p in content)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value, name) or []
    items = [decoded(item, name) for item in (value if isinstance(value, list) else [value])]
    for item in items:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise UserError(f"{name} holds {item!r:.40} where a function with a name is expected.")
    return items


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = decoded(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": str(function["name"]), "arguments": arguments or {}},
    }


def _link_calls_to_results(messages: list[Message]) -> None:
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
