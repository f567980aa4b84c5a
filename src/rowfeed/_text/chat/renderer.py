"""Turns a row into the text that is tokenized, with the ranges of it that are learned."""

from datetime import date
from typing import Any, NamedTuple

from rowfeed._text.chat.check import OutputCheck
from rowfeed._text.chat.forms import FittedTemplate
from rowfeed._text.chat.labels import in_bytes
from rowfeed._text.chat.messages import BadConversation, Range
from rowfeed._text.chat.rows import check_last_speaker, to_conversation
from rowfeed._text.chat.sources import TemplateSource
from rowfeed._text.chat.turns import TurnFinder


class ChatText(NamedTuple):
    data: bytes
    learned: list[Range]  # of the bytes; empty where every token is learned
    fault: str | None  # what the template did wrong, as the rest of a sentence about it


class ChatRenderer:
    def __init__(self, source: TemplateSource, special_tokens: list[str], learns_all: bool, today: date) -> None:
        self._source, ends = source, [*special_tokens, *source.special_tokens.values()]
        self._templates: dict[str, tuple[FittedTemplate, TurnFinder | None, OutputCheck]] = {}
        for text in {source.default, source.with_tools}:
            template = FittedTemplate(text, source.special_tokens, today)
            turns = None if learns_all else TurnFinder(template, ends)
            self._templates[text] = template, turns, OutputCheck(template, turns, ends)

    def render(self, row: dict[str, Any]) -> ChatText:
        conversation, source = to_conversation(row), self._source
        template, turns, check = self._templates[source.with_tools if conversation.tools else source.default]
        rendered, ranges = template.render(conversation), []
        if turns:
            check_last_speaker(conversation)
            ranges = turns.assistant_text(conversation, rendered)
        try:
            text = rendered.text
            return ChatText(text.encode(), in_bytes(text, ranges), check.fault(conversation, rendered))
        except UnicodeEncodeError:
            raise BadConversation("is not valid UTF-8. Repair it, or give the file's encoding (--encoding).") from None
