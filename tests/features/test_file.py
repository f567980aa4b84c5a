"""The file of saved features."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_same_batch, comparable, one_batch

import rowfeed as rf

FROZEN = Path(__file__).with_name("frozen")


def test_version_1_gives_the_batch_that_it_gave():
    rows, expected = json.loads((FROZEN / "request.json").read_text()).values()
    rows = [row | {"time": datetime.datetime.fromisoformat(row["time"])} for row in rows]
    features = rf.Features.load(FROZEN / "version-1.json")
    batch = {key: [str(value.dtype), comparable(value.tolist())] for key, value in features(rows).items()}
    assert batch == expected


def test_arguments_in_any_form_are_saved(tmp_path):
    table = pa.table(
        {
            "x": [1.0, None],
            "time": pa.array([1, 2], pa.timestamp("ns")),
            "raw": pa.array([b"\xff\0", None], pa.binary(2)),
            "price": [Decimal("1.10"), Decimal("2.00")],
        }
    )
    specs = {
        "x": rf.Stack("x", fill=pd.Series({"x": np.inf}), mean=np.array([0.1]), std=pd.Series({"x": 3})),
        "nan": rf.Column("x", fill=np.float32("nan"), shape=1),
        "raw": rf.Column("raw", fill=b"\xfe"),
        **{f"{name} id": rf.Category(name, vocabulary=table[name][:1]) for name in ("time", "raw", "price")},
    }
    rf.Features(table, specs).save(tmp_path / "new" / "features.json")
    json.loads((tmp_path / "new" / "features.json").read_text(), parse_constant=pytest.fail)
    assert_same_batch(rf.Features.load(tmp_path / "new" / "features.json")(table), one_batch(table, specs))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"format": "other"}, "not written by Features.save"),
        ({"version": 2}, "version 2.*Upgrade rowfeed"),
        ({"columns": [["x", {"eval": {"source": "1"}}]]}, "damaged.*eval"),
        ({"columns": [["x", {"Column": {"name": "absent"}}]]}, "damaged.*absent"),
        ({"columns": [["x", {"Tokens": {"name": "site", "tokenizer": "./folder"}}]]}, "lacks the definition"),
        ({"schema": [["x", {"memory_map": ["file"]}]]}, "damaged.*no type"),
        ({"findings": 1}, "damaged"),
        ({"findings": {}}, "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, problem):
    (path := tmp_path / "f.json").write_text(json.dumps(json.loads((FROZEN / "version-1.json").read_text()) | change))
    with pytest.raises(rf.DataError, match=f"f.json.*{problem}"):
        rf.Features.load(path)


def test_a_file_that_is_cut_missing_or_saved_by_an_editor(tmp_path):
    text, path = (FROZEN / "version-1.json").read_text(), tmp_path / "f.json"
    with pytest.raises(FileNotFoundError, match=r"f\.json"):
        rf.Features.load(path)
    path.write_text(text[:200])
    with pytest.raises(rf.DataError, match="damaged"):
        rf.Features.load(path)
    path.write_text(json.dumps(json.loads(text), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert repr(rf.Features.load(path)) == repr(rf.Features.load(FROZEN / "version-1.json"))
