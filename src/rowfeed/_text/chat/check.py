"""Checks that a template wrote all of a conversation, and ended each learned answer with a learned stop token.

Templates trim, escape and reformat, so a text counts as written if its words are there, in order. But a text that was
left out may be there by chance, as a call's arguments often are in the question. So a stand-in is checked too, with
the same roles and a word of its own for each text. Most conversations share their stand-in with many others.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rowfeed._text.chat.forms import FittedTemplate, call_id, tool_call
from rowfeed._text.chat.messages import BadConversation, Message, Range, functions_called, is_text, texts_of
from rowfeed._text.chat.rows import Conversation, function_of, parameters_of
from rowfeed._text.chat.template import Rendered
from rowfeed._text.chat.turns import TurnFinder

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# Templates read tags and switches in a message, and write them in a way of their own.
_MARKUP = re.compile(rf"{_TAG}|/(no_?)?think\b")
_UP_TO_LAST_TAG = re.compile(rf".*({_TAG})", re.S)
_LAST_TAG = re.compile(rf"({_TAG})\Z")
_WORD = re.compile(r"\w+|[^\s\x00-\x7f]")
_STAND_IN_WORD = re.compile(r"Qx(\d+)[a-z]\d*xq")
_to_json = json.JSONEncoder(ensure_ascii=False).encode

# What a stand-in keeps of a message: its role, whether it has text and reasoning, and its number of calls.
_Shape = tuple[str, bool, bool, int]


class OutputCheck:
    def __init__(self, template: FittedTemplate, turns: TurnFinder | None, special_tokens: list[str]) -> None:
        """Without `turns`, every token is learned, and nothing is asked of how an answer ends."""
        self._template, self._turns = template, turns
        self._special_tokens = tuple(filter(str.strip, special_tokens))
        self._stand_in_fault = lru_cache(4096)(self._try_stand_in)

    def fault(self, conversation: Conversation, rendered: Rendered) -> str | None:
        """Return what the template does wrong, as the rest of a sentence about it, or None."""
        if dropped := self._dropped(conversation, rendered):
            return f"leaves out {dropped}"
        shapes = tuple(map(_shape, conversation.messages))
        variables = json.dumps(conversation.variables) if conversation.variables else "{}"
        return self._stand_in_fault(shapes, conversation.learned, bool(conversation.tools), variables)

    def _try_stand_in(
        self, shapes: tuple[_Shape, ...], learned: tuple[int, ...], has_tools: bool, variables: str
    ) -> str | None:
        messages = _stand_in_messages(shapes)
        stand_in = Conversation(messages, [_STAND_IN_TOOL] if has_tools else None, json.loads(variables), learned)
        try:
            rendered = self._template.render(stand_in)
            if dropped := self._dropped(stand_in, rendered):
                return f"leaves out {dropped}"
            number = self._unended(stand_in, rendered)
        except BadConversation:
            return None  # the template needs something that only the real conversation has
        return None if number is None else f"does not end message {number} with a stop token that is learned"

    def _dropped(self, conversation: Conversation, rendered: Rendered) -> str | None:
        """Return the first thing that is not in the text."""
        text, messages = rendered.text, conversation.messages
        last_answer = conversation.learned[-1] if conversation.learned else None
        for tool in conversation.tools or ():
            if not all(_is_in(piece, text, 0) for piece in _schema_texts(tool)):
                name = function_of(tool).get("name")
                return "the tools' schemas" if tool is _STAND_IN_TOOL else f"the schema of the tool {name!r:.60}"
        place = 0
        for number, message in enumerate(messages):
            role, content = message["role"], message["content"]
            # Other messages may be moved, as a system prompt is into a question.
            start = _start_of(rendered, number) if role == "assistant" else 0
            # Most texts are written as they are. The last answer is the nearest place that is known.
            if len(message) == 2 and isinstance(content, str) and text.find(content.strip(), start or place) >= 0:
                place = start or place
                continue
            for function in functions_called(message):
                if not all(_is_in(piece, text, start) for piece in (function["name"], *_leaves(function["arguments"]))):
                    return f"the tool call in message {number}"
            what = _unwritten(message, text, start, with_reasoning=number == last_answer)
            if what and not self._is_earlier_reasoning(conversation, number, what, last_answer):
                return f"the {what} of message {number}, whose role is {role!r:.40}"
            if isinstance(content, list) and (kind := self._unwritten_part(conversation, number, text)):
                return f"the part of type {kind!r:.40} in message {number}"
        return None

    def _is_earlier_reasoning(self, conversation: Conversation, number: int, what: str, last: int | None) -> bool:
        """Return whether this may be reasoning, and the template leaves it out only once the conversation goes on.

        Some models reason in the text that comes with a call.
        """
        messages = conversation.messages[: number + 1]
        answer = messages[-1]
        if answer["role"] != "assistant" or len(messages) == len(conversation.messages):
            return False
        if what == "text" and "tool_calls" not in answer:
            return False
        rendered = self._template.render(replace(conversation, messages=messages))
        return not _unwritten(answer, rendered.text, _start_of(rendered, number), with_reasoning=number == last)

    def _unwritten_part(self, conversation: Conversation, number: int, text: str) -> Any:
        """Return the type of a part, such as an image, that changes nothing or is written as a Python value."""
        messages, parts = list(conversation.messages), conversation.messages[number]["content"]
        for part in (part for part in parts if not is_text(part)):
            messages[number] = {**messages[number], "content": [each for each in parts if each is not part] or ""}
            is_raw = repr(part) in text or json.dumps(part, ensure_ascii=False, default=str) in text
            if is_raw or self._template.render(replace(conversation, messages=messages)).text == text:
                return part["type"]
        return None

    def _unended(self, stand_in: Conversation, rendered: Rendered) -> int | None:
        """Return the number of the first learned answer that a model would not learn to end."""
        if self._turns is None:
            return None
        text, messages = rendered.text, stand_in.messages
        ranges = self._turns.assistant_text(stand_in, rendered)
        words = [(int(word[1]), word.span()) for word in _STAND_IN_WORD.finditer(text)]
        for number in stand_in.learned:
            # A call ends with a tag in any case. It is a stop token only where a plain answer gets one too.
            if number + 1 == len(messages) and "tool_calls" in messages[number] and self._never_ends_last_answer():
                return number
            if ends := [stop for owner, (_, stop) in words if owner == number]:
                owner, following = next(((n, at) for n, (at, _) in words if at >= ends[-1]), (None, len(text)))
                # A template may join an answer to the next one.
                is_joined = owner in stand_in.learned
                if not is_joined and not self._ends_with_stop(text, ranges, (ends[-1], following)):
                    return number
        return None

    def _never_ends_last_answer(self) -> bool:
        return bool(self._stand_in_fault((("user", True, False, 0), ("assistant", True, False, 0)), (1,), False, "{}"))

    def _ends_with_stop(self, text: str, ranges: list[Range], gap: Range) -> bool:
        """Return whether what is learned of the text between two messages ends with a special token or a tag."""
        stops = [stop for start, stop in ranges if start < gap[1] and gap[0] < stop <= gap[1]]
        endings = (text[gap[0] : stop].rstrip() for stop in stops)
        return any(ending.endswith(self._special_tokens) or _LAST_TAG.search(ending) for ending in endings)


def _start_of(rendered: Rendered, number: int) -> int:
    return min(rendered.by_message.get(number, [(0, 0)]))[0]


def _unwritten(message: Message, text: str, start: int, with_reasoning: bool) -> str | None:
    """Return which of a message's text and reasoning is not in the text."""
    for content in texts_of(message):
        if not _is_in(content, text, start):
            # Reasoning may be part of an answer's text, up to a tag such as </think>.
            thought = _UP_TO_LAST_TAG.match(content) if message["role"] == "assistant" else None
            if not thought or not _is_in(content[thought.end() :], text, start):
                return "text"
            if with_reasoning:
                return "reasoning"
    if with_reasoning and not all(_is_in(each, text, start) for each in _leaves(message.get("reasoning_content"))):
        return "reasoning"
    return None


def _is_in(piece: str, text: str, start: int) -> bool:
    """Return whether the text has the piece's words after `start`, in order, in any case and perhaps escaped."""
    if text.find(piece.strip(), start) >= 0 or text.find(_to_json(piece)[1:-1], start) >= 0:
        return True
    text, words = text[start:].casefold(), _WORD.findall(_MARKUP.sub(" ", piece))
    return _has_in_order(text, words) or _has_in_order(text, [json.dumps(word)[1:-1] for word in words])


def _has_in_order(text: str, words: list[str]) -> bool:
    place = 0
    for word in map(str.casefold, words):
        if (place := text.find(word, place)) < 0:
            return False
        place += len(word)
    return True


def _leaves(value: Any) -> Iterator[str]:
    """Yield the keys, texts and numbers in a value. Templates spell null and bools in many ways."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not isinstance(value, bool | None):
        yield str(value)


def _schema_texts(tool: Any) -> list[str]:
    """Return the names and descriptions of a tool and its parameters. The rest of a schema has no fixed spelling."""
    function = function_of(tool)
    texts = [function.get("name"), function.get("description")]
    for name, schema in parameters_of(tool).items():
        if isinstance(schema, dict):
            texts += name, schema.get("description")
    return [text for text in texts if isinstance(text, str)]


_STAND_IN_TOOL = {
    "type": "function",
    "function": {
        "name": "Txtoolt",
        "description": "Dxdescriptiond",
        "parameters": {
            "type": "object",
            "properties": {"Pxparameterp": {"type": "string", "description": "Mxmeaningm"}},
            "required": ["Pxparameterp"],
        },
    },
}


def _shape(message: Message) -> _Shape:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(texts_of(message))
    return (
        message["role"],
        bool(text.strip()),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls", ())),
    )


def _stand_in_messages(shapes: tuple[_Shape, ...]) -> list[Message]:
    """Return messages of these shapes. Each word holds the number of its message."""
    messages, calls, responses = [], 0, 0
    for number, (role, has_text, has_reasoning, count) in enumerate(shapes):
        message: Message = {"role": role, "content": f"Qx{number}txq" if has_text else ""}
        if has_reasoning:
            message |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], f"Qx{number}rxq")
        if count:
            responses, calls = calls, calls + count
            message["tool_calls"] = [
                tool_call(call, f"Fx{call}xf", {"a": f"Qx{number}a{call}xq"}) for call in range(responses, calls)
            ]
        if role == "tool":
            message |= {"name": "f", "tool_call_id": call_id(responses)}
            responses += 1
        messages.append(message)
    return messages
