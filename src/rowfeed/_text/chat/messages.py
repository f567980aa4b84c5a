"""Checks a list of messages, and brings the ways in which people store them into the one of transformers."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

Message = dict[str, Any]
Range = tuple[int, int]  # the start and end of some text

_CALLERS = ("function_call", "tool_call")  # ShareGPT's speakers whose text is a call
ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", *_CALLERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response"], "tool"),
    **{role: role for role in ("system", "developer", "ipython", "environment")},
}
_PLAIN_ROLES = ("user", "assistant", "system")
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SWITCH_KEYS = ("train", "training", "loss")  # other trainers' ways to give an answer a weight of 0
_TEXT_TYPES = ("text", "input_text", "output_text")


class BadConversation(Exception):
    """A conversation cannot be used. The message continues a sentence that starts with the conversation's place."""


class _ParsedArguments(dict[str, Any]):
    """A call's arguments that were stored as JSON. A few templates want that text back."""

    _text: str  # templates cannot see a name with an underscore, so it hides no argument


def arguments_as_json(arguments: dict[str, Any]) -> str:
    return getattr(arguments, "_text", None) or json.dumps(arguments, ensure_ascii=False, default=str)


def decoded(value: Any, name: str) -> Any:
    """Parse JSON text, which is how datasets often store objects whose shape varies. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadConversation(f"has the text {value[:40]!r} in {name!r}, where a list or a dict should be.") from None


def to_messages(value: Any, name: str) -> list[Message]:
    """Return the messages in a value of the column `name`."""
    value = decoded(value, name)
    if not isinstance(value, list) or not value:
        found = "no messages" if not value else f"a {type(value).__name__}, not a list of messages,"
        raise BadConversation(f"has {found} in {name!r}.")
    return [
        # The copy gives each message an identity, by which it is found in the template's loops.
        dict(message) if _is_plain(message) else _message(decoded(message, name), number)
        for number, message in enumerate(value)
    ]


def is_learned(answer: Message, number: int) -> bool:
    """Return whether the data asks for this answer to be learned."""
    weight = answer.get("weight", 1)
    if weight not in (0, 1):
        raise BadConversation(f"has the weight {weight!r:.40} in message {number}, but labels can only say 0 or 1.")
    return bool(weight) and not any(answer.get(key) is False for key in _SWITCH_KEYS)


def is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if is_text(part)]


def functions_called(message: Message) -> Iterator[dict[str, Any]]:
    return (call["function"] for call in message.get("tool_calls", ()))


def _is_plain(message: Any) -> bool:
    """Return whether this is a usual role and a text and nothing else, as most messages are."""
    return (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and message.get("role") in _PLAIN_ROLES
    )


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadConversation(f"has {given!r:.40} as message {number}, where a dict should be.")
    # As in transformers, a null is a missing key, and reasoning goes under each name that templates read.
    message = {key: value for key, value in given.items() if value is not None}
    speaker = _speaker(message, number)
    role = ROLES.get(speaker, speaker)
    content = next((message.pop(key) for key in _CONTENT_KEYS if key in message), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker in _CALLERS and not calls:
        calls, content = content, None
    if calls := decoded(calls, "tool_calls"):
        message["tool_calls"] = [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    reasoning = [message[key] for key in _REASONING_KEYS if key in message]
    if isinstance(content, list):
        parts = [_part(part, number) for part in content]
        reasoning += [part["thinking"] for part in parts if _is_thought(part)]
        content = [part for part in parts if not _is_thought(part)] or ""
    if reasoning:
        thought = next(filter(None, reasoning), reasoning[0])
        message = {"thinking": thought, **message, "reasoning_content": thought}
    if not isinstance(content, str | list) and not (content is None and (reasoning or calls)):
        found = "no content" if content is None else f"content of type {type(content).__name__}, not text,"
        raise BadConversation(f"has {found} in message {number}.")
    return {"role": role, "content": content or "", **message}


def _speaker(message: Message, number: int) -> str:
    """Take the role out of a message. A role of the user's own stays as it is spelt."""
    key = "role" if "role" in message else "from"
    if not isinstance(message.get(key), str) or not message[key].strip():
        raise BadConversation(
            f"has no role in message {number}, whose keys are {list(message)[:10]}. A message has 'role' and "
            "'content', or 'from' and 'value'."
        )
    speaker: str = message.pop(key)
    if (usual := speaker.strip().lower()) in ROLES:
        return usual
    if key == "from" or get_close_matches(usual, _PLAIN_ROLES, cutoff=0.85):
        raise BadConversation(
            f"has {speaker[:40]!r} as {key!r} in message {number}, which is none of {', '.join(ROLES)}."
        )
    return speaker


def _are_parts(content: Any) -> bool:
    """Tell a tool's result in parts from one that is a list of its own."""
    kinds = (*_TEXT_TYPES, "image", "image_url")
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _part(given: Any, number: int) -> dict[str, Any]:
    part = {"text": given} if isinstance(given, str) else given
    if isinstance(part, dict):
        part = {key: value for key, value in part.items() if value is not None}
        if part.get("type", "text") not in _TEXT_TYPES:
            return part
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise BadConversation(f"has {given!r:.60} in the content of message {number}, where a part with text should be.")


def _is_thought(part: dict[str, Any]) -> bool:
    return part["type"] == "thinking" and isinstance(part.get("thinking"), str)


def _call(given: Any, number: int) -> dict[str, Any]:
    call = decoded(given, "tool_calls")
    if isinstance(call, dict) and not call.get("function"):
        call = {"function": call, **({"id": call["id"]} if "id" in call else {})}
    function = decoded(call["function"], "tool_calls") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversation(f"has a call with no name in message {number}: {given!r:.60}.")
    arguments: Any = next((function[key] for key in ("arguments", "args", "parameters") if function.get(key)), {})
    if not isinstance(arguments, dict):
        arguments = _parse_arguments(str(arguments), number)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _parse_arguments(text: str, number: int) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, str):  # encoded twice
        return _parse_arguments(value, number)
    if not isinstance(value, dict):
        raise BadConversation(f"has a call in message {number} whose arguments are no JSON object: {text!r:.60}.")
    arguments = _ParsedArguments(value)
    arguments._text = text
    return arguments
