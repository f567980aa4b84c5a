"""Renders a chat template as transformers does, in Jinja's sandbox, and notes which text came from where."""

import json
from collections.abc import Mapping
from datetime import date
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from rowfeed._errors import printable
from rowfeed._text.chat.messages import BadConversation, Message, Range
from rowfeed._text.chat.rows import Conversation

try:
    import jinja2
    import jinja2.ext
    import jinja2.sandbox
    import jinja2.visitor
    from jinja2 import nodes
except ImportError as missing:
    raise ImportError("tokenize_chat needs jinja2. Install it with: pip install 'rowfeed[chat]'") from missing

# The nodes that are added to a template use these names, which no template has a reason to.
_TRACE, _NOTE_ITEM, _NOTE_GENERATED = "\u2118trace", "note item", "note generated"


class Rendered(NamedTuple):
    text: str
    # By a message's number: the text that each loop wrote while it was at that message, where it wrote any.
    by_message: dict[int, list[Range]]
    generated: list[Range] | None  # the text of the {% generation %} blocks; None if one could not be located


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], today: date) -> None:
        self.special_tokens = special_tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters |= {"tojson": _to_json, _NOTE_ITEM: _note_item, _NOTE_GENERATED: _note_generated}
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: today.strftime(form)}
        try:
            tree = environment.parse(source)
            blocks = tree.find_all(nodes.FilterBlock)
            self.has_generation_tags = any(block.filter.name == _NOTE_GENERATED for block in blocks)
            self.names_developer = any(constant.value == "developer" for constant in tree.find_all(nodes.Const))
            self._template = environment.from_string(_LoopTracer().visit(tree).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"The chat template is not valid Jinja at line {error.lineno}: {printable(str(error.message))} "
                "Check template= (--template)."
            ) from None
        self._globals = {**environment.globals, **special_tokens, "documents": None}

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendered:
        trace = _Trace()
        variables = {
            **self._globals,
            **conversation.variables,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
            _TRACE: trace,
        }
        try:
            # `generate` would copy the globals anew, which takes as long as rendering a short conversation.
            trace.pieces.extend(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except Exception as error:
            reason = printable(str(error) if type(error) is jinja2.TemplateError else repr(error))[:500].rstrip(".")
            raise BadConversation(
                f"is refused by the chat template: {reason}. Repair it, or give another template= (--template)."
            ) from None
        return trace.rendered(conversation)


class _Trace:
    """What a template has written so far. Positions are counted in pieces until the end."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.items: list[tuple[int, Any, int]] = []  # a loop's number, its item, and the position
        self.generated: list[tuple[int, str]] = []

    def rendered(self, conversation: Conversation) -> Rendered:
        text, offsets = "".join(self.pieces), [0, *accumulate(map(len, self.pieces))]
        written: list[tuple[Any, Range]] = []
        current: dict[int, tuple[Any, int]] = {}  # by loop
        for loop, item, position in self.items:
            previous, start = current.get(loop, (None, 0))
            if previous is not None and offsets[position] > start:
                written.append((previous, (start, offsets[position])))
            current[loop] = item, offsets[position]
        generated = [(offsets[position], offsets[position] + len(body)) for position, body in self.generated]
        # Inside a macro, text is written later than it is made.
        is_located = all(text.startswith(body, offsets[position]) for position, body in self.generated)
        return Rendered(text, _by_message(written, conversation.messages), generated if is_located else None)


def _by_message(written: list[tuple[Any, Range]], messages: list[Message]) -> dict[int, list[Range]]:
    numbers = {id(message): number for number, message in enumerate(messages)}
    found: dict[int, list[Range]] = {}
    for item, place in written:
        if id(item) in numbers:
            found.setdefault(numbers[id(item)], []).append(place)
    if len(found) < len(messages):
        # Some templates loop over copies of the messages. If there is one for each answer, their order tells.
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        copies = [place for item, place in written if isinstance(item, dict) and item.get("role") == "assistant"]
        if len(copies) == len(answers) and found.keys().isdisjoint(answers):
            found |= {number: [place] for number, place in zip(answers, copies, strict=True)}
    return found


def _note_item(item: Any, trace: _Trace, loop: int) -> None:
    trace.items.append((loop, item, len(trace.pieces)))


def _note_generated(body: str, trace: _Trace) -> str:
    trace.generated.append((len(trace.pieces), body))
    return body


def _filter(name: str, value: nodes.Expr | None, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, [nodes.Name(_TRACE, "load"), *arguments], [], None, None)


class _GenerationTag(jinja2.ext.Extension):
    """Parses {% generation %}, with which a template says itself what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, _filter(_NOTE_GENERATED, None)).set_lineno(line)


class _LoopTracer(jinja2.visitor.NodeTransformer):
    """Makes every loop note each item that it comes to, and its own end. The text stays the same."""

    def __init__(self) -> None:
        self._loops = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        self._loops += 1

        def note(item: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(_filter(_NOTE_ITEM, item, nodes.Const(self._loops))).set_lineno(loop.lineno)

        place, target = 0, loop.target
        # A loop over range(...) names its message with {% set message = messages[i] %}.
        if isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load"):
            for number, statement in enumerate(loop.body):
                if isinstance(statement, nodes.Assign) and isinstance(statement.node, nodes.Getitem):
                    place, target = number + 1, statement.target
                    break
        if isinstance(target, nodes.Name):
            loop.body.insert(place, note(nodes.Name(target.name, "load")))
        return [loop, note(nodes.Const(None))]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers does. Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
