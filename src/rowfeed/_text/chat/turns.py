"""Finds the text that the assistant wrote in a rendered conversation.

A template with {% generation %} says so itself, but most have none. Searching their text for markers fails
when a message repeats them, and rendering ever longer beginnings fails when a template rewrites earlier turns,
as those of reasoning models do. Instead, the renderer notes what the template's loop wrote while it was at each
message. That is the assistant's turn, between a header and a trailer that the model never generates. Those two
are learned from short trial conversations, which also show that the turn holds no one else's words.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from os.path import commonprefix
from typing import Any, NamedTuple

from rowfeed._text.chat.forms import FittedTemplate, call_id, tool_call
from rowfeed._text.chat.messages import BadConversation, Message, Range
from rowfeed._text.chat.rows import Conversation
from rowfeed._text.chat.template import Rendered

# Words for the trials, which no template holds.
_OTHERS, _PREVIOUS, _ANSWER, _THOUGHT = "Qxothersq", "Zxpreviousz", "Jxanswerj", "Kxthoughtk"
_SPEAKERS = ("user", "assistant", "system", "developer")  # any other role is a tool's
_UNFINISHED_MARKER = re.compile(r"[<\[][^>\]\s]*$|\w+$")


class UnclearTurns(BadConversation):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"has turns that cannot be told apart in this chat template: {reason}. Pass template= (--template) with "
            "{% generation %} and {% endgeneration %} around the assistant's text, or loss='all' (--loss all)."
        )


class _Frame(NamedTuple):
    """What a template writes around an answer. Each list has the longest first."""

    headers: list[str]
    trailers: list[str]
    ends_itself: bool  # if not, the special token that opens the next turn is what ends this one


class TurnFinder:
    def __init__(self, template: FittedTemplate, special_tokens: Iterable[str]) -> None:
        self._template = template
        tokens = sorted(filter(str.strip, special_tokens), key=len, reverse=True)
        self._next_token = re.compile(rf"\s*({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._frame = lru_cache(256)(self._learn_frame)

    def assistant_text(self, conversation: Conversation, rendered: Rendered) -> list[Range]:
        """Return, for each of the assistant's turns that is learned, its text and the token that ends it."""
        if not self._template.has_generation_tags:
            return [self._answer(conversation, rendered, number) for number in conversation.learned]
        if (blocks := rendered.generated) is None:
            raise UnclearTurns("it has {% generation %} inside a macro, where the text's place is not known")
        turns = [number for number, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        for number, following in zip_longest(turns, turns[1:]):
            if number not in conversation.learned:
                # The token that ends a turn may be written with the next speaker's message.
                start = _turn(rendered, number)[0]
                stop = len(rendered.text) if following is None else _turn(rendered, following)[0]
                blocks = [block for block in blocks if not start <= block[0] < stop]
        return blocks

    def _answer(self, conversation: Conversation, rendered: Rendered, number: int) -> Range:
        messages, text = conversation.messages, rendered.text
        if "tool_responses" in messages[number]:
            raise UnclearTurns(f"message {number} holds tools' responses as well as the assistant's text")
        variables = json.dumps(conversation.variables) if conversation.variables else "{}"
        frame = self._frame(messages[number - 1]["role"] if number else None, variables)
        # A tool's response may be written inside this turn. The trial shows that, even if no answer follows it.
        if number + 1 < len(messages) and (following := messages[number + 1]["role"]) not in _SPEAKERS:
            self._frame(following, variables)
        start, stop = _turn(rendered, number)
        header = next((header for header in frame.headers if text.startswith(header, start, stop)), None)
        if header is None:
            raise UnclearTurns(f"message {number} starts with {text[start:stop][:40]!r}, not {frame.headers[-1]!r}")
        start += len(header)
        if not frame.ends_itself and (token := self._next_token.match(text, stop)):
            return start, token.end()
        return start, stop - next((len(each) for each in frame.trailers if text.endswith(each, start, stop)), 0)

    def _learn_frame(self, previous: str | None, variables_json: str) -> _Frame:
        """Try an answer that follows a message of this role, both as the last turn and as an earlier one."""
        variables, before = json.loads(variables_json), _lead_in(previous)
        answered = [*before, _message("assistant", _ANSWER)]
        continued = [*answered, _message("user", _OTHERS), _message("assistant", _OTHERS)]

        def render(messages: list[Message], prompt: bool = False) -> Rendered:
            try:
                return self._template.render(Conversation(messages, variables=variables), prompt)
            except BadConversation as error:
                raise UnclearTurns(f"a trial conversation {str(error).partition('. Repair')[0]}") from None

        # After another answer, or at the very start, no model is prompted. The header is then all before the text.
        prompt = None
        if previous not in (None, "assistant") and (prompted := render(before, True).text) != render(before).text:
            prompt = prompted.rpartition(_PREVIOUS)[2]
        headers, endings = set[str](), list[str]()
        for rendered in (render(answered), render(continued)):
            text, (start, stop) = rendered.text, _turn(rendered, len(before))
            opening, found, ending = text[start:stop].partition(_ANSWER)
            if not found or text.count(_ANSWER) > 1:
                raise UnclearTurns("it does not write an answer once, as it is, while its loop is at that message")
            if _OTHERS in opening + ending or _PREVIOUS in opening + ending:
                raise UnclearTurns("it writes other messages inside the assistant's turn")
            gap = text[:start].rpartition(_PREVIOUS)[2]
            if previous == "user" and not (gap + opening).strip():
                raise UnclearTurns("it writes nothing but white space between a question and its answer")
            headers |= _headers(gap, opening, prompt)
            endings.append(ending)
        # A turn that starts with reasoning may share less of the prompt. Not every template takes reasoning.
        with suppress(UnclearTurns):
            reasoned = render([*before, _message("assistant", _ANSWER, reasoning_content=_THOUGHT, thinking=_THOUGHT)])
            opening, found, _ = reasoned.text[slice(*_turn(reasoned, len(before)))].partition(_THOUGHT)
            headers |= _headers(gap, opening, prompt) if found and _ANSWER not in opening else set()
        if previous and previous not in _SPEAKERS:
            start, stop = _turn(rendered, len(before) - 2)
            if _PREVIOUS in text[start:stop]:
                raise UnclearTurns("it writes a tool's response inside the assistant's turn")
        trailers = {self._trailer(ending, endings[0]) for ending in endings}
        return _Frame(_longest_first(headers), _longest_first(trailers), bool(endings[0].strip()))

    def _trailer(self, ending: str, last_ending: str) -> str:
        """Return what follows the end of a turn, of all that the template writes after the answer."""
        for end in (self._template.special_tokens.get("eos_token"), last_ending.rstrip(), ending.rstrip()):
            if end and end in ending:
                return ending.partition(end)[2]
        return ""


def _turn(rendered: Rendered, number: int) -> Range:
    ranges = rendered.by_message.get(number, [])
    if len(ranges) > 1:
        # A loop that only counts or checks the messages may write white space.
        ranges = [(start, stop) for start, stop in ranges if not rendered.text[start:stop].isspace()]
    if len(ranges) != 1:
        raise UnclearTurns(f"{'more than one' if ranges else 'no'} loop over the messages writes message {number}")
    return ranges[0]


def _headers(gap: str, opening: str, prompt: str | None) -> set[str]:
    """Return the beginnings of a turn that a model is given, and so does not generate.

    `gap` lies between the previous message's text and the turn, `opening` between there and the answer, and
    `prompt` is what follows the previous message's text when the model is asked to answer.
    """
    if prompt is None or not prompt.startswith(gap):
        # A last space belongs to the answer's first word.
        return {opening.rstrip(" ")}
    given = prompt.removeprefix(gap)
    shared = commonprefix([given, opening])  # noqa: RUF071
    if shared not in (given, opening):
        shared = _UNFINISHED_MARKER.sub("", shared)
    return {given, opening.rstrip(" ") if given.strip() and not shared.strip() else shared}


def _lead_in(previous: str | None) -> list[Message]:
    """Return the shortest usual conversation that ends with a message of this role."""
    if previous is None:
        return []
    last = _message(previous, _PREVIOUS)
    if previous == "assistant":
        return [_message("user", _OTHERS), last]
    if previous in _SPEAKERS:
        return [last]
    call = _message("assistant", "", tool_calls=[tool_call(0, "f", {"a": "b"})])
    return [_message("user", _OTHERS), call, {**last, "name": "f", "tool_call_id": call_id(0)}]


def _message(role: str, content: str, **others: Any) -> Message:
    return {"role": role, "content": content, **others}


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(texts, key=len, reverse=True)
