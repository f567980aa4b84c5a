"""Chooses the columns that hold a conversation, and makes one of a row's values."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rowfeed._text.chat.messages import (
    ROLES,
    BadConversation,
    Message,
    decoded,
    functions_called,
    is_learned,
    texts_of,
    to_messages,
)

_DEFAULT_COLUMN = "messages"
_WHOLE = (_DEFAULT_COLUMN, "conversations")  # these never hold a bare answer
_PAIR = ("prompt", "completion")
SYSTEM_COLUMNS = ("system", "system_prompt")
# By the version of a job's reading. Its tasks are cut by the size of the columns, so a begun job keeps its own.
_EXTRAS = {
    1: ("tools", "chat_template_kwargs"),
    2: ("tools", "chat_template_kwargs", "functions", "prompt", *SYSTEM_COLUMNS),
}
READING = max(_EXTRAS)
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value)["']\s*:)""", re.S)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    learned: tuple[int, ...] = ()  # the numbers of the assistant's messages that get labels


def chat_columns(column: str, present: Collection[Any], reading: int) -> list[str]:
    """Return those of the present columns that make up a conversation, or an empty list if it has no messages."""
    layouts = [(column,), ("conversations",), _PAIR] if column == _DEFAULT_COLUMN else [(column,)]
    for layout in layouts:
        if all(name in present for name in layout):
            return [*layout, *(name for name in _EXTRAS[reading] if name in present and name not in layout)]
    return []


def to_conversation(row: dict[str, Any]) -> Conversation:
    """Return the conversation in a row of plain values, which has the columns that `chat_columns` chose, in order."""
    prompt, rest = _pair(row) if "prompt" in row and "completion" in row else _prompt_and_rest(row)
    prompt = [*_system(row, prompt + rest), *prompt]
    messages, tools = prompt + rest, _tools(row)
    variables = decoded(row.get("chat_template_kwargs") or {}, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadConversation("must have a dict under 'chat_template_kwargs', or null.")
    if tools:
        _restore_integers(messages, tools)
    learned = tuple(
        number
        for number, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and (len(message) == 2 or is_learned(message, number))
    )
    return Conversation(messages, tools, variables, learned)


def check_last_speaker(conversation: Conversation) -> None:
    """Refuse a conversation that ends with what may be an answer, under a role that would not be learned."""
    if (role := conversation.messages[-1]["role"]) not in ROLES:
        raise BadConversation(
            f"ends with a message of the unknown role {role[:40]!r}, which would not be learned. Call it 'assistant', "
            "or pass loss='all' (--loss all)."
        )


def function_of(tool: Any) -> dict[str, Any]:
    """Return the name, description and parameters of a tool, with or without OpenAI's wrapper."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else {}


def parameters_of(tool: Any) -> dict[str, Any]:
    """Return the schema of each of a tool's parameters, by its name."""
    schema = function_of(tool).get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _pair(row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    prompt = _text_or_messages(row, "prompt", "user")
    if not (_is_text(row["prompt"]) and isinstance(answer := row["completion"], str)):
        return prompt, _text_or_messages(row, "completion", "assistant")
    # The answer to a question in plain text may itself be JSON, and even a conversation that was asked for.
    with suppress(BadConversation):
        if (rest := _text_or_messages(row, "completion", "assistant"))[0]["role"] == "assistant":
            return prompt, rest
    return prompt, [{"role": "assistant", "content": answer}]


def _prompt_and_rest(row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Return the messages of the column `prompt` if the chosen column goes on from them, and that column's."""
    name, given = next(iter(row)), row.get("prompt")
    if name == "prompt" or not given or not isinstance(given, str | list):
        return [], to_messages(row[name], name)
    rest = to_messages(row[name], name) if name in _WHOLE else _text_or_messages(row, name, "assistant")
    # Many datasets have a whole conversation in their column, and its first question once more beside it.
    roles = [message["role"] for message in rest if message["role"] != "system"]
    if _is_text(given) and "user" in roles:
        return [], rest
    prompt = _text_or_messages(row, "prompt", "user")
    last = prompt[-1]
    is_repeated = any(each["role"] == last["role"] and texts_of(each) == texts_of(last) for each in rest)
    return [] if is_repeated or roles[:1] == [last["role"]] == ["user"] else prompt, rest


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value)


def _text_or_messages(row: dict[str, Any], name: str, role: str) -> list[Message]:
    if _is_text(value := row[name]):
        return [{"role": role, "content": value}]
    return to_messages([value] if isinstance(value, dict) else value, name)


def _system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Return the message that the row's column for a system prompt adds, if any."""
    name = next((name for name in SYSTEM_COLUMNS if row.get(name)), None)
    if name is None:
        return []
    (system,) = to_messages([{"role": "system", "content": row[name]}], name)
    text = "".join(texts_of(system)).strip()
    if messages[0]["role"] not in ("system", "developer"):
        return [system] if text else []
    if text not in "".join(texts_of(messages[0])):
        raise BadConversation(f"has a system message, and another one in the column {name!r}. Remove one of them.")
    return []


def _tools(row: dict[str, Any]) -> list[Any] | None:
    name = "tools" if row.get("tools") else "functions"
    given = decoded(row.get(name) or None, name)
    if not given:
        return None
    tools = [decoded(tool, name) for tool in (given if isinstance(given, list) else [given])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadConversation(f"must have a list of tools' schemas under {name!r}, or null.")
    for function in map(function_of, tools):
        if isinstance(function.get("parameters"), str):
            function["parameters"] = decoded(function["parameters"] or "{}", name)
    return tools if name == "tools" else [{"type": "function", "function": function_of(tool)} for tool in tools]


def _restore_integers(messages: list[Message], tools: list[Any]) -> None:
    """A table stores 3 as 3.0 if another row has a fraction or a null under that name. The tool's schema tells."""
    for function in (function for message in messages for function in functions_called(message)):
        for key, value in function["arguments"].items():
            if isinstance(value, float) and value.is_integer():
                called = (tool for tool in tools if function_of(tool).get("name") == function["name"])
                schema = parameters_of(next(called, None)).get(key)
                if isinstance(schema, dict) and schema.get("type") == "integer":
                    function["arguments"][key] = int(value)
