"""All of a conversation must reach its ids, and each learned answer must end with a learned stop token."""

import json
import re
from collections import Counter
from datetime import date

import pytest
from chat_support import TEMPLATES, assistant, call, family, learned, parts, system, tool, user

import rowfeed as rf
from rowfeed._text.chat.messages import BadConversation
from rowfeed._text.chat.renderer import ChatRenderer
from rowfeed._text.chat.sources import TemplateSource

ASKED = [user("Tide?"), assistant("Noon.")]
THOUGHT = "<think>\nThe moon.\n</think>\n\n"


def turns(content="m.content", end="<|end|>", messages="messages"):
    return f"{{% for m in {messages} %}}<|{{{{ m.role }}}}|>{{{{ {content} }}}}{end}\n{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "row", "fault"),
    [
        ("smollm2", {"messages": ASKED, "tools": [tool()]}, "leaves out the schema of the tool 'look'"),
        # What is left out is elsewhere in the text.
        ("smollm2", [user("a"), call(port="Oslo"), user("look port Oslo")], "leaves out the tool call in message 1"),
        ("phi3", [user("2+2?"), {"role": "tool", "content": "4"}, assistant("4")], "leaves out the text of message 1"),
        ("qwen2_5", [{"role": "narrator", "content": "a"}, *ASKED], "leaves out the text of message 0, .*'narrator'"),
        ("llama3_1", [user("a"), {**call(), "content": "Wait."}], "leaves out the text of message 1"),
        ("smollm2", [user("a"), assistant("b", reasoning="c")], "leaves out the reasoning of message 1"),
        ("deepseek_r1_distill", [user("The moon."), assistant(f"{THOUGHT}b")], "leaves out the reasoning"),
        ("llama3", [user([{"type": "image"}, *parts("a")]), ASKED[1]], "leaves out the part of type 'image'"),
        ("glm4moe", ASKED, "does not end message 1 with a stop token"),
        ("glm4moe", [user("a"), call()], "does not end message 1 with a stop token"),
        (turns("m.content[:30]"), [user("a"), assistant("word " * 9)], "leaves out the text of message 1"),
        (turns(messages="messages[-3:]"), [user("Hi"), *ASKED, user("Hi")], "leaves out the text of message 0"),
        (
            turns("m.content[:30] if not loop.last else m.content"),
            [user("a"), assistant("word " * 30), *ASKED],
            "leaves out the text of message 1",
        ),
        (turns("m.content", end=""), [user("a"), assistant("<b>a</b>")], "does not end message 1"),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}"
            "{{ m.content }}{% endgeneration %}{% endif %}<|end|>{% endfor %}",
            ASKED,
            "does not end message 1",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_of_the_template_is_refused_unless_allowed(run_chats, template, row, fault):
    template = template if "{" in template else TEMPLATES / f"{template}.jinja"
    with pytest.raises(rf.DataError, match=f"Item 0 .*{fault}.*template=.*allow_dropped=True"):
        run_chats([row], template=template)
    assert len(run_chats([row], template=template, allow_dropped=True, overwrite=False)) == 1


def test_output_that_lacks_a_part_is_not_taken_for_whole(run_chats):
    rows = [*[ASKED] * 300, [user("a"), call()]]
    run_chats(rows, allow_dropped=True)
    with pytest.raises(rf.JobError, match=r"1 conversation.* lack a part.*allow_dropped=True"):
        run_chats(rows, overwrite=False)


@pytest.mark.parametrize(
    "content",
    ["m.content | trim", "m.content | tojson", "m.content | tojson(true)", "m.content | replace('\\n\\n', ' ')"],
)
def test_a_template_may_trim_escape_and_reformat(run_chats, content):
    text = ' Say "é"\\\n\n\t中文🙂 <b>now</b> '
    assert len(run_chats([[user(text), assistant(text), user("?"), assistant("")]], template=turns(content))) == 1


@pytest.mark.parametrize(
    ("name", "chat"),
    [
        ("qwen3", [user("a"), assistant(f"{THOUGHT}b"), *ASKED]),
        ("qwen3", [user("a"), assistant("b", reasoning="The moon."), user("Thanks")]),
        ("deepseek_r1_distill", [user("a"), assistant(f"{THOUGHT}b"), *ASKED]),
        ("gemma4", [user("a"), assistant("<|channel>thought\nThe moon.<channel|>b"), *ASKED]),
        ("gptoss", [user("a"), {**call(), "content": "The moon."}, {"role": "tool", "content": "b"}, ASKED[1]]),
    ],
)
def test_earlier_reasoning_may_be_left_out(run_chats, name, chat):
    (row,) = run_chats([chat], tokenizer := family(name))
    assert "moon" not in tokenizer.decode(row["input_ids"])
    assert learned(row, tokenizer)


def test_every_template_of_trl_is_right_or_refused_with_reason():
    odd = ' "é" &\n\n🙂 '
    port = {"id": "call00001", "function": {"name": "look", "arguments": json.dumps({"port": f"Bergen{odd}"})}}
    result = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": f"Flood{odd}"}
    asked = [user(f"Tide{odd}"), assistant(f"Noon{odd}")]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    # Each kind of conversation, with the words that are learned and those that are only given.
    kinds = {
        "plain": ({"messages": [user(parts("Wind")), assistant("Gale", weight=0), *asked]}, [], ["Wind", "Gale"]),
        "system": ({"messages": [system(f"Terse{odd}"), *asked]}, [], ["Terse"]),
        "tools": ({"messages": asked, "tools": [tool(harbour="string")]}, [], ["harbour"]),
        "calls": ({"messages": [asked[0], assistant("", tool_calls=[port]), result, asked[1]]}, ["Bergen"], ["Flood"]),
        "reasoning": ({"messages": [asked[0], {**asked[1], "reasoning": f"Moon{odd}"}], **thinking}, ["Moon"], []),
    }
    right, paths = Counter(), sorted(TEMPLATES.glob("*.jinja"))
    for path in paths:
        template = path.read_text()
        source = TemplateSource(template, template, {"bos_token": "<s>", "eos_token": "</s>"})
        renderer = ChatRenderer(source, [], False, date.today())
        for kind, (row, answers, given) in kinds.items():
            try:
                data, ranges, fault = renderer.render(row)
            except BadConversation:
                assert kind in ("system", "calls"), (path.stem, kind)
                continue
            text, taught = data.decode(), "".join(data[start:stop].decode() for start, stop in ranges)
            is_whole = all(word in text for word in [*answers, *given])
            is_ended = bool(re.search(r"Noon.*[>\]]\s*$", taught, re.S))
            assert (fault is None) == (is_whole and is_ended), (path.stem, kind, fault)
            if fault is None:
                assert all(word in taught for word in answers), (path.stem, kind)
                assert not any(word in taught for word in ["Tide", *given]), (path.stem, kind)
                right[kind] += 1
    assert right["plain"] > 0.9 * len(paths)
    assert min(right.values()) > 0.3 * len(paths)
