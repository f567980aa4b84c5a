import json

import numpy as np
import pyarrow as pa
import pytest
from media_support import clip, encoded, files_table, photo
from support import loader, loader_threads, write, write_ids

from rowfeed import reshard
from rowfeed._cli import advice, bench
from rowfeed._cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    return lambda *arguments: json.loads(run(*arguments, "--json").out)


@pytest.fixture
def advised(report):
    return lambda path: {entry["kind"]: entry["columns"] for entry in report("inspect", path)["advice"]}


@pytest.fixture
def mixed(tmp_path):
    columns = {
        "id": [0, 1, 2],
        "age": pa.array([7, None, 9], pa.int32()),
        "vector": [[0.5, 1.0]] * 3,
        "tokens": [[1], [], [2, 3]],
        "meta": [{"name": "a"}] * 3,
        "chat": [[{"role": "user"}]] * 3,
        "dense": [1, 2, 3],
    }
    codecs = {"id": "snappy", "dense": "brotli"}
    write(tmp_path / "day=1/0.parquet", columns, row_group_size=2, compression=codecs)
    write(tmp_path / "day=2/0.parquet", columns, compression="zstd")
    return tmp_path


def test_inspect_suggests_specs_for_images_and_audio(report, tmp_path):
    images = [None, *(encoded(photo(8, 8), kind) for kind in ("JPEG", "PNG", "WEBP"))]
    sounds = [clip(2000, kind=kind) for kind in ("WAV", "FLAC", "MP3", "OGG")]
    path = write(tmp_path / "a.parquet", files_table(images, sound=sounds, digest=[b"\xff\xfb", b"a", b"b", b"c"]))
    found = report("inspect", path)["advice"]
    assert [(each["kind"], each["columns"]) for each in found] == [("images", ["file"]), ("audio", ["sound"])]
    assert "rowfeed.Image('file', 224)" in found[0]["text"]
    assert "rowfeed.Audio('sound', 16_000)" in found[1]["text"]


def test_inspect_says_what_a_loader_does(report, mixed):
    found = report("inspect", mixed)
    assert (found["rows"], found["files"], found["row_groups"]) == (6, 2, 3)
    assert found["compression"] == ["none", "snappy", "brotli", "zstd"]
    assert found["row_group_rows"] == {"min": 1, "median": 2, "max": 3}
    assert {each["name"]: (each["nulls"], each["tensors"], each["decoder"]) for each in found["columns"]} == {
        "id": (0, {"id": "int64 [rows]"}, "direct"),
        "age": (2, {"age": "int32 [rows]"}, "direct"),
        "vector": (None, {"vector": "float64 [rows, 2]"}, "direct"),
        "tokens": (None, {"tokens": "int64 [values]", "tokens_offsets": "int64 [rows + 1]"}, "direct"),
        "meta.name": (0, {"meta.name": "list of str"}, "direct"),
        "chat": (None, {"chat": "list of list<element: struct<role: string>>"}, "direct"),
        "dense": (0, {"dense": "int64 [rows]"}, "mixed"),
        "day": (0, {"day": "int32 [rows]"}, "partition"),
    }
    assert {entry["kind"]: entry["columns"] for entry in found["advice"]} == {
        "nulls": ["age"],
        "slow decoder": ["dense"],
    }
    list(reader := loader(mixed, 6, nulls="mask"))
    for each in found["columns"][:-1]:
        assert each["reasons"] == reader.stats()["decoders"][each["name"]]["reasons"]


def test_inspect_as_text(run, mixed):
    lines = [" ".join(line.split()) for line in run("inspect", mixed, "--columns", "d*,age").out.splitlines()]
    assert lines[0].startswith("6 rows in 2 files")
    assert lines[1].startswith("3 row groups of 2 rows at the median (1 to 3)")
    assert [line.split()[0] for line in lines[3:7]] == ["column", "dense", "day", "age"]
    assert lines[4].endswith("int64 [rows] mixed (brotli compression)")
    assert "fill=" in lines[9]


def test_names_cannot_drive_a_terminal(run, tmp_path):
    path = write(tmp_path / "0.parquet", {"a\x1b[2J\nb": [1, None]})
    assert "\x1b" not in run("inspect", path).out + run("inspect", path, "--json").out
    assert r"a\x1b[2J\nb" in run("inspect", path).out


def test_advice_on_layout(advised, tmp_path, monkeypatch):
    assert advised(write_ids(tmp_path / "good", [20_000] * 8)) == {}
    assert advised(write_ids(tmp_path / "none", [])) == {}
    assert list(advised(write_ids(tmp_path / "one", [200_000]))) == ["few row groups"]
    assert list(advised(write_ids(tmp_path / "groups", [800] * 50))) == ["small row groups"]
    reshard(tmp_path / "groups", tmp_path / "repaired", progress=False)
    assert advised(tmp_path / "repaired") == {}
    assert list(advised(write_ids(tmp_path / "files", *[[10]] * 50))) == ["small files"]
    monkeypatch.setattr(advice, "_LARGE_GROUP_BYTES", 1 << 20)
    assert list(advised(tmp_path / "one")) == ["large row groups"]


@pytest.mark.parametrize("row_group_size", [500, 10_000])
def test_advice_on_sorted_labels(advised, tmp_path, row_group_size):
    rng, rows = np.random.default_rng(0), np.arange(10_000)
    columns = {"id": rows, "digit": rows // 1000, "kind": np.where(rows < 9000, "cat", "dog"), "target": rows / 7}
    columns |= {
        "constant": np.ones_like(rows),
        "rare": rng.random(10_000) < 0.01,
        "noise": rng.integers(9, size=10_000),
    }
    path = write(tmp_path / "sorted", columns, row_group_size=row_group_size)
    assert advised(path) == {"sorted": ["target", "digit", "kind"]}
    shuffled = pa.table(columns).take(rng.permutation(rows))
    assert advised(write(tmp_path / "shuffled", shuffled, row_group_size=row_group_size)) == {}


def test_a_column_that_a_file_lacks_is_advice_and_a_conflict_is_an_error(run, advised, tmp_path):
    write(tmp_path / "0.parquet", {"id": [0], "x": [1]})
    write(tmp_path / "1.parquet", {"id": [1]})
    assert advised(tmp_path) == {"needs a spec": ["x"]}
    write(tmp_path / "2.parquet", {"id": [1], "x": ["text"]})
    assert "2.parquet" in run("inspect", tmp_path, status=1).err
    assert "3 rows" in run("inspect", tmp_path, "--columns", "id").out


def test_all_real_data_can_be_inspected(run, report, corpus):
    paths = [*corpus.glob("wild/*"), *corpus.glob("parquet-testing/*.parquet")]
    assert len(paths) > 50
    for path in paths:
        assert all(each["tensors"] for each in report("inspect", path)["columns"]), path
    assert run("inspect", corpus / "wild/delta_deletion_vector").out.startswith("8 rows (and 2 deleted)")


def test_bench_streams_every_row_whatever_the_rank(run, report, mixed, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    found = report("bench", mixed, "--batch-size", 4, "--threads", 0)
    assert (found["rows"], found["batches"], found["complete"]) == (6, 2, True)
    assert (
        found["limited_by"] == max(found["stage_seconds"], key=found["stage_seconds"].get)
        or found["limited_by"] == "read"
    )
    out, err = run("bench", mixed, "--columns", "id", "--no-shuffle")
    assert "rows/s: 6 rows" in out
    assert "Limited by" in out
    assert "100% 6/6 rows" in err
    assert not run("bench", mixed, "--quiet").err
    assert not loader_threads()


def test_bench_stops_in_time(report, tmp_path):
    found = report("bench", write_ids(tmp_path, [100]), "--batch-size", 10, "--seconds", 1e-9)
    assert (found["rows"], found["complete"]) == (10, False)


@pytest.mark.parametrize(
    ("stages", "process", "thread", "is_far", "expected"),
    [
        ({"decode": 1.5, "gather": 0.4}, 1.9, 0.1, True, "decode"),
        ({"decode": 1.5, "gather": 0.4}, 0.5, 0.1, True, "read"),
        ({"decode": 0.2, "convert": 0.9}, 0.5, 0.1, False, "convert"),
        ({"decode": 0.2, "convert": 0.1}, 1.2, 0.9, False, "hand-over"),
    ],
)
def test_the_limiting_stage(stages, process, thread, is_far, expected):
    stats, used = {"seconds": 1.0, "stage_seconds": stages}, {"process": process, "thread": thread}
    assert bench._limit(stats, used, is_far, has_threads=True) == expected


@pytest.mark.parametrize("command", ["inspect", "bench"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_errors_are_one_line(run, tmp_path, command, flags):
    folder = write_ids(tmp_path / "data", [3])
    (tmp_path / "a.parquet").write_text("a,b\n1,2\n")
    damaged = write_ids(tmp_path / "damaged", [3]) / "part-0.parquet"
    damaged.write_bytes(b"PAR1" + b"\xff" * 20 + damaged.read_bytes()[24:])
    for arguments, message in [
        ([tmp_path / "date"], "Did you mean 'data'"),
        ([tmp_path / "a.parquet"], "looks like CSV"),
        ([folder, "--columns", "idd"], "Did you mean 'id'"),
        ([damaged], "row group 0, column 'id'"),
    ]:
        out, err = run(command, *arguments, *flags, status=1)
        assert (out, err.count("\n")) == ("", 1)
        assert err.startswith("rowfeed: error: ")
        assert message in err


@pytest.mark.parametrize("flags", [["--batch-size", 0], ["--seconds", 0], ["--memory", "lots"], ["--threads", -1]])
def test_bench_refuses_wrong_settings(run, tmp_path, flags):
    assert flags[0][2:7] in run("bench", write_ids(tmp_path, [3]), *flags, status=1).err


def test_an_impossible_null_count_is_not_repeated(report, corpus):
    found = report("inspect", corpus / "wild/taxi_rapids.parquet")
    counts = [entry["nulls"] for entry in found["columns"]]
    assert None in counts
    assert all(count is None or 0 <= count <= found["rows"] for count in counts)
