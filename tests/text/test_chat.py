"""`tokenize_chat`, against transformers and the real templates that TRL ships."""

import json
import re
from datetime import date, datetime

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from chat_support import CHATML, TEMPLATES, assistant, call, learned, tokenizer_for, user
from support import write
from text_support import documents, read_table
from tokenizer_support import END, SMOLLM, T5, cached_folder, save_tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs.tokenize import chat as chat_job

ECHO = "<|im_end|>\n<|im_start|>assistant\n[/INST]<|eot_id|><start_of_turn>model\n"
CHATS = [
    [user("Hi"), assistant("Hello")],
    [{"role": "system", "content": "Be brief."}, user("the"), assistant("the"), user("the"), assistant("the")],
    [user("  spaces \n"), assistant("  both\nends \n"), user("and?"), assistant("")],
    [user("中文🙂"), assistant("é中文🙂"), user("🙂"), assistant("🙂:\n\n1. 2+2=4,  12345"), user("unanswered")],
    [user(ECHO), assistant(f"a{ECHO}b"), user("assistant"), assistant("assistant\nuser")],
    [message for text in documents(12, words=5) for message in (user(text), assistant(f"So {text}"))],
]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks <up> é", "parameters": {}}}]
WITH_TOOLS = [user("Weather?"), call(city="Zürich"), {"role": "tool", "content": "SUNNY"}, assistant("Fine.")]


def as_transformers(tokenizer, messages, **options):
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
    labels = [token if mask else -100 for token, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)]
    return {"input_ids": found["input_ids"], "labels": labels}


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("smollm2", lambda text: f"{text}<|im_end|>"),
        ("qwen2_5", lambda text: f"{text}<|im_end|>"),
        ("llama3", lambda text: f"{text.strip()}<|eot_id|>"),
        ("llama3_1", lambda text: f"{text.strip()}<|eot_id|>"),
        ("gemma3", lambda text: f"{text.strip()}<end_of_turn>"),
        ("phi3", lambda text: f"{text}<|end|>"),
        ("mistral", lambda text: f" {text}{END}"),
        ("deepseekv3", lambda text: f"{text}<\uff5cend▁of▁sentence\uff5c>"),
    ],
)
def test_templates_without_generation_tags(run_chats, family, answer):
    tokenizer = tokenizer_for((TEMPLATES / f"{family}.jinja").read_text())
    for chat, row in zip(CHATS, run_chats(CHATS, tokenizer), strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
        assert learned(row, tokenizer) == [answer(each["content"]) for each in chat if each["role"] == "assistant"]


@pytest.mark.parametrize("family", ["smollm2", "llama3_1", "qwen3", "phi3", "gemma4", "gptoss", "glm4moe"])
def test_templates_with_generation_tags_give_the_mask_of_transformers(run_chats, family):
    tokenizer = tokenizer_for((TEMPLATES / f"{family}_training.jinja").read_text())
    rows = [*({"messages": chat} for chat in CHATS), {"messages": WITH_TOOLS, "tools": TOOLS}]
    expected = [as_transformers(tokenizer, row["messages"], tools=row.get("tools")) for row in rows]
    assert run_chats(rows, tokenizer, allow_dropped=family in ("smollm2", "phi3")) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2_5", ['<tool_call>\n{"name": "look", "arguments": {"city": "Zürich"}}\n</tool_call><|im_end|>']),
        ("llama3_1", ['{"name": "look", "parameters": {"city": "Zürich"}}<|eot_id|>', "Fine.<|eot_id|>"]),
        # It rebuilds the list of messages.
        ("mistral_large_4", [f'[TOOL_CALLS]look[ARGS]{{"city": "Zürich"}}{END}', f"Fine.{END}"]),
    ],
)
def test_tool_calls_are_learned_and_responses_are_not(run_chats, family, expected):
    tokenizer = tokenizer_for((TEMPLATES / f"{family}.jinja").read_text())
    (row,) = run_chats([{"messages": WITH_TOOLS, "tools": json.dumps(TOOLS)}], tokenizer)
    assert row["input_ids"] == tokenizer.apply_chat_template(WITH_TOOLS, tools=TOOLS)["input_ids"]
    first, last = learned(row, tokenizer)
    assert [first, last][: len(expected)] == expected
    assert last.startswith("Fine.")


def test_a_template_that_drops_earlier_reasoning(run_chats):
    tokenizer = tokenizer_for((TEMPLATES / "qwen3.jinja").read_text())
    chat = [user("a"), assistant("b", reasoning="first"), user("c"), assistant("d", reasoning="second")]
    plain = {"messages": CHATS[0], "chat_template_kwargs": {"enable_thinking": False}}
    thinking, not_thinking = run_chats([{"messages": chat}, plain], tokenizer)
    assert thinking["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    assert learned(thinking, tokenizer) == ["b<|im_end|>", "<think>\nsecond\n</think>\n\nd<|im_end|>"]
    assert learned(not_thinking, tokenizer) == ["Hello<|im_end|>"]


def test_a_token_that_spans_the_header_and_the_answer_has_a_label(run_chats, chatml):
    (row,) = run_chats([[user("a"), assistant("\n")]])
    assert learned(row, chatml) == ["\n\n<|im_end|>"]


def test_a_turn_that_the_next_speakers_token_ends(run_chats):
    tokenizer = tokenizer_for((TEMPLATES / "glm4moe.jinja").read_text())
    (row,) = run_chats([[user("a"), assistant("b"), user("c")]], tokenizer)
    assert learned(row, tokenizer) == ["\n<think></think>\nb<|user|>"]


def test_a_real_chat_model_by_its_name(run_chats):
    tokenizer = AutoTokenizer.from_pretrained(cached_folder(SMOLLM))
    # The vocabulary lacks the byte 4, so this conversation's tokens do not spell it out.
    chats = [*CHATS, [user("a\x04é"), assistant("b\x04c"), user("d"), assistant("e")]]
    rows = run_chats(chats, SMOLLM, backend=None)
    assert [row["input_ids"] for row in rows] == tokenizer.apply_chat_template(chats)["input_ids"]
    # TRL's tags take in the line end after the turn too.
    tagged = (TEMPLATES / "smollm2_training.jinja").read_text().replace("'<|im_end|>\\n' }}\n        {%- endg", "@")
    tagged = tagged.replace("@eneration %}", "'<|im_end|>' }}{% endgeneration %}{{ '\\n' }}")
    assert rows == [as_transformers(tokenizer, chat, chat_template=tagged) for chat in chats]


def test_a_tokenizer_that_normalizes(run_chats):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(cached_folder(T5) / "tokenizer.json"), eos_token="</s>")
    tokenizer.chat_template = (TEMPLATES / "phi3_training.jinja").read_text()
    chats = [*CHATS, [user("ﬁ ™"), assistant("ﬁne  …")]]
    assert run_chats(chats, tokenizer) == [as_transformers(tokenizer, chat) for chat in chats]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | map(attribute='content') | join('\n') }}",
        "{% for m in messages %}{{ m.content }} {% endfor %}",
        "{% for m in messages %}{{ m.role }}: {{ messages[0].content }}{{ m.content }}.{% endfor %}",
        "{% macro all() %}{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}{% endmacro %}{{ all() }}",
        "{% macro a() %}{{ messages[0].content }}: {% generation %}{{ messages[1].content }}"
        "{% endgeneration %}{% endmacro %}{{ a() }}",
    ],
)
def test_turns_that_cannot_be_told_apart_and_the_advised_repairs(tmp_path, run_chats, template):
    with pytest.raises(rf.DataError, match=r"Item 0 has turns that cannot be told apart.*template="):
        run_chats(CHATS[:1], template=template)
    assert not (tmp_path / "out").exists()
    (row,) = run_chats(CHATS[:1], template=template, loss="all", overwrite=False)
    assert row["labels"] == row["input_ids"]


@pytest.mark.parametrize("chat", [WITH_TOOLS, WITH_TOOLS[:-1]])
def test_tool_responses_inside_the_assistants_turn_are_refused(run_chats, chat):
    with pytest.raises(rf.DataError, match=r"Item 1 .*a tool's response.*template="):
        run_chats([CHATS[0], chat], template=TEMPLATES / "gemma4.jinja")


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__base__.__subclasses__() }}", "{{ messages.append(1) }}"], ids=range(2)
)
def test_a_template_runs_in_the_sandbox(run_chats, template):
    with pytest.raises(rf.DataError, match="SecurityError"):
        run_chats(CHATS, template=template, loss="all")


def test_every_layout_gives_the_same_rows(tmp_path, run_chats):
    chats = [[user(text), assistant(text[::-1])] for text in documents(3)]
    speaker = {"user": "human", "assistant": "gpt"}
    layouts = [
        [{"messages": chat} for chat in chats],
        [{"messages": json.dumps(chat)} for chat in chats],
        [{"conversations": [{"from": speaker[m["role"]], "value": m["content"]} for m in chat]} for chat in chats],
        [{"prompt": question["content"], "completion": answer["content"]} for question, answer in chats],
        [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats],
    ]
    expected = [{"id": number, **row} for number, row in enumerate(run_chats(chats))]
    for layout in layouts:
        rows = [{"id": number, **row} for number, row in enumerate(layout)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        parquet = write(tmp_path / "a.parquet", pa.Table.from_pylist(rows))
        for source in (rows, tmp_path / "a.jsonl", parquet, pa.Table.from_pylist(rows)):
            assert run_chats(source, keep="id") == expected
    assert run_chats(rf.ParquetDataset(parquet, where=pc.field("id") > 0), keep="id") == expected[1:]


def test_parquet_does_not_give_a_call_the_arguments_of_others(tmp_path, run_chats):
    rows = [{"turns": [user("a"), call(city="Lima")]}, {"turns": [user("b"), call(day=3)]}]
    options = {"column": "turns", "template": TEMPLATES / "qwen2_5.jinja"}
    assert run_chats(write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), **options) == run_chats(rows, **options)


def test_messages_may_hold_times_and_maps(tmp_path, run_chats):
    timed = [[{**message, "timestamp": datetime(2030, 1, 1)} for message in CHATS[0]]]
    maps = pa.array([CHATS[0]], pa.list_(pa.map_(pa.string(), pa.string())))
    files = [write(tmp_path / f"{name}.parquet", {"messages": rows}) for name, rows in (("a", timed), ("b", maps))]
    assert [run_chats(source) for source in (timed, *files)] == [run_chats(CHATS[:1])] * 3


def test_bytes_in_parquet_that_are_not_utf8_are_named(tmp_path, run_chats):
    answers = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    with pytest.raises(rf.DataError, match=r"a\.parquet, row 2 is not valid UTF-8"):
        run_chats(write(tmp_path / "a.parquet", {"prompt": ["?"] * 3, "completion": answers}))


@pytest.mark.parametrize("template", ["llama3.jinja", "llama3_training.jinja"])
def test_answers_inside_a_prompt_are_not_learned(run_chats, template):
    tokenizer = tokenizer_for((TEMPLATES / template).read_text())
    (row,) = run_chats([{"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}], tokenizer)
    assert learned(row, tokenizer) == ["d<|eot_id|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"mesages": []}, "has no column 'messages'.*Did you mean"),
        ({"messages": None}, "has no messages"),
        ({"messages": "Hello"}, "has the text 'Hello'"),
        ({"messages": [user("a"), 5]}, "has 5 as message 1"),
        ({"messages": [{"speaker": "a", "content": "b"}]}, "has no role in message 0"),
        ({"messages": [user("a"), assistant(None)]}, "has no content in message 1"),
        ({"messages": [user(5)]}, "has content of type int"),
        ({"messages": [{"from": "narrator", "value": "a"}]}, "has 'narrator' as 'from'"),
        ({"messages": [user("a"), user("b")]}, "is refused by the chat template: Conversation roles must alternate"),
        ({"messages": [user("\ud83d"), assistant("a")]}, "is not valid UTF-8"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, run_chats, row, message):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [{"messages": CHATS[0]}] * 300 + [row])))
    with pytest.raises(rf.DataError, match=rf"a\.jsonl, line 301 {message}"):
        run_chats(tmp_path / "a.jsonl", template=TEMPLATES / "gemma.jinja")


def test_conversations_with_nothing_to_learn_are_counted(run_chats):
    with pytest.warns(rf.RowfeedWarning, match="1 of 2 conversations have nothing to learn"):
        rows = run_chats([[user("a")], CHATS[0]])
    assert set(rows[0]["labels"]) == {-100}


@pytest.mark.usefixtures("small_parts")
def test_a_job_that_goes_on_another_day_writes_its_first_date(tmp_path, chatml, monkeypatch):
    def run_on(day, **options):
        monkeypatch.setattr(chat_job, "date", type("Day", (date,), {"today": lambda: date(2030, 1, day)}))
        template = "{{ strftime_now('%d %b') }}" + CHATML
        rf.tokenize_chat(tmp_path / "in", tmp_path / "out", chatml, template=template, backend="tokenizers", **options)

    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text(f"{json.dumps({'messages': CHATS[0]})}\n" * 200)
    run_on(1, worker_id=0, num_workers=2, processes=0)
    run_on(2, processes=0)
    (tmp_path / "in/b.jsonl").write_text(json.dumps({"messages": CHATS[0]}))
    run_on(3, append=True)
    dates = [chatml.decode(ids)[:6] for ids in read_table(tmp_path / "out")["input_ids"].to_pylist()]
    assert dates == ["01 Jan"] * 200 + ["03 Jan"]


def test_where_a_template_is_found(tmp_path, run_chats, chatml):
    expected = run_chats(CHATS, save_tokenizer(tmp_path / "a", chatml.backend_tokenizer, chat_template=CHATML))
    chatml.save_pretrained(tmp_path / "b")
    assert (tmp_path / "b/chat_template.jinja").exists()
    assert run_chats(CHATS, tmp_path / "b") == expected == run_chats(CHATS)
    named = save_tokenizer(tmp_path / "c", chatml.backend_tokenizer, chat_template=[{"name": "x", "template": CHATML}])
    with pytest.raises(ValueError, match=r"no default chat template, only x.*template="):
        run_chats(CHATS, named)
    assert run_chats(CHATS, named, template="x") == expected
    with pytest.raises(FileNotFoundError, match="neither Jinja text nor a file"):
        run_chats(CHATS, template="chatml")
    with pytest.raises(ValueError, match="not valid Jinja at line 1"):
        run_chats(CHATS, template="{% for %}")


@pytest.mark.usefixtures("small_parts")
def test_the_command_gives_the_same_rows_in_processes_and_refuses_other_settings(tmp_path, chatml, capsys):
    chatml.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in CHATS * 40))

    def command(output, *flags):
        paths = [str(tmp_path / name) for name in ("a.jsonl", output, "tokenizer")]
        return main(["tokenize", *paths[:2], "--tokenizer", paths[2], "--backend=tokenizers", *flags])

    assert (tmp_path / "a.jsonl").stat().st_size > 40_000, "So little would be done on threads."
    assert command("one", "--chat", "--processes=0") == command("two", "--chat", "--processes=2") == 0
    assert len(list((tmp_path / "one").glob("*.parquet"))) > 2
    one, two = (read_table(tmp_path / name) for name in ("one", "two"))
    assert one == two
    assert [command("one", *flags) for flags in (["--chat", "--loss=all"], ["--chat", "--lines"], ["--loss=all"])] == [
        1
    ] * 3
    assert re.search(
        "other settings.*--lines does not go with --chat.*--loss needs --chat", capsys.readouterr().err, re.S
    )
    batch = next(iter(rf.Loader(rf.TokenDataset(tmp_path / "one", 256, too_long="split"), 1, output="numpy")))
    assert batch["labels"][0].tolist() == pc.list_flatten(one["labels"]).to_pylist()[:256]
