"""Images and audio outside training."""

from pathlib import Path

import pyarrow as pa
import pytest
from media_support import clip, encoded, files_table, photo
from support import assert_same_batch, one_batch

import rowfeed as rf

TABLE = files_table([encoded(photo(60, 40, seed)) for seed in range(3)], sound=[clip(900), None, clip(400, 8000)])
RANDOM = {
    "image": rf.Image("file", (8, 12), crop="random", scale=(0.2, 0.5), flip=True, box=True),
    "sound": rf.Audio("sound", 16_000, on_error="mask"),
}
CENTRAL = RANDOM | {"image": rf.Image("file", (8, 12), box=True)}


def in_job(columns):
    got = []
    rf.preprocess(TABLE, fn=got.append, columns=columns, seed=5, processes=0, progress=False)
    return got[0]


def test_serving_makes_no_random_choice():
    features, rows = rf.Features.load(Path(__file__).with_name("frozen") / "version-1-media.json"), TABLE.to_pylist()
    bare = [row | {"file": bytearray(row["file"]["bytes"])} for row in rows]
    for batch in (features(rows), features(bare), rf.Features(TABLE, RANDOM)(TABLE), in_job(features)):
        assert_same_batch(batch, one_batch(TABLE, CENTRAL))
    for batch in (one_batch(TABLE, features, seed=5), in_job(RANDOM)):
        assert_same_batch(batch, one_batch(TABLE, RANDOM, seed=5))


def test_bytes_and_structs_stand_for_each_other():
    bare = pa.Table.from_pylist([row | {"file": row["file"]["bytes"]} for row in TABLE.to_pylist()])
    for training, rows in (TABLE, bare), (bare, TABLE):
        features = rf.Features(training, CENTRAL)
        for batch in (features(rows), features(rows.to_pylist()), one_batch(rows, features)):
            assert_same_batch(batch, one_batch(TABLE, CENTRAL))


def test_a_damaged_file_is_named():
    with pytest.raises(rf.DataError, match="Row 0, column 'file'"):
        rf.Features(TABLE, CENTRAL)([{"file": b"no image", "sound": None}])
