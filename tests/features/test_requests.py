"""Features give the bits that a loader gives."""

import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from support import assert_same_batch, one_batch, run_python, write
from tokenizer_support import save_tokenizer, tiny_tokenizer

import rowfeed as rf

NUMBERS = [pa.bool_(), pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()]
NUMBERS += [pa.timestamp("us", "UTC"), pa.date32(), pa.decimal128(9, 2)]
TEXT = [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_value(rng, kind, nulls):
    if rng.random() < nulls:
        return None
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return [random_value(rng, kind.value_type, nulls) for _ in range(getattr(kind, "list_size", rng.integers(4)))]
    if pa.types.is_struct(kind):
        return random_row(rng, kind, nulls)
    if kind in TEXT:
        text = pick(rng, ["", "a", "é", "the cat"])
        return text.encode() if kind == pa.binary() else text
    if pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return pick(rng, [0, 1, 7, limits.min, limits.max])
    if pa.types.is_floating(kind):
        return pick(rng, [0.1, -0.0, 7.0, 1e30, np.inf, np.nan, rng.normal()])
    number = int(rng.integers(4))
    if pa.types.is_temporal(kind):
        return pa.scalar(number, kind).as_py()
    return Decimal(number) / 4 if pa.types.is_decimal(kind) else number > 1


def random_row(rng, fields, nulls):
    return {field.name: random_value(rng, field.type, nulls) for field in fields}


def random_case(rng):
    """A schema, and a spec for each of its columns. Every spec has a rule for nulls."""
    kinds, specs, stacked = {}, {}, []
    for number in range(8):
        key = f"c{number}"
        kind, form = pick(rng, NUMBERS + TEXT), pick(rng, ["scalar", "scalar", "list", "fixed", "struct"])
        form = "scalar" if pa.types.is_dictionary(kind) else form
        forms = {"list": pa.list_(kind), "fixed": pa.list_(kind, 2), "struct": pa.struct({"in": kind, "other": kind})}
        kinds[key], name = forms.get(form, kind), f"{key}.in" if form == "struct" else key
        rule = pick(rng, [{"fill": 1}, {"mask": True}, {"dtype": "float32"}, {"dtype": "float16", "fill": 0.5}])
        is_category = rng.random() < (0.7 if kind in TEXT else 0.3)
        if is_category:
            known = [value for value in [random_value(rng, kind, 0)] if value == value]
            ids = pick(rng, [{"vocabulary": known}, {"vocabulary": known, "buckets": 3}, {"buckets": 99}])
            name = rf.Category(name, **ids)
        if kind in TEXT and not is_category:
            specs[key] = name
        elif form == "list" or (form == "fixed" and is_category):
            padded = rf.Padded(name, length=pick(rng, [None, 2]), side=pick(rng, ["left", "right"]), row_mask=True)
            specs[key] = pick(rng, [padded, rf.Ragged(name, **rule)])
        else:
            specs[key] = name if is_category else rf.Column(name, **rule)
            stacked.append(name)
    if stacked:
        rule = pick(rng, [{"mask": True}, {"mean": 3, "std": 7}, {"fill": 2}])
        specs["stack"] = rf.Stack(stacked, dtype="float32", **rule)
    return pa.schema(kinds), specs | {"row": rf.RowIndex()}


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_and_rows(tmp_path, seed):
    schema, specs = random_case(rng := np.random.default_rng(seed))
    training = [random_row(rng, schema, nulls=0) for _ in range(5)]
    rows = [random_row(rng, schema, nulls=0.2) for _ in range(pick(rng, [1, 3, 150]))]
    table = pa.Table.from_pylist(rows, schema)
    # Not every PyArrow can store a null in place of a list of a fixed size.
    expected = one_batch(table if "fixed_size" in str(schema) else write(tmp_path / "new.parquet", table), specs)
    features = rf.Features(pa.Table.from_pylist(training, schema), specs)
    features.save(tmp_path / "features.json")
    for each in (features, rf.Features.load(tmp_path / "features.json")):
        assert_same_batch(each(rows), expected)
        assert_same_batch(each(table), expected)
    assert_same_batch(one_batch(table, each), expected)


DAY = datetime.date(2024, 1, 1)
TRAINING = {
    "age": [30, 40],
    "price": pa.array([1.5, 2.5], pa.float32()),
    "site": ["a", "b"],
    "seen": [[1], [2, 3]],
    "vector": [[1.0, 2.0], [3.0, 4.0]],
    "user": [{"new": True, "unused": 1}] * 2,
    "day": [DAY] * 2,
}
SPECS = {
    "x": rf.Stack(["[ap]*", "user.new"], dtype="float32"),
    "site": rf.Category("site", vocabulary=["a", "b"]),
    "seen": rf.Padded(rf.Category("seen", buckets=10)),
    "vector": "vector",
    "day": "day",
}
ROW = {"age": 1, "price": 2, "site": "b", "seen": [], "vector": [0, 1], "user": {"new": False}, "day": DAY}


@pytest.fixture(scope="module")
def features():
    return rf.Features(TRAINING, SPECS)


def test_types_and_shapes_are_those_of_training(features):
    batch = features([ROW | {"age": None, "site": None, "user": None, "vector": None, "price_too": 1}])
    np.testing.assert_array_equal(batch["x"], [[np.nan, 2, np.nan]])
    assert (batch["site"].tolist(), batch["seen"].shape, batch["vector"].shape) == ([0], (1, 0), (1, 2))
    assert features([])["x"].shape == (0, 3)
    assert "x: float32 [rows, 3]" in repr(features)


def test_rows_as_libraries_give_them(features):
    expected = features([ROW])
    changes = {"age": np.int8(1), "price": torch.tensor(2.0), "site": np.str_("b"), "vector": np.arange(2), "seen": ()}
    flat = {name: value for name, value in ROW.items() if name != "user"} | {"user.new": False}
    for rows in ([ROW | changes], [ROW | {"age": 1.0}], [flat], pd.DataFrame([flat]), pl.DataFrame([ROW])):
        assert_same_batch(features(rows), expected)
    nulls = [ROW | {"age": np.nan, "site": np.nan, "price": pd.NA}]
    for rows in (nulls, pd.DataFrame(nulls)):
        assert_same_batch(features(rows), features([ROW | dict.fromkeys(["age", "site", "price"])]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("age", each) for each in ("1", 1.5, True, 2**70, np.inf, [1])),
        *(("price", each) for each in ("1.5", True, 10**400)),
        *(("site", each) for each in (1, b"a", ["a"], "\ud800")),
        *(("seen", each) for each in (1, "12", ["1"], [1.5], {1: 2})),
        *(("user", each) for each in (1, {}, {"new": 1})),
        *(("day", each) for each in ("2024-01-01", 1, None)),
        ("vector", [1.0]),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_mistyped_value_is_named(features, name, value):
    with pytest.raises(rf.DataError, match=f"(Row 1, c|C)olumn '{name}"):
        features([ROW, ROW | {name: value}])


def test_a_missing_or_mistyped_column_is_named(features):
    lacking = {name.replace("price", "prise"): value for name, value in ROW.items()}
    for rows in ([lacking], pa.Table.from_pylist([lacking])):
        with pytest.raises(rf.DataError, match=r"'price'.*Did you mean 'prise'"):
            features(rows)
    for run in (features, lambda table: one_batch(table, features)):
        with pytest.raises(rf.DataError, match=r"'seen'.* holds string, but .* int64"):
            run(pa.Table.from_pylist([ROW | {"seen": ["1"]}]))
    with pytest.raises(TypeError, match=r"give \[row\]"):
        features(ROW)
    with pytest.raises(TypeError, match="row 0 is None"):
        features([None])


def test_a_loader_of_other_files_keeps_the_types_and_the_members(features, tmp_path):
    rows = [ROW | {"age": 1.0, "price": 0.1, "site": None, "price_too": 5}]
    assert_same_batch(one_batch(write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), features), features(rows))
    with pytest.raises(rf.DataError, match=r"'vector'.* 3 values, not 2"):
        one_batch(pa.Table.from_pylist([ROW | {"vector": [1.0] * 3}]), features)


def test_unknown_values_can_be_errors():
    features = rf.Features(TRAINING, [rf.Category("site", vocabulary=["b", "a"], unknown="error")])
    assert features([{"site": "a"}, {"site": "b"}])["site"].tolist() == [1, 0]
    for value in ("c", None):
        with pytest.raises(rf.DataError, match=f"'site': {value!r} has no id"):
            features([{"site": value}])


def test_sizes():
    known, hashed = rf.Category("site", vocabulary=["a", "b"]), rf.Category("seen", buckets=10)
    both = rf.Category("site", vocabulary=["a"], buckets=4)
    strict = rf.Category("site", vocabulary=["a", "b"], unknown="error")
    specs = {"a": known, "b": rf.Padded(hashed), "c": rf.Stack([both, strict]), "d": "age", "e": rf.Stack(["age"])}
    assert rf.Features(TRAINING, specs).sizes == {"a": 3, "b": 10, "c": [6, 2]}


def test_bfloat16_comes_as_float32():
    features = rf.Features(TRAINING, [rf.Column("price", dtype="bfloat16")])
    assert torch.from_numpy(features([{"price": 0.1}])["price"]).equal(torch.tensor([0.1]).bfloat16().float())
    assert next(iter(rf.Loader(TRAINING, 1, columns=features)))["price"].dtype == torch.bfloat16


def test_a_mix_gives_types_that_hold_all_of_its_sources():
    mix = rf.Mix([({"x": pa.array([1], pa.int8())}, 1), ({"x": [0.5]}, 1)], rows=2)
    assert rf.Features(mix, [rf.Column("x", dtype="float32")])([{"x": 300.5}])["x"].tolist() == [300.5]


def test_tensors_maps_and_long_values():
    table = pa.table(
        {
            "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8, dtype="f4").reshape(2, 2, 2)),
            "nested": [[[1, 2]], [[3, 4]]],
            "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
            "chat": [[{"role": "user"}], None],
            "text": ["x" * 1_000_000, None],
        }
    )
    specs = {**{name: name for name in table.column_names}, "dense": rf.Column("nested")}
    features = pickle.loads(pickle.dumps(rf.Features(table, specs)))
    rows = [row | {"grid": np.reshape(row["grid"], (2, 2))} for row in table.to_pylist()]
    for each in (rows, table):
        assert_same_batch(features(each), one_batch(table, specs))


def test_threads_share_features_and_own_their_batches(features):
    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(lambda age: features([ROW | {"age": age}] * (1 + age % 3)), range(600)))
    assert [batch["x"][-1, 0] for batch in batches] == list(range(600))


def test_serving_needs_no_thread_framework_or_other_file(tmp_path):
    tokenizer = tiny_tokenizer(start_token=True)
    specs = {"ids": rf.Tokens("site", save_tokenizer(tmp_path / "t", tokenizer), eos=True), "age": "age"}
    rf.Features(TRAINING, specs).save(tmp_path / "features.json")
    expected = one_batch({"site": ["the cat", None], "age": [1, 2]}, specs)["ids"].tolist()
    (tmp_path / "t").rename(tmp_path / "gone")
    script = """
        import sys, threading, psutil, pyarrow, rowfeed as rf

        pyarrow.array([1])
        before, threading.Thread.start = psutil.Process().num_threads(), None
        batch = rf.Features.load(sys.argv[1])([{"site": "the cat", "age": 1}, {"site": None, "age": 2}])
        print(batch["ids"].tolist(), psutil.Process().num_threads() - before, "torch" in sys.modules)
    """
    done = run_python(script, tmp_path / "features.json")
    assert done.stdout == f"{expected} 0 False\n", done.stderr


def test_a_tokenizer_drops_no_merges():
    tokenizer = tiny_tokenizer()
    expected = tokenizer.encode("the cat and the rest").ids
    tokenizer.model.dropout = 0.9
    features = rf.Features(TRAINING, [rf.Tokens("site", tokenizer)])
    assert features([{"site": "the cat and the rest"}] * 5)["site"].tolist() == [expected] * 5


EVENTS = pa.table(
    {
        "user": ["a", "a", "a", None, "b", "b"],
        "item": [1, 2, None, 4, 5, 6],
        "price": [0.5, 1.5, 2.5, None, 4.5, 5.5],
        "objects": [[{"box": [n, 1.0], "label": "x", "unused": 0}] * (n % 3) for n in range(6)],
    }
)
ITEMS, NUMBERS_OF_EVENTS = rf.Category("item", buckets=9), rf.Stack(["i*", "price"], fill=0, mean=1)


@pytest.mark.parametrize(
    ("by", "specs"),
    [
        ("user", {"items": rf.Padded(ITEMS), "x": rf.Ragged(NUMBERS_OF_EVENTS), "row": rf.RowIndex()}),
        (None, {"near": rf.Sliding(NUMBERS_OF_EVENTS, [-2, 0, 1], within="user"), "all": rf.Sliding(ITEMS, [-1])}),
        (None, {"boxes": rf.Padded("objects.box"), "labels": rf.Ragged(rf.Category("objects.label", buckets=5))}),
    ],
)
def test_groups_neighbours_and_vectors_come_from_the_requests_rows(by, specs):
    training, source = (rf.Groups(each, by) if by else each for each in (EVENTS[:2], EVENTS))
    features = pickle.loads(pickle.dumps(rf.Features(training, specs)))
    for batch in (features(EVENTS.to_pylist()), features(EVENTS), one_batch(source, features)):
        assert_same_batch(batch, one_batch(source, specs))
    assert not any(len(values) for key, values in features([]).items() if not key.endswith("offsets"))


def test_a_uuid_comes_as_python_gives_it():
    table = pa.table({"user": pa.array([bytes(16), b"a" * 16], pa.uuid())})
    features = rf.Features(table, [rf.Category("user", vocabulary=[b"a" * 16])])
    assert features([{"user": UUID(bytes=b"a" * 16)}, {"user": UUID(int=0)}])["user"].tolist() == [1, 0]


def test_features_of_other_types_are_other_keys_of_a_cache():
    assert len({rf.Features({"x": values}, ["x"]) for values in ([1], [1.5])}) == 2


def test_what_a_request_cannot_give_is_refused():
    with pytest.raises(ValueError, match=r"Groups\(source, by=\['user'\]\)"):
        one_batch(EVENTS, rf.Features(rf.Groups(EVENTS, "user"), ["price"]))
    with pytest.raises(rf.DataError, match="'user' comes again"):
        rf.Features(rf.Groups(EVENTS, "user"), [rf.Padded(ITEMS)])(EVENTS.to_pylist() * 2)
    with pytest.raises(ValueError, match="any size"):
        rf.Features(rf.Groups(EVENTS[:2], "user"), [rf.Column("price")])
    with pytest.raises(TypeError, match="no TokenDataset"):
        rf.Features(rf.TokenDataset({"input_ids": [[1, 2, 3]]}, 2), ["input_ids"])
