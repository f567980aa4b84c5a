"""Gives a template each message in a form that it takes.

Some templates want content as text and some as a list of parts, and likewise a call's arguments as a dict or as JSON.
Given the other form, few complain: they write nothing, or Python's repr. Trial conversations show which they want.
"""

import json
from dataclasses import replace
from functools import cache
from typing import Any

from rowfeed._runtime.caching import cached_property
from rowfeed._text.chat.messages import BadConversation, Message, arguments_as_json, is_text, texts_of
from rowfeed._text.chat.rows import Conversation
from rowfeed._text.chat.template import ChatTemplate, Rendered

_WORD = "Wxwordw"  # no template holds it
_TRIED_ROLES = ("system", "user", "assistant", "tool")


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine characters


def tool_call(number: int, name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "id": call_id(number), "function": {"name": name, "arguments": arguments}}


class FittedTemplate(ChatTemplate):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._takes_parts = cache(self._try_parts)
        answered = [{"role": role, "content": _WORD} for role in ("user", "assistant")]
        in_parts = [_in_parts(message) for message in answered]
        self._needs_parts = self._trial(answered).count(_WORD) < 2 <= self._trial(in_parts).count(_WORD)

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendered:
        fitted = list(map(self._fitted, conversation.messages))
        if fitted != conversation.messages:
            conversation = replace(conversation, messages=fitted)
        return super().render(conversation, add_generation_prompt)

    def _fitted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self.names_developer:
            message = {**message, "role": "system"}
        role, content = message["role"], message["content"]
        is_text_in_parts = isinstance(content, list) and all(map(is_text, content))
        if self._needs_parts:
            message = _in_parts(message)
        elif is_text_in_parts and not self._takes_parts(role if role in _TRIED_ROLES else "system"):
            message = {**message, "content": "".join(texts_of(message))}
        if "tool_calls" in message and self._needs_json:
            message = {**message, "tool_calls": list(map(_with_json, message["tool_calls"]))}
        return message

    def _try_parts(self, role: str) -> bool:
        """Return whether a message of this role is written in parts as it is as text, but for white space."""
        messages = [{"role": each, "content": _WORD} for each in ("system", "user", "assistant")]
        if role != "system":
            messages = _exchange("{}" if self._needs_json else {}) if role == "tool" else messages[1:]
        in_parts = [_in_parts(message) if message["role"] == role else message for message in messages]
        as_text = self._trial(messages).split()
        return bool(as_text) and "".join(as_text) == "".join(self._trial(in_parts).split())

    @cached_property
    def _needs_json(self) -> bool:
        arguments = {"a": _WORD}
        as_dict, as_json = (self._trial(_exchange(each)[:2]) for each in (arguments, json.dumps(arguments)))
        return json.dumps(arguments) in as_json and (_WORD not in as_dict or repr(arguments) in as_dict)

    def _trial(self, messages: list[Message]) -> str:
        try:
            return super().render(Conversation(messages)).text
        except BadConversation:
            return ""


def _exchange(arguments: Any) -> list[Message]:
    return [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [tool_call(0, "f", arguments)]},
        {"role": "tool", "content": _WORD, "name": "f", "tool_call_id": call_id(0)},
    ]


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_json(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": arguments_as_json(function["arguments"])}}
