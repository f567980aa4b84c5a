"""A feature is the same whichever way a writer has stored its numbers and their gaps."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import comparable, one_batch, write

import rowfeed as rf

NAN = float("nan")


@pytest.fixture(params=["plain", "dictionary", "brotli", "table"])
def stored(request, tmp_path):
    """Makes a source of some columns, for each way in which values reach a window."""
    options = {"plain": {"use_dictionary": False}, "brotli": {"compression": "brotli"}}.get(request.param, {})

    def source(**columns):
        return pa.table(columns) if request.param == "table" else write(tmp_path / "0.parquet", columns, **options)

    return source


@pytest.mark.parametrize("kind", ["int64", "float64"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_stack_standardizes_before_it_casts(stored, kind, dtype):
    times = (1_700_000_000 + np.arange(600)).astype(kind)
    spec = rf.Stack(["time"], mean=times.mean(), std=times.std(), dtype=dtype)
    found = one_batch(stored(time=times), {"k": spec})["k"][:, 0]
    np.testing.assert_array_equal(found, ((times - times.mean()) / times.std()).astype(dtype), strict=True)


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()], ids=str)
@pytest.mark.parametrize("gap", [NAN, None])
def test_nan_is_missing_for_fill_and_mask(stored, kind, gap):
    source = stored(x=pa.array([1, NAN, gap, 4], kind), lists=pa.array([[1, NAN], [], [gap], [4]], pa.list_(kind)))
    specs = {
        "filled": rf.Column("x", fill=-1),
        "whole": rf.Column("x", fill=-1, dtype="int32"),
        "masked": rf.Column("x", mask=True),
        "stack": rf.Stack(["x"], fill=3, mean=1, mask=True),
        "padded": rf.Padded("lists", value=-1),
        "ragged": rf.Ragged("lists", fill=-1),
    }
    batch = {key: values.tolist() for key, values in one_batch(source, specs).items()}
    assert batch["filled"] == batch["whole"] == [1, -1, -1, 4]
    assert batch["masked_mask"] == [True, False, False, True]
    assert batch["stack"] == [[0], [2], [2], [3]]
    assert batch["stack_mask"] == [[True], [False], [False], [True]]
    assert batch["padded"] == [[1, -1], [-1, -1], [-1, -1], [4, -1]]
    assert batch["padded_mask"] == [[True, False], [False, False], [False, False], [True, False]]
    assert batch["ragged"] == [1, -1, -1, 4]


@pytest.mark.parametrize("make", [pd.DataFrame, dict])
def test_nan_is_missing_in_frames_and_arrays(make):
    batch = one_batch(make({"x": np.array([1, NAN])}), {"k": rf.Column("x", fill=-1, mask=True)})
    assert (batch["k"].tolist(), batch["k_mask"].tolist()) == ([1, -1], [True, False])


def test_tables_keep_nan_where_no_spec_is_given(stored):
    source = stored(x=pa.array([1, NAN, None]))
    assert comparable(one_batch(source, output="arrow")["x"].to_pylist()) == [1, "nan", None]
    assert comparable(one_batch(source, output="pandas")["x"].tolist()) == [1, "nan", "nan"]


@pytest.mark.parametrize("vocabulary", [[5, 3007], [5.0, 3007.0], np.array([5.0, 3007.0])], ids=repr)
@pytest.mark.parametrize("kind", ["int64", "float32", "float64"])
def test_a_whole_float_has_the_id_of_its_integer(stored, kind, vocabulary):
    values = pa.array([3007, 5, 8, None, None if kind == "int64" else NAN], kind)
    specs = {"known": rf.Category("id", vocabulary=vocabulary), "hashed": rf.Category("id", buckets=1000)}
    batch = one_batch(stored(id=values), specs)
    assert batch["known"].tolist() == [2, 1, 0, 0, 0]
    of_integers = one_batch(pa.table({"id": [3007, 5, 8]}), specs)["hashed"].tolist()
    assert batch["hashed"].tolist() == [*of_integers, 0, 0]
