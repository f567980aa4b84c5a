"""Checks a conversation, and brings the layouts in which chat data comes into the one that templates expect."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Range = tuple[int, int]  # the start and end of some text

_DEFAULT_COLUMN = "messages"
_PAIR = ("prompt", "completion")
_EXTRAS = ("tools", "chat_template_kwargs")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class BadConversation(Exception):
    """A conversation cannot be used. The message continues a sentence that starts with the conversation's place."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    first_learned: int = 0  # the assistant's messages before this one are part of a prompt
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking


def chat_columns(column: str, present: Collection[Any]) -> list[str]:
    """Return those of the present columns that make up a conversation, or an empty list if it has no messages."""
    layouts = [(column,), ("conversations",), _PAIR] if column == _DEFAULT_COLUMN else [(column,)]
    for layout in layouts:
        if all(name in present for name in layout):
            return [*layout, *(name for name in _EXTRAS if name in present)]
    return []


def to_conversation(row: dict[str, Any]) -> Conversation:
    """Return the conversation in a row of plain values, which has the columns that `chat_columns` chose."""
    row = dict(row)
    tools, variables = (_decoded(row.pop(name, None) or None, name) for name in _EXTRAS)
    if not isinstance(tools, list | None) or not isinstance(variables, dict | None):
        raise BadConversation("must have a list under 'tools' and a dict under 'chat_template_kwargs', or null.")
    if len(row) == 1:
        ((name, value),) = row.items()
        prompt, rest = [], _messages(_decoded(value, name), name)
    else:
        prompt, rest = (
            _messages([{"role": role, "content": row[name]}] if isinstance(row[name], str) else row[name], name)
            for name, role in zip(_PAIR, ("user", "assistant"), strict=True)
        )
    tools = [_decoded(tool, "tools") for tool in tools] if tools else None
    return Conversation(prompt + rest, len(prompt), tools or None, variables or {})


def loses_calls(conversation: Conversation, text: str) -> bool:
    """Return whether the conversation calls a tool whose name is not in its text."""
    for message in conversation.messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and str(function.get("name", "")) not in text:
                return True
    return False


def _decoded(value: Any, name: str) -> Any:
    """Parse JSON text, which is how datasets often store objects whose shape varies. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadConversation(f"has the text {value[:40]!r} in {name!r}, where a list or a dict should be.") from None


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        found = "no messages" if not value else f"a {type(value).__name__}, not a list of messages,"
        raise BadConversation(f"has {found} in {name!r}.")
    return [
        # The copy gives each message an identity, by which it is found in the template's loops.
        dict(message) if _is_plain(message) else _message(_decoded(message, name), number)
        for number, message in enumerate(value)
    ]


def _is_plain(message: Any) -> bool:
    """Return whether this is a role and a text and nothing else, as most messages are."""
    return (
        type(message) is dict and len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str
    )


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadConversation(f"has {given!r:.40} as message {number}, where a dict should be.")
    # As in transformers, a null is a missing key, and reasoning goes under each name that templates read.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, number)
    if not isinstance(message.get("role"), str):
        raise BadConversation(
            f"has no role in message {number}, whose keys are {list(message)[:10]}. A message has 'role' and "
            "'content', or 'from' and 'value'."
        )
    content = message.get("content")
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if not isinstance(content, str | list) and not (content is None and (reasoning or message.get("tool_calls"))):
        found = "no content" if content is None else f"content of type {type(content).__name__}, not text,"
        raise BadConversation(f"has {found} in message {number}.")
    return message


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker, value = str(message.pop("from")), message.pop("value", None)
    if speaker.lower() not in _SHAREGPT_ROLES:
        known = ", ".join(_SHAREGPT_ROLES)
        raise BadConversation(f"has {speaker[:40]!r} as 'from' in message {number}, which is none of {known}.")
    if speaker == "function_call":
        calls = _decoded(value, "value")
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES[speaker.lower()], "content": value, **message}
