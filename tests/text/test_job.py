"""The output's formats, and the job's guarantees."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import run_python, write
from text_support import (
    TINY,
    all_bytes,
    break_backend,
    documents,
    expected,
    read_ids,
    read_table,
    tokenize,
    write_jsonl,
)
from tokenizer_support import END, save_tokenizer, tiny_tokenizer
from tokenizers import Tokenizer, models

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs.tokenize import text as text_job

pytestmark = pytest.mark.usefixtures("small_parts")
TEXTS = documents(400)
FROZEN = Path(__file__).parent / "frozen"


@pytest.fixture(params=["jsonl", "gzip", "parquet", "list"])
def source(request, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    if request.param == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0))
    if request.param == "parquet":
        return write(tmp_path / "in.parquet", {"text": TEXTS, "id": range(len(TEXTS))}, row_group_size=20)
    return [{"id": row, "text": text} for row, text in enumerate(TEXTS)] if request.param == "list" else path


@pytest.mark.parametrize("options", [{}, {"format": "parquet", "keep": ["id"]}], ids=["megatron", "parquet"])
def test_a_stopped_job_goes_on_with_other_workers_to_the_same_bytes(tmp_path, source, options, monkeypatch):
    whole = tokenize(source, tmp_path / "whole", processes=3, **options)
    assert read_ids(tmp_path / "whole") == expected(TEXTS)
    calls, valid = iter(range(1000)), text_job._TextEncoder._valid

    def interrupt_once(*arguments):
        if next(calls) == 12:
            raise KeyboardInterrupt
        return valid(*arguments)

    monkeypatch.setattr(text_job._TextEncoder, "_valid", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        tokenize(source, tmp_path / "out", processes=0, **options)
    with pytest.raises(rf.DataError, match="unfinished"):
        rf.TokenDataset(tmp_path / "out", 8)
    first, second = (tokenize(source, tmp_path / "out", worker_id=n, num_workers=2, **options) for n in (0, 1))
    assert (first.complete, second.complete) == (False, True)
    assert 0 < first.tasks_run + second.tasks_run < whole.tasks_run
    assert all_bytes(tmp_path / "out") == all_bytes(tmp_path / "whole")
    assert tokenize(source, tmp_path / "out", **options).tasks_run == 0


def test_other_inputs_or_settings_are_refused(tmp_path):
    path, changed = write_jsonl(tmp_path / "in.jsonl", TEXTS), [text.replace("sing", "song") for text in TEXTS]
    tokenize(path, tmp_path / "out")
    for options in ({"eos": False}, {"tokenizer": tiny_tokenizer(start_token=True)}, {"eos_token": 1}):
        with pytest.raises(rf.JobError, match="other settings"):
            tokenize(path, tmp_path / "out", **options)
    with pytest.raises(rf.JobError, match="other inputs"):
        tokenize(write_jsonl(path, changed), tmp_path / "out")
    tokenize(iter(TEXTS), tmp_path / "out", overwrite=True)
    with pytest.raises(rf.JobError, match="other inputs"):
        tokenize(iter(changed), tmp_path / "out")
    assert read_ids(tmp_path / "out") == expected(TEXTS)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dataset"])
def test_append_does_only_the_new_files(tmp_path, kind):
    def add(name, texts, **options):
        if kind == "jsonl":
            write_jsonl(tmp_path / f"in/{name}.jsonl", texts)
        else:
            write(tmp_path / f"in/{name}.parquet", {"text": texts, "id": range(len(texts))}, row_group_size=20)
        source = rf.ParquetDataset(tmp_path / "in", where=pc.field("id") >= 0) if kind == "dataset" else tmp_path / "in"
        return tokenize(source, tmp_path / "out", backend="tokenizers", **options)

    first = add("b", TEXTS[:300])
    with pytest.raises(rf.JobError, match="append=True"):
        add("a", TEXTS[300:])
    second = add("a", TEXTS[300:], append=True)
    assert 0 < second.tasks_run < first.tasks_run
    assert (second.totals["documents"], second.details["backend"]) == (400, "tokenizers")
    assert read_ids(tmp_path / "out") == expected(TEXTS)
    assert add("a", TEXTS[300:], append=True).tasks_run == 0


def test_output_inside_the_inputs_folder_is_not_read(tmp_path):
    write(tmp_path / "a.parquet", {"text": ["a"]})
    assert [tokenize(tmp_path, tmp_path / "out", format="parquet").tasks_run for _ in range(2)] == [1, 0]


# The sample does not look at the one wrong document among the right ones, but cannot miss those at the end.
UNLUCKY = [*TEXTS, *TEXTS, "xyzzy", *TEXTS[:100], *["xyzzy " * 20] * 60, *TEXTS[:100]]


@pytest.mark.parametrize("as_file", [True, False])
def test_a_disagreement_redoes_all_that_the_backend_wrote(tmp_path, monkeypatch, as_file):
    break_backend(monkeypatch, "xyzzy")
    source = write_jsonl(tmp_path / "in.jsonl", UNLUCKY) if as_file else UNLUCKY
    with pytest.warns(rf.RowfeedWarning, match="gigatoken disagreed") as caught:
        summary = tokenize(source, tmp_path / "out", processes=0)
    assert "written again with tokenizers" in str(caught[-1].message)
    assert read_ids(tmp_path / "out") == expected(UNLUCKY)
    assert summary.details["backend"] == "tokenizers"
    assert "xyzzy xyzzy" in summary.details["disagreement"]


def test_a_disagreement_on_an_iterator_keeps_the_job_from_finishing(tmp_path, monkeypatch):
    break_backend(monkeypatch, "xyzzy")
    texts = [text for text in UNLUCKY if text != "xyzzy"]
    with pytest.warns(rf.RowfeedWarning), pytest.raises(rf.JobError, match="cannot be read again"):
        tokenize(iter(texts), tmp_path, processes=0)
    assert not (tmp_path / "_manifest.json").exists()
    tokenize(iter(texts), tmp_path, processes=0, backend="tokenizers", overwrite=True)
    assert read_ids(tmp_path) == expected(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": Tokenizer(models.WordLevel({"a": 0}, "a"))}, "names no end token"),
        ({"format": "megatorn"}, "Did you mean 'megatron'"),
        ({"keep": ["id"]}, "format='parquet'"),
        ({"keep": ["input_ids"], "format": "parquet"}, "has already"),
        ({"eos": False, "eos_token": END}, "no effect"),
    ],
)
def test_wrong_arguments_are_refused_before_any_work(tmp_path, options, message):
    texts = iter(TEXTS)
    with pytest.raises(ValueError, match=message):
        tokenize(texts, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    assert list(texts) == TEXTS


def test_a_part_with_no_tokens_has_no_megatron_files(tmp_path):
    summary = tokenize(["", None], tmp_path, eos=False)
    assert (summary.complete, summary.totals["documents"], list(tmp_path.glob("part-*"))) == (True, 2, [])


def test_megatron_core_reads_the_output(tmp_path):
    wide, texts = tiny_tokenizer(), ["the", "", *TEXTS[:100], "<65999>"]
    wide.add_tokens([f"<{number}>" for number in range(66_000)])
    tokenize(texts, tmp_path / "narrow", eos=False)
    tokenize(texts, tmp_path / "wide", wide, backend="tokenizers")
    script = """
        import json, pathlib, sys
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        def read(folder):
            for path in sorted(pathlib.Path(folder).glob("*.idx")):
                dataset = IndexedDataset(str(path.with_suffix("")))
                assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
                yield from (dataset[number].tolist() for number in range(len(dataset)))

        print(json.dumps([list(read(folder)) for folder in sys.argv[1:]]))
    """
    result = run_python(script, tmp_path / "narrow", tmp_path / "wide")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [expected(texts, end=()), expected(texts, wide)]


def without_additions(folder):
    """The folder's files, less what has been added to the records since the first release."""
    files = {name: data for name, data in all_bytes(folder).items() if not name.startswith("_inputs")}
    manifest = json.loads(files["_manifest.json"])
    manifest["details"].pop("vocabulary", None)
    return {**files, "_manifest.json": manifest}


@pytest.mark.parametrize("options", [{"format": "megatron"}, {"format": "parquet", "keep": ["id"]}], ids=str)
def test_frozen_output(tmp_path, options):
    """Output of version 1 must stay readable, count as finished, and be what is written."""
    frozen = shutil.copytree(FROZEN / options["format"], tmp_path / "frozen")
    arguments = {"tokenizer": FROZEN / "tokenizer.json", "backend": "tokenizers", **options}
    assert read_ids(frozen) == expected([" the weather", "", "naïve 中文"])
    assert len(rf.Loader(rf.TokenDataset(frozen, 4), 1, output="numpy")) > 0
    assert tokenize(FROZEN / "input.jsonl", frozen, **arguments).tasks_run == 0
    tokenize(FROZEN / "input.jsonl", tmp_path / "new", **arguments)
    if options["format"] == "megatron":
        assert without_additions(tmp_path / "new") == without_additions(frozen)
    else:
        # A Parquet file's bytes name the version of PyArrow.
        assert read_table(tmp_path / "new") == read_table(frozen)
        assert read_table(frozen).schema.field("input_ids").type == pa.list_(pa.int32())


def test_text_that_has_its_own_special_tokens(tmp_path):
    starting = tiny_tokenizer(start_token=True)
    tokenize(["<s>the"], tmp_path, starting, special_tokens=False, eos=False)
    assert read_ids(tmp_path) == expected(["the"], starting, end=())
    with pytest.raises(rf.JobError, match="special_tokens"):
        tokenize(["<s>the"], tmp_path, starting, eos=False)


def test_the_manifest_tells_vocabularies_apart_however_they_were_saved(tmp_path):
    larger = tiny_tokenizer()
    larger.add_tokens(["<new>"])
    one, saved, other = (
        tokenize(["a"], tmp_path / "out", tokenizer, backend="tokenizers", overwrite=True).details["vocabulary"]
        for tokenizer in (TINY, save_tokenizer(tmp_path / "saved"), larger)
    )
    assert one == saved != other


def test_command(tmp_path, capsys):
    path, tokenizer = write_jsonl(tmp_path / "in.jsonl", TEXTS), save_tokenizer(tmp_path / "tokenizer")
    command = ["tokenize", str(path), str(tmp_path / "out"), "--tokenizer", str(tokenizer)]
    assert main([*command, "--format", "parquet", "--keep", "id,text", "--no-eos"]) == 0
    ids = expected(TEXTS, end=())
    assert read_table(tmp_path / "out").to_pydict() == {"id": list(range(400)), "text": TEXTS, "input_ids": ids}
    printed, tokens = capsys.readouterr(), f"{sum(map(len, ids)):,} tokens"
    assert f"400 documents, {tokens}" in printed.out
    assert "gigatoken" in printed.out
    assert all(part in printed.err for part in ("100%", "B/s", tokens))
    assert main([*command[:1], "gone", *command[2:]]) == 1
    assert capsys.readouterr().err.startswith("rowfeed: error: There is no file or folder")


def test_text_files_need_no_heavy_imports(tmp_path):
    TINY.save(str(tmp_path / "tokenizer.json"))
    script = """
        import sys, rowfeed
        for number, source in enumerate(sys.argv[2:]):
            rowfeed.tokenize(source, f"{sys.argv[1]}/out{number}", sys.argv[1], progress=False)
        print(sorted({"numba", "pandas", "torch", "transformers", "awkward"} & sys.modules.keys()))
    """
    result = run_python(script, tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS))
    assert result.stdout == "[]\n", result.stderr
