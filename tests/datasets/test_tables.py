"""Tables in memory as sources. The reference is the same rows in Parquet."""

import datetime
import pickle
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import comparable, ids, loader, one_batch, run_python, write

import rowfeed as rf

pd, pl, datasets = map(pytest.importorskip, ("pandas", "polars", "datasets"))

ROWS = 300


def column(make, kind=None, nulls=True):
    return pa.array([None if nulls and row % 7 == 3 else make(row) for row in range(ROWS)], kind)


COMMON = pa.table(
    {
        "id": np.arange(ROWS),
        "x": column(lambda row: row / 4, pa.float32()),
        "small": column(lambda row: row % 100, pa.int8(), nulls=False),
        "flag": column(lambda row: row % 3 == 0),
        "text": column(lambda row: "é" * (row % 20)),
        "bytes": column(lambda row: bytes(row % 30)),
        "time": column(lambda row: row * 1000, pa.timestamp("us")),
        "tokens": column(lambda row: list(range(row % 5))),
        "vector": column(lambda row: [row, 0.5], nulls=False),
        "point": column(lambda row: {"a": row / 2, "name": str(row)}),
        "chat": column(lambda row: [{"role": "user", "content": None if row % 2 else str(row)}] * (row % 3)),
    }
)
RARE = pa.table(
    {
        "seconds": column(lambda row: row, pa.timestamp("s")),
        "day": column(lambda row: datetime.date(2020, 1, 1 + row % 28), pa.date64()),
        "half": column(np.float16, pa.float16()),
        "money": column(lambda row: Decimal(row) / 4, pa.decimal128(9, 2)),
        "kind": column(lambda row: "abc"[row % 3]).dictionary_encode(),
        "coded": column(lambda row: row % 3).dictionary_encode(),
        "view": column(lambda row: "v" * (row % 30), pa.string_view()),
        "views": column(lambda row: ["v" * (row % 30)], pa.list_(pa.string_view())),
        "fixed": column(lambda row: bytes([row % 256, 1]), pa.binary(2)),
        "pair": column(lambda row: [row, 1], pa.list_(pa.int16(), 2), nulls=False),
        "deep": column(lambda row: [[row], [], None]),
        "map": column(lambda row: [("k", row)] * (row % 2), pa.map_(pa.string(), pa.int32())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(ROWS * 6.0).reshape(ROWS, 2, 3)),
        "json": column(lambda row: f"[{row}]").cast(pa.json_()),
        "nothing": pa.nulls(ROWS),
    }
)


def rechunked(table, *cuts):
    """The same rows in chunks that share no memory."""
    pieces = (table[start:stop] for start, stop in pairwise([0, *cuts, len(table)]))
    return pa.concat_tables(pickle.loads(pickle.dumps(piece)) for piece in pieces)


def plain(source, **options):
    """All batches as Python values, with their types."""
    batches = loader(source, 64, nulls="mask", **options)
    if options.get("output") == "arrow":
        return [(batch.schema, comparable(batch.to_pylist())) for batch in batches]
    return [
        {
            key: (values.dtype, comparable(values.tolist())) if isinstance(values, np.ndarray) else comparable(values)
            for key, values in batch.items()
        }
        for batch in batches
    ]


def assert_as_parquet(source, path):
    for options in {}, {"shuffle": True}, {"shuffle": "full"}, {"output": "arrow"}, {"rank": 1, "world_size": 3}:
        assert plain(source, **options) == plain(path, **options)
    ours, theirs = rf.ParquetDataset(source), rf.ParquetDataset(path)
    assert ours.schema == theirs.schema
    assert ours.head(9).to_pylist() == theirs.head(9).to_pylist()
    assert ours.describe() == theirs.describe()


def state_of(source):
    return loader(source, 8, nulls="mask").state_dict()


@pytest.mark.parametrize("table", [COMMON, RARE], ids=["common", "rare"])
def test_an_arrow_table_gives_the_batches_of_its_parquet(table, tmp_path):
    path = write(tmp_path / "a.parquet", table)
    assert_as_parquet(table, path)
    assert_as_parquet(rechunked(table, 1, 1, 70, 201), path)
    assert_as_parquet(table[33:].to_batches()[0], write(tmp_path / "b.parquet", table[33:]))


def test_a_pandas_frame_gives_the_batches_of_its_parquet(tmp_path):
    frame = COMMON.to_pandas().assign(
        kind=pd.Categorical(list("abc") * 100), grade=pd.Categorical([3, 1, None] * 100), n=pd.array([1, None] * 150)
    )
    for each in frame, frame[frame.id % 2 == 0], frame.set_index("small"):
        each.to_parquet(tmp_path / "a.parquet")
        assert_as_parquet(each, tmp_path / "a.parquet")


def test_a_polars_frame_gives_the_batches_of_its_parquet(tmp_path):
    frame = pl.from_arrow(COMMON).with_columns(kind=pl.col("text").cast(pl.Categorical))
    frame = pl.concat([frame[100:], frame[:100]], rechunk=False)
    frame.write_parquet(tmp_path / "a.parquet")
    assert_as_parquet(frame, tmp_path / "a.parquet")


@pytest.mark.parametrize("chunk_rows", [ROWS, 90, 7])
def test_a_hugging_face_dataset_has_its_select_filter_and_shuffle_applied(chunk_rows, tmp_path):
    whole = datasets.Dataset(rechunked(COMMON, *range(chunk_rows, ROWS, chunk_rows)))
    dataset = whole.filter(lambda row: row["id"] % 5).shuffle(seed=1).select([*range(200), 3, 3])
    rows = dataset.with_format("arrow")[:]
    assert_as_parquet(dataset, write(tmp_path / "a.parquet", rows))
    assert state_of(dataset) == state_of(rows) != state_of(dataset.shuffle(seed=2))


def test_hugging_face_features_are_read_as_they_are_stored(tmp_path):
    features = datasets.Features(image=datasets.Array2D((2, 2), "float32"), y=datasets.ClassLabel(names=["no", "yes"]))
    rows = {"image": np.arange(40.0).reshape(10, 2, 2), "y": [0, 1] * 5}
    dataset = datasets.Dataset.from_dict(rows, features).shuffle(seed=0)
    dataset.to_parquet(tmp_path / "a.parquet")
    assert_as_parquet(dataset, tmp_path / "a.parquet")
    rf.reshard(dataset, tmp_path / "out", progress=False)
    assert b'"yes"' in pq.read_table(tmp_path / "out").schema.metadata[b"huggingface"]


def test_a_hugging_face_format_is_applied_or_refused():
    dataset = datasets.Dataset.from_dict({"x": [1, 2], "y": [3, 4]})
    assert list(one_batch(dataset.with_format("numpy", columns=["x"]))) == ["x"]
    assert one_batch(dataset.with_format(None, columns=["x"]), {"m": rf.Stack("*")})["m"].tolist() == [[1], [2]]
    assert list(one_batch(dataset.with_format("numpy", columns=["x"], output_all_columns=True))) == ["x", "y"]
    for changed in dataset.with_transform(dict), dataset.with_format("numpy", dtype="float16"):
        with pytest.raises(ValueError, match=r"with_format\(None\)"):
            one_batch(changed)
        assert one_batch(changed.with_format(None))["x"].tolist() == [1, 2]


def labelled(*names):
    label = datasets.ClassLabel(names=list(names))
    features = datasets.Features(id=datasets.Value("int64"), y=label, box={"tags": datasets.Sequence(label)})
    return datasets.Dataset.from_dict({"id": [0, 1], "y": [0, 1], "box": [{"tags": [0]}] * 2}, features)


@pytest.mark.parametrize("stored", [False, True])
def test_label_names_must_agree(tmp_path, stored):
    def joined(*tables):
        for number, table in enumerate(tables):
            table.to_parquet(tmp_path / f"{number}.parquet")
        return rf.ParquetDataset(tmp_path if stored else list(tables))

    first, swapped = labelled("cat", "dog"), labelled("dog", "cat")
    grown = joined(first, labelled("cat", "dog", "eel"))
    assert grown.label_names("y") == grown.label_names("box.tags") == ["cat", "dog", "eel"]
    with pytest.raises(ValueError, match="no column 'id' with label names"):
        grown.label_names("id")
    for name in "y", "box":
        with pytest.raises(rf.DataError, match=r"label 0 is 'cat' in .*0.*, but 'dog' in .*1"):
            one_batch(joined(first, swapped), [name])
    assert ids([one_batch(joined(first, swapped), ["id"])]) == [0, 1, 0, 1]
    aligned = swapped.align_labels_with_mapping({"cat": 0, "dog": 1}, "y")
    assert one_batch(joined(first, aligned), ["y"])["y"].tolist() == [0, 1, 1, 0]


def test_label_names_must_agree_in_a_mix_unless_its_sources_are_other_tasks():
    def mixed(names, columns):
        return one_batch(rf.Mix([(labelled("cat", "dog"), 1), (labelled(*names), 1)], rows=4), columns)

    with_source = {"y": "y", "source": rf.SourceIndex()}
    for names, columns in (["dog", "cat"], with_source), (["bad", "good"], ["y"]):
        with pytest.raises(rf.DataError, match="label 0 is 'cat' in source 0"):
            mixed(names, columns)
    assert sorted(mixed(["bad", "good"], with_source)["y"]) == [0, 0, 1, 1]
    assert sorted(mixed(["dog", "cat"], ["id"])["id"]) == [0, 0, 1, 1]


@pytest.mark.parametrize("stored", [False, True])
def test_a_pandas_index_is_no_feature(tmp_path, stored):
    def source(frame):
        frame.to_parquet(tmp_path / "a.parquet")
        return rf.ParquetDataset(tmp_path if stored else frame)

    frame = pd.DataFrame({"user": [9, 3, 4], "day": [5, 1, 2], "a": [0.5, 0, 1.5]})
    indexed = source(frame.set_index(["user", "day"]))
    assert list(one_batch(indexed)) == ["a", "user", "day"]
    assert one_batch(indexed, {"x": rf.Stack(["*", "day"])})["x"].tolist() == [[0.5, 5], [0, 1], [1.5, 2]]
    shuffled = source(frame.iloc[[2, 0, 1]])
    assert list(one_batch(shuffled)) == list(shuffled.describe()) == shuffled.head().column_names == list(frame)


@pytest.mark.parametrize("kind", [pa.ListViewArray, pa.LargeListViewArray])
def test_list_views_in_any_order_and_at_any_depth(kind):
    views = kind.from_arrays([3, 0, 1, 0, 2], [2, 1, 3, 0, 2], range(5), mask=pa.array([False] * 4 + [True]))
    lists = pa.ListArray.from_arrays([0, 2, 2, 3, 4, 5], views)
    table = pa.table({"views": views, "lists": lists, "structs": pa.StructArray.from_arrays([views], ["v"])})
    for each in table, table[1:], rechunked(table, 2):
        assert one_batch(each, output="arrow").to_pylist() == each.to_pylist()
    assert one_batch(table, [rf.Ragged("views")])["views"].tolist() == [3, 4, 0, 1, 2, 3]


def test_polars_wide_integers_are_no_fault_until_they_are_read(tmp_path):
    wide = pl.Series([1, 2**100], dtype=pl.Int128)
    pairs = pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int32, 2))
    frame = pl.DataFrame({"wide": wide, "lists": wide.reshape((2, 1)).arr.to_list(), "pairs": pairs})
    frame.write_parquet(tmp_path / "a.parquet")
    for source in frame, tmp_path:
        assert one_batch(source, ["pairs"])["pairs"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(rf.DataError, match=r"'wide'.*Int128"):
        one_batch(frame, ["wide"])
    assert [int.from_bytes(each, "little") for each in one_batch(tmp_path, ["wide"])["wide"]] == [1, 2**100]


def test_a_dict_of_arrays_is_a_table():
    cube = np.arange(24, dtype="float32").reshape(4, 3, 2)
    arrays = {
        "cube": cube,
        "matrix": cube[:, :, 0],
        "y": np.arange(8)[::2],
        "word": list("abcd"),
        "s": pd.Series([7] * 4),
    }
    batch = one_batch(rf.ParquetDataset(arrays, where=pc.field("y") > 0))
    for name, values in arrays.items():
        assert np.array_equal(batch[name], values[1:])
    for shape in (2,), (1, 2):
        masked = np.ma.array([1.0, 2.0], mask=[False, True]).reshape(shape)
        assert np.array_equal(one_batch({"x": masked})["x"], masked.filled(np.nan), equal_nan=True)
    with pytest.raises(ValueError, match="'y' has 4 and 'z' has 1"):
        one_batch({"y": arrays["y"], "z": [1]})


def test_a_dataset_on_disk_is_pickled_by_its_files(tmp_path):
    datasets.Dataset.from_dict({"id": np.arange(100_000)}).save_to_disk(tmp_path / "saved")
    pickled = pickle.dumps(rf.ParquetDataset(datasets.load_from_disk(tmp_path / "saved").select([7, 99_999, 2])))
    assert len(pickled) < 20_000
    assert ids(loader(pickle.loads(pickled), 2)) == [7, 99_999, 2]


def test_filters_and_splits_over_several_row_groups(tmp_path):
    number = np.arange(150_000)
    table = pa.table({"id": number, "n": pa.array(number % 9, mask=number > 140_000), "s": (number % 11).astype(str)})
    path = write(tmp_path / "a.parquet", table, row_group_size=20_000)
    backwards = datasets.Dataset(rechunked(table.take(number[::-1]), 999, 70_000)).select(number[::-1])
    for where in pc.field("n") == 3, pc.field("n").is_null(), pc.field("s").isin(["7"]) & (pc.field("id") > 65_000):
        theirs = rf.ParquetDataset(path, where=where)
        for source in rechunked(table, 999, 70_000), backwards:
            ours = rf.ParquetDataset(source, where=where)
            assert ours.vocabulary("s") == theirs.vocabulary("s")
            for by in rf.RowIndex(), "id":
                parts = [one_batch(each.split(0.3, by=by)[1], ["id"])["id"] for each in (ours, theirs)]
                assert np.array_equal(*parts)
    assert state_of(backwards) == state_of(table)
    shares = [ids(loader(table, 999, columns=["id"], shuffle=True, rank=rank, world_size=2)) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == number.tolist()
    with pytest.raises(rf.DataError, match="Table 0, row 140001, column 'n'"):
        list(loader(table, 4096))


def test_a_list_of_tables_is_like_a_list_of_files():
    tables = [pd.DataFrame({"id": np.int32([0, 1])}), pl.DataFrame({"id": [2]}), pa.table({"id": [3, 4]})]
    assert ids(loader(tables, 2)) == [0, 1, 2, 3, 4]
    assert rf.ParquetDataset(tables).files == []
    assert repr(rf.ParquetDataset(tables)) == "ParquetDataset(5 rows, in memory)"
    assert sorted(ids(loader(rf.Mix([(tables[2], 2), (tables[1], 1)], rows=3), 2))) == [2, 3, 4]


def test_a_table_with_no_rows():
    for empty in COMMON[:0], COMMON.to_pandas()[:0], datasets.Dataset(COMMON).filter(lambda row: False):
        assert list(loader(empty, 4)) == []
        assert rf.ParquetDataset(empty).head().column_names == COMMON.column_names


def test_a_state_notices_any_changed_value_but_not_chunks():
    for table in COMMON, RARE:
        assert state_of(rechunked(table, 5, 6, 250)) == state_of(table)
        states = [state_of(table)]
        for place, name in enumerate(table.column_names):
            swapped = pa.chunked_array([table[name].chunk(0)[rows] for rows in np.s_[:151, 152:153, 151:152, 153:]])
            if swapped != table[name]:
                states.append(state_of(table.set_column(place, name, swapped)))
        assert len({str(state) for state in states}) == len(states) >= table.num_columns
    with pytest.raises(rf.StateError):
        loader(pa.table({"id": [1, 2]}), 8).load_state_dict(state_of(pa.table({"id": [1, 3]})))


def test_a_large_table_is_sampled_in_every_column(monkeypatch):
    monkeypatch.setattr("rowfeed._tables.memory.footers._DIGESTED_BYTES", 8000)
    table = pa.table({"flag": np.zeros(ROWS, bool), "vector": [[0.0] * 50] * ROWS})
    others = table.set_column(0, "flag", [np.arange(ROWS) == 99]), table.set_column(1, "vector", [[[1.0] * 50] * ROWS])
    assert state_of(rechunked(table, 77)) == state_of(table) not in map(state_of, others)


def test_a_store_and_a_job_notice_a_change_that_the_sample_misses(monkeypatch, tmp_path):
    monkeypatch.setattr("rowfeed._tables.memory.footers._DIGESTED_BYTES", 8000)
    number = np.arange(200_000)
    table, changed = pa.table({"id": number}), pa.table({"id": np.where(number == 99_999, -1, number)})
    assert state_of(table) == state_of(changed)
    for each in table, changed:
        batches = loader(each, 4096, shuffle="full", memory="1MiB", store=tmp_path / "store")
        assert sum(ids(batches)) == pc.sum(each["id"]).as_py()
    assert any((tmp_path / "store").iterdir())
    rf.reshard(table, tmp_path / "out", progress=False)
    with pytest.raises(rf.JobError):
        rf.reshard(changed, tmp_path / "out", progress=False)


def test_another_process_has_the_same_state_and_imports_no_library():
    script = """
        import json, sys
        import pyarrow as pa
        import rowfeed as rf

        class NoPandas:  # PyArrow imports it wherever it is installed
            def find_spec(self, name, *rest):
                if name == "pandas":
                    raise ImportError(name)

        sys.meta_path.insert(0, NoPandas())
        loader = rf.Loader(pa.table({"id": [1, 2, 3], "s": ["a", None, "c"]}), 8, output="numpy")
        print(json.dumps(loader.state_dict()["data"]), len(list(loader)), {"polars", "datasets"} & set(sys.modules))
    """
    data = state_of(pl.DataFrame({"id": [1, 2, 3], "s": ["a", None, "c"]}))["data"]
    assert run_python(script).stdout == f'"{data}" 1 set()\n'
    # Saved states hold it.
    assert data[:32] == "1b68a80b6081f3be1cb84df490f0d501"


def test_arrow_memory_is_not_copied():
    rows = 4_000_000
    text = pa.repeat("twelve bytes", rows)
    table = pa.Table.from_batches(pa.table({"id": np.arange(rows), "s": text}).to_batches(100_000))
    # To make a fingerprint, older versions pickle the whole table once for each chunk.
    shuffled = datasets.Dataset(table, fingerprint="whole").select(np.arange(rows)[::-97], new_fingerprint="some")
    default = pa.default_memory_pool()
    for source in table, shuffled:
        pa.set_memory_pool(pool := pa.proxy_memory_pool(default))
        POOLS.append(pool)
        try:
            with loader(source, 1000, memory="16MiB", threads=0) as batches:
                assert len(next(iter(batches))["s"]) == 1000
        finally:
            pa.set_memory_pool(default)
        assert pool.max_memory() < table.nbytes / 8


POOLS = []  # a pool must outlive its buffers


@pytest.mark.skipif(int(pd.__version__.split(".")[0]) < 3, reason="pandas 2 writes in place")
def test_a_later_change_to_a_frame_is_not_read():
    frame = pd.DataFrame({"id": [1, 2]})
    batches = loader(frame, 2)
    frame.loc[0, "id"] = 9
    assert ids(batches) == [1, 2]


def test_a_column_that_arrow_or_parquet_cannot_hold_fails_only_if_it_is_read():
    union = pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])])
    for source in (
        pd.DataFrame({"odd": [1, "a"], "id": [1, 2]}),
        pd.DataFrame({"odd": [1j, 2j], "id": [1, 2]}),
        pl.DataFrame({"odd": [object(), object()], "id": [1, 2]}),
        pa.table({"odd": union, "id": [1, 2]}),
    ):
        with pytest.raises(rf.DataError, match=r"Column 'odd' of the table cannot be read.*columns="):
            loader(source, 2)
        assert ids(loader(source, 2, columns=["id"])) == [1, 2]
    twice = pa.table([[1], ["a"], [2]], names=["odd", "odd", "id"])
    with pytest.raises(rf.DataError, match="two columns named 'odd'"):
        loader(twice, 2)
    assert ids(loader(twice, 2, columns=["id"])) == [2]


def test_what_is_not_one_table_says_how_to_get_one():
    dataset = datasets.Dataset(COMMON)
    for source, repair in [
        (datasets.DatasetDict(train=dataset), r"source\['train'\]"),
        (dataset.to_iterable_dataset(), "streaming=True"),
        (pl.from_arrow(COMMON).lazy(), "collect"),
        (COMMON.to_reader(), "read_all"),
        (["a.parquet", COMMON], "only tables or only paths"),
    ]:
        with pytest.raises(TypeError, match=repair):
            loader(source, 2)
    with pytest.raises(ValueError, match="cache= is for files"):
        rf.ParquetDataset(COMMON, cache="folder")
    with pytest.raises(rf.DataError, match="no columns"):
        rf.ParquetDataset(pd.DataFrame())


class TestJobs:
    @pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame, datasets.Dataset.from_dict])
    def test_preprocess_takes_rows_and_notices_another_table(self, make, tmp_path):
        def run(last):
            table = make({"a": [1, last], "b": [3, 4], "c": [5, 6]})
            rf.preprocess(table, tmp_path, fn=lambda rows: {"y": rows["a"]}, keep=["c"], processes=0, progress=False)

        run(2)
        run(2)
        assert pq.read_table(tmp_path).to_pydict() == {"c": [5, 6], "y": [1, 2]}
        with pytest.raises(rf.JobError):
            run(3)

    def test_without_fn_a_table_is_still_rows(self, tmp_path):
        rows = {"a": [1, 2], "b": [3, 4], "c": [5, 6]}
        rf.preprocess(pa.table(rows), tmp_path / "arrow", processes=0, progress=False)
        assert pq.read_table(tmp_path / "arrow").to_pydict() == rows
        transformed = datasets.Dataset.from_dict(rows).with_transform(lambda batch: {"z": batch["b"]})
        rf.preprocess(transformed, tmp_path / "items", processes=0, progress=False)
        assert pq.read_table(tmp_path / "items").to_pydict() == {"z": [3, 4]}

    def test_worker_processes_and_appended_tables(self, tmp_path):
        def same(rows):
            return rows

        options = {"fn": same, "batch_format": "arrow", "task_size": 64, "progress": False}
        rf.preprocess(COMMON[:200], tmp_path, processes=1, **options)
        rf.preprocess([COMMON[:200], COMMON[200:]], tmp_path, processes=0, append=True, **options)
        assert plain(tmp_path) == plain(COMMON)

    @pytest.mark.parametrize("shuffle", [False, True])
    def test_reshard(self, shuffle, tmp_path):
        for name, source in ("ours", rechunked(RARE, 9)), ("theirs", write(tmp_path / "a.parquet", RARE)):
            rf.reshard(source, tmp_path / name, shuffle=shuffle, file_rows=100, progress=False)
        assert plain(tmp_path / "ours", output="arrow") == plain(tmp_path / "theirs", output="arrow")
