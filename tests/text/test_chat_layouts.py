"""`tokenize_chat` reads conversations in the ways that people store them."""

import json
import re

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from chat_support import assistant, call, family, learned, parts, system, tool, user
from support import write
from text_support import read_table

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs.tokenize import chat as chat_job
from rowfeed._tables.files.job_output import JOB

ASKED = [user("Tide?"), assistant("Noon.")]
RESULT = {"role": "tool", "name": "look", "content": "High"}
CALLED = [user("Tide?"), call(port="Tromsø"), RESULT, assistant("Noon.")]
PORT = {"name": "look", "arguments": '{"port": "Troms\\u00f8"}'}


@pytest.fixture(scope="module")
def qwen():
    return family("qwen2_5")


def jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def ids_of(rows):
    return [row["input_ids"] for row in rows]


def expected_ids(tokenizer, rows):
    return [tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"] for row in rows]


def test_other_spellings_give_the_rows_of_the_usual_one(run_chats, qwen):
    def said(*turns, keys=("role", "content")):
        return [dict(zip(keys, turn, strict=True)) for turn in turns]

    def calling(**answer):
        return [CALLED[0], {"role": "assistant", "content": None, **answer}, *CALLED[2:]]

    briefed, schema = [system("Be brief."), *ASKED], tool(port="string")
    as_text = {**schema["function"], "parameters": json.dumps(schema["function"]["parameters"])}
    pairs = [
        (ASKED, said(("human", "Tide?"), ("Assistant", "Noon."))),
        (ASKED, said((" USER", "Tide?"), ("model", "Noon."))),
        (ASKED, said(("user", [{"text": "Tide?"}]), ("model", ["Noon."]), keys=("role", "parts"))),
        (ASKED, [user(parts("Ti", "de?")), assistant(parts("Noon."), tool_calls=[], weight=1)]),
        (ASKED, {"prompt": "Tide?", "messages": ASKED, "system": ""}),
        (ASKED, {"prompt": ASKED[:1], "messages": ASKED}),
        (ASKED, {"prompt": json.dumps(ASKED[:1]), "completion": json.dumps(ASKED[1:])}),
        (briefed, [{"role": "developer", "content": "Be brief."}, *ASKED]),
        (briefed, {"system": "Be brief.", "messages": briefed}),
        (briefed, {"system_prompt": "Be brief.", "prompt": "Tide?", "completion": "Noon."}),
        (
            briefed,
            {
                "system": "Be brief.",
                "conversations": said(("human", "Tide?"), ("gpt", "Noon."), keys=("from", "value")),
            },
        ),
        (CALLED, calling(tool_calls=[{"type": "function", "function": PORT}])),
        (CALLED, calling(tool_calls=json.dumps([PORT]))),
        (CALLED, calling(tool_calls=[{**PORT, "arguments": json.dumps(PORT["arguments"])}])),
        (CALLED, [*calling(function_call=PORT)[:2], {**RESULT, "role": "function"}, CALLED[3]]),
        (CALLED, [CALLED[0], {"from": "function_call", "value": json.dumps(PORT)}, *CALLED[2:]]),
        ([*CALLED[:2], {**RESULT, "content": '[{"m": 2}]'}], [*CALLED[:2], {**RESULT, "content": [{"m": 2}]}]),
        ({"messages": CALLED, "tools": [schema]}, {"messages": CALLED, "functions": [as_text]}),
    ]
    usual, others = zip(*pairs, strict=True)
    assert run_chats(others, qwen) == run_chats(usual, qwen)


@pytest.mark.parametrize(
    ("name", "stored", "wanted"),
    [
        ("idefics3", ASKED, [user(parts("Tide?")), assistant(parts("Noon."))]),
        ("gemma3", [user(parts("a ", "b")), ASKED[1]], None),
        ("gptoss", [{"role": "developer", "content": "Be brief."}, *ASKED], None),
        ("qwen3_vl", [user([{"type": "image"}, *parts("What?")]), ASKED[1]], None),
        ("deepseekv3", [ASKED[0], assistant("", tool_calls=[{"type": "function", "function": PORT}])], None),
        (
            "qwen3",
            [ASKED[0], assistant([{"type": "thinking", "thinking": "Moon"}, *parts("Noon.")])],
            [ASKED[0], assistant("Noon.", reasoning_content="Moon")],
        ),
    ],
)
def test_a_template_gets_the_form_that_it_takes(run_chats, name, stored, wanted):
    tokenizer = family(name)
    assert ids_of(run_chats([stored], tokenizer)) == expected_ids(tokenizer, [{"messages": wanted or stored}])


@pytest.mark.parametrize("name", ["llama3", "llama3_training"])
@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}])
def test_an_answer_of_weight_zero_is_not_learned(run_chats, name, mark):
    chat = [user("a"), assistant("b"), user("c"), assistant("bad", **mark), user("d"), assistant("e", weight=1.0)]
    (row,) = run_chats([chat], tokenizer := family(name))
    assert learned(row, tokenizer) == ["b<|eot_id|>", "e<|eot_id|>"]


def test_a_prompt_beside_the_chosen_column(tmp_path, run_chats, qwen):
    history = [user("Hi"), assistant("Hello"), ASKED[0]]
    for prompt, chosen, whole in [
        ("Tide?", "Noon.", ASKED),
        ("Tide?", ASKED[1:], ASKED),
        ("Tide?", ASKED, ASKED),
        (history, ASKED[1:], [*history, ASKED[1]]),
        (history[:2], ASKED, [*history, ASKED[1]]),
    ]:
        rows = [{"prompt": prompt, "chosen": chosen, "rejected": "No."}]
        for source in (rows, write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), pd.DataFrame(rows)):
            (row,) = run_chats(source, qwen, column="chosen")
            assert [row["input_ids"]] == expected_ids(qwen, [{"messages": whole}])
            assert learned(row, qwen) == ["Noon.<|im_end|>"]


def test_an_answer_may_be_a_conversation_in_json(run_chats, qwen):
    (row,) = run_chats([{"prompt": "Write a chat.", "completion": json.dumps(ASKED)}], qwen)
    assert learned(row, qwen) == [f"{json.dumps(ASKED)}<|im_end|>"]


def test_values_whose_type_differs_between_rows(tmp_path, run_chats, qwen):
    answers = [call(at=3), call(at=2.5), call(at="noon"), call(at=[1], or_else=None)]
    rows = [{"messages": [user("Tide?"), answer]} for answer in answers]
    expected = expected_ids(qwen, rows)
    assert ids_of(run_chats(pd.DataFrame(rows), qwen)) == expected
    rows[0]["messages"][0] = user(parts("Tide?"))
    path = str(jsonl(tmp_path / "a.jsonl", rows[:3]))
    loaded = datasets.load_dataset("json", data_files=path, split="train", cache_dir=str(tmp_path / "cache"))
    assert "arrow.json" in str(loaded.data.schema)
    loaded.to_parquet(tmp_path / "a.parquet")
    for source in (loaded, loaded.data.table, tmp_path / "a.parquet"):
        assert ids_of(run_chats(source, qwen)) == expected[:3]


def test_json_fields_in_only_some_files(tmp_path, run_chats, qwen):
    def messages(contents):
        turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
        return {"messages": pa.ListArray.from_arrays([0, 2], turns)}

    texts = pa.array([json.dumps(parts("Tide?")), '"Noon."'])
    write(tmp_path / "in/a.parquet", messages(pa.ExtensionArray.from_storage(pa.json_(), texts)))
    write(tmp_path / "in/b.parquet", messages(pa.array(["Tide?", '"Noon."'])))
    expected = run_chats([ASKED, [ASKED[0], assistant('"Noon."')]], qwen)
    assert run_chats(tmp_path / "in", qwen) == run_chats(rf.ParquetDataset(tmp_path / "in"), qwen) == expected


def test_tables_give_no_row_the_fields_of_another(tmp_path, run_chats, qwen):
    rows = [
        {"messages": [user("a"), call(days=3)], "tools": [tool(days="integer")]},
        {"messages": [user("b"), call(port="Oslo")], "tools": [tool(port="string")]},
    ]
    table = pa.Table.from_pylist(rows)
    stream = datasets.Dataset(table).to_iterable_dataset()
    for source in (table, table.to_pandas(), pd.DataFrame(rows), pl.from_arrow(table), table.to_reader(), stream):
        assert ids_of(run_chats(source, qwen)) == expected_ids(qwen, rows)


BAD = [
    ({"messages": [ASKED[0], assistant("a", weight=0.5)]}, "has the weight 0.5"),
    ({"messages": [ASKED[0], {"role": "asistant", "content": "a"}, *ASKED]}, "has 'asistant' as 'role'"),
    ({"messages": [ASKED[0], {"role": "Alice", "content": "a"}]}, "ends with a message of the unknown role 'Alice'"),
    ({"messages": [ASKED[0], assistant("", function_call={**PORT, "arguments": "{"})]}, "has a call .* no JSON object"),
    ({"messages": [ASKED[0], assistant("", tool_calls=[{}])]}, "has a call with no name"),
    ({"messages": [user([{"type": "text"}]), ASKED[1]]}, "has .* where a part with text should be"),
    ({"messages": [system("a"), *ASKED], "system": "b"}, "has a system message, and another"),
    ({"messages": repr(ASKED), "prompt": "Tide?"}, "has the text"),
    ({"prompt": None, "completion": "a"}, "has no messages in 'prompt'"),
    ({"text": "a"}, "has no column 'messages'"),
]


@pytest.mark.parametrize(("row", "message"), BAD)
def test_a_malformed_conversation_is_refused(run_chats, qwen, row, message):
    with pytest.raises(rf.DataError, match=f"Item 1 {message}.*on_error='skip'"):
        run_chats([ASKED, row], qwen)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.filterwarnings("default::rowfeed.RowfeedWarning")
def test_a_job_that_failed_goes_on_without_the_malformed_conversations(tmp_path, qwen, capsys):
    good = [{"messages": [user(f"{number}?"), assistant("Yes.")]} for number in range(400)]
    rows = [*good[:300], *(row for row, _ in BAD), *good[300:], BAD[0][0]]
    path = jsonl(tmp_path / "a.jsonl", [{"id": number, **row} for number, row in enumerate(rows)])
    bad = [*range(300, 300 + len(BAD)), len(rows) - 1]

    def run(**options):
        return rf.tokenize_chat(path, tmp_path / "out", tmp_path / "qwen", keep="id", processes=0, **options)

    qwen.save_pretrained(tmp_path / "qwen")
    with pytest.raises(rf.DataError, match="line 301"):
        run()
    with pytest.warns(rf.RowfeedWarning, match=r"11 conversation.* left out"):
        summary = run(on_error="skip")
    assert summary.tasks_skipped
    assert list(summary.failed) == bad
    assert (summary.totals["documents"], summary.totals["failed"]) == (400, 11)
    for index, (_, message) in zip(bad, BAD, strict=False):
        assert re.search(rf"a\.jsonl, line .* {message}", summary.failed[index])
    table = read_table(tmp_path / "out")
    assert table["id"].to_pylist() == [number for number in range(len(rows)) if number not in bad]
    assert table["input_ids"].to_pylist() == expected_ids(qwen, good)
    with pytest.raises(rf.JobError, match=r"11 conversation.* left out.*on_error='skip'"):
        run()
    flags = ["--chat", f"--tokenizer={tmp_path / 'qwen'}", "--keep=id", "--on-error=skip", "--allow-dropped"]
    assert main(["tokenize", str(path), str(tmp_path / "out"), *flags]) == 0
    assert "has the weight 0.5" in capsys.readouterr().out


def test_lines_that_are_no_json_objects_are_skipped(tmp_path, run_chats, qwen):
    good = json.dumps({"id": 1, "messages": ASKED})
    (tmp_path / "a.jsonl").write_text(f"{good[:30]}\n\n{good}\nnull\n{good}")
    with pytest.warns(rf.RowfeedWarning, match=r"2 conversation.*a\.jsonl, line 1 is not valid JSON"):
        rows = run_chats(tmp_path / "a.jsonl", qwen, keep="id", on_error="skip")
    assert rows == run_chats([json.loads(good)] * 2, qwen, keep="id")


def test_skipping_every_conversation_is_an_error(run_chats, qwen):
    with pytest.raises(rf.DataError, match="No conversation could be used. Item 0 has no column"):
        run_chats([{"text": "a"}], qwen, on_error="skip")


@pytest.mark.usefixtures("small_parts")
def test_a_job_of_the_first_reading_keeps_its_columns_and_tasks(tmp_path, monkeypatch):
    rows = [{"messages": [user(f"{n}?"), call(a=n)], "system": f"{n} " * 50} for n in range(600)]
    path, tokenizer = write(tmp_path / "a.parquet", pa.Table.from_pylist(rows), row_group_size=20), family("smollm2")

    def run(**options):
        return rf.tokenize_chat(path, tmp_path / "out", tokenizer, processes=0, **options)

    with monkeypatch.context() as patch:
        patch.setattr(chat_job, "READING", 1)
        run(worker_id=0, num_workers=2)
    assert "reading" not in json.loads((tmp_path / "out" / JOB).read_text())["settings"]
    assert run().tasks_skipped
    assert read_table(tmp_path / "out")["input_ids"].to_pylist() == expected_ids(tokenizer, rows)
