"""`reshard` keeps every value, and its shuffle is uniform whatever the memory."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from job_support import column, contents, reshard, snapshots
from support import comparable, ids, loader, write, write_ids

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs.reshard import shuffle
from rowfeed._jobs.reshard.orders import Shuffled
from rowfeed._storage.locate import locate


def layout(folder):
    footers = [pq.read_metadata(file) for file in sorted(folder.glob("*.parquet"))]
    return [[footer.row_group(group).num_rows for group in range(footer.num_row_groups)] for footer in footers]


@pytest.mark.parametrize("files", [[[250]], [[1] * 50, [], [0, 200]]])
def test_any_layout_becomes_the_one_that_was_asked_for(tmp_path, files):
    summary = reshard(write_ids(tmp_path / "in", *files), tmp_path / "out", file_rows=100, row_group_rows=40)
    assert summary.totals == {"rows": 250}
    assert layout(tmp_path / "out") == [[40, 40, 20], [40, 40, 20], [40, 10]]
    assert ids(loader(tmp_path / "out", 64)) == list(range(250))


def test_by_default_a_giant_row_group_is_cut_up(tmp_path):
    reshard(write_ids(tmp_path / "in", [256_000]), tmp_path / "out")
    assert layout(tmp_path / "out") == [[4000] * 16] * 4


def test_a_shuffle_follows_from_the_seed_and_the_row_count_alone(tmp_path):
    one, many = write_ids(tmp_path / "one", [3000]), write_ids(tmp_path / "many", [7] * 100, [2300])
    reshard(one, tmp_path / "a", shuffle=True)
    reshard(many, tmp_path / "b", shuffle=True, memory="50kB", file_rows=700)
    reshard(one, tmp_path / "c", shuffle=True, seed=1)
    order = column(tmp_path / "a")
    assert order[:2] + order[4:6] == [1032, 2751, 1271, 2253]
    assert sorted(order) == list(range(3000))
    assert column(tmp_path / "b") == order != column(tmp_path / "c")
    assert not (tmp_path / "b" / "_rowfeed_scratch").exists()


def test_every_order_is_equally_likely(tmp_path):
    table, orders = pa.table({"id": range(4)}), Counter()
    store, path = locate(tmp_path / "chunk")
    for seed in range(1200):
        with open(path, "wb") as file:
            shuffle.scatter([table], np.arange(4), Shuffled(seed), 2, file)
        rows = pa.concat_tables(shuffle.gather([store.find(path)], Shuffled(seed), range(2), 2, table.schema, 4, 1000))
        orders[tuple(rows["id"].to_pylist())] += 1
    assert len(orders) == 24
    # With 23 degrees of freedom, chi-squared exceeds 50 once in a thousand times.
    assert sum((count - 50) ** 2 / 50 for count in orders.values()) < 50


def test_a_shuffle_cures_data_that_is_sorted_by_label(tmp_path):
    source = write(tmp_path / "in.parquet", {"label": np.repeat(np.arange(10), 2000)}, row_group_size=500)
    reshard(source, tmp_path / "out", shuffle=True, memory="400kB")
    for batch in loader(tmp_path / "out", 1000):
        assert np.abs(np.bincount(batch["label"], minlength=10) - 100).max() < 45


def test_chunks_are_sized_by_decoded_text_and_not_by_its_dictionary(tmp_path, monkeypatch):
    source = write(tmp_path / "in.parquet", {"text": ["a" * 1000, "b" * 1000] * 1000})
    sizes, scatter = [], shuffle.scatter

    def measured(tables, *arguments):
        tables = list(tables)
        sizes.append(sum(table.nbytes for table in tables))
        scatter(tables, *arguments)

    monkeypatch.setattr(shuffle, "scatter", measured)
    reshard(source, tmp_path / "out", shuffle=True, memory=1_000_000)
    assert sum(sizes) > 2_000_000
    assert max(sizes) < 1_000_000 / 7


@pytest.mark.parametrize("text", [False, True])
def test_a_kill_at_any_moment_of_a_shuffle_is_survived(tmp_path, text):
    source = write_ids(tmp_path / "in", [25, 15])
    if text:
        (source := tmp_path / "in.csv").write_text("\n".join(["id", *map(str, range(40))]))
    out, options = tmp_path / "out", {"shuffle": True, "memory": 3000, "file_rows": 20}
    with snapshots(out, tmp_path / "killed") as copies:
        reshard(source, out, processes=0, **options)
    assert max(len(list(copy.glob("*/*.pieces"))) for copy in copies) > 1
    for copy in copies:
        for worker in (2, 0, 1):
            reshard(source, copy, worker_id=worker, num_workers=3, **options)
        assert contents(copy) == contents(out)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"unique": ["id", "key", "half", "when", "price"], "group_by": ["view", "size", "day"]}],
)
def test_types_and_values_are_kept(tmp_path, options):
    table = pa.table(
        {
            "id": range(4),
            "key": pa.array([2**64 - 1, None, 0, 1], pa.uint64()),
            "half": np.array([1, np.nan, -0.0, np.inf], np.float16),
            "text": pa.array(["é", None, "", "a"], pa.large_string()),
            "view": pa.array(["b" * 20, None, "", "a"], pa.string_view()),
            "kind": pa.array(["x", "y", None, "x"]).dictionary_encode(),
            "size": pa.DictionaryArray.from_arrays([1, 0, 1, 2], ["S", "M", "L"], ordered=True),
            "when": pa.array([1, None, 2, 3], pa.timestamp("ns", "Europe/Paris")),
            "price": pa.array([1, 2, None, 3], pa.decimal128(9, 2)),
            "lists": [[[1], None], [], None, [[]]],
            "map": pa.array([{"a": 1}, {}, None, {"b": None}], pa.map_(pa.string(), pa.int8())),
            "chat": [[{"role": "user"}], None, [], [None]],
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16, dtype=np.uint8).reshape(4, 2, 2)),
            "nothing": pa.nulls(4),
        }
    )
    source = write(tmp_path / "in" / "day=7" / "a.parquet", table, row_group_size=3)
    reshard(tmp_path / "in", tmp_path / "out", **options)
    result = pq.read_table(tmp_path / "out")
    written = [pa.string() if kind == pa.string_view() else kind for kind in pq.read_schema(source).types]
    assert result.schema.types == [*written, pa.int32()]
    rows = sorted(result.to_pylist(), key=lambda row: row["id"])
    assert comparable(rows) == comparable([{**row, "day": 7} for row in table.to_pylist()])


@pytest.mark.parametrize("shuffled", [False, True])
def test_columns_filters_and_no_rows(tmp_path, shuffled):
    source = write(tmp_path / "in.parquet", {"id": range(9), "other": range(9)})
    for least in (6, 9):
        dataset = rf.ParquetDataset(source, where=pc.field("other") >= least)
        reshard(dataset, tmp_path / str(least), shuffle=shuffled, columns=["id"], compression="zstd")
        assert pq.read_table(tmp_path / str(least)).sort_by("id").to_pydict() == {"id": list(range(least, 9))}


def test_real_files_keep_their_rows(tmp_path, corpus):
    def rows(path):
        return sorted(
            repr(comparable(row)) for batch in loader(path, 10_000, output="arrow") for row in batch.to_pylist()
        )

    names = [
        "alltypes_plain.snappy",
        "nested_maps.snappy",
        "nonnullable.impala",
        "list_columns",
        "fixed_length_decimal",
    ]
    for name in names:
        source = next(corpus.rglob(f"{name}.parquet"))
        reshard(source, tmp_path / name, shuffle=True)
        assert rows(tmp_path / name) == rows(source), name


def test_a_shuffle_from_and_to_an_object_store(tmp_path, s3):
    source, options = write_ids(tmp_path / "in", [60], [40]), {"shuffle": True, "memory": 8000, "file_rows": 50}
    reshard(source, tmp_path / "out", **options)
    reshard(s3.upload(source, "in"), s3.url("out"), storage_options=s3.options, **options)
    assert s3.contents("out") == contents(tmp_path / "out")


@pytest.mark.parametrize(
    ("output", "options", "error", "message"),
    [
        ("in", {"overwrite": True}, ValueError, "holds the input"),
        ("in/part-0.parquet", {}, ValueError, "is a file"),
        ("out", {"shuffle": True, "seed": 1}, rf.JobError, "seed was 0, and is now 1"),
        ("new", {"delimiter": ";"}, ValueError, "delimiter does not apply"),
        ("new", {"columns": ["idd"]}, ValueError, "Did you mean 'id'"),
        ("new", {"memory": "much"}, ValueError, "memory must be"),
    ],
)
def test_mistakes_are_named_and_change_nothing(tmp_path, output, options, error, message):
    source = write_ids(tmp_path / "in", [5])
    reshard(source, tmp_path / "out", shuffle=True)
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        reshard(source, tmp_path / output, **options)
    assert contents(tmp_path) == before


def test_the_command_does_what_the_function_does(tmp_path, capsys):
    source = write_ids(tmp_path / "in", [50], [50])
    reshard(source, tmp_path / "function", shuffle=True, seed=3, memory="1MiB", file_rows=30)
    flags = ["--shuffle", "--seed=3", "--memory=1MiB", "--file-rows=30", "--num_workers=2"]
    for worker in "01":
        arguments = [*sorted(map(str, source.iterdir())), str(tmp_path / "command"), *flags, "--worker-id", worker]
        assert main(["reshard", *arguments]) == 0
    assert "complete: 100 rows" in capsys.readouterr().out
    assert contents(tmp_path / "command") == contents(tmp_path / "function")


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_schemas_metadata_is_kept(tmp_path, shuffled):
    features = b'{"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}'
    pq.write_table(pa.table({"label": [0, 1]}, metadata={"huggingface": features}), tmp_path / "a.parquet")
    reshard(tmp_path / "a.parquet", tmp_path / "out", shuffle=shuffled)
    (part,) = (tmp_path / "out").glob("*.parquet")
    assert json.loads(pq.read_schema(part).metadata[b"huggingface"]) == json.loads(features)
