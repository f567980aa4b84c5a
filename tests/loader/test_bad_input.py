"""Each mistake gives one error that names its cause, at open where that is possible."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ids, loader, write, write_ids

import rowfeed as rf


def test_a_missing_path_suggests_the_nearest(tmp_path):
    write_ids(tmp_path / "train", [1])
    with pytest.raises(FileNotFoundError, match=r"no file or folder .*trian\. Did you mean 'train'"):
        loader(tmp_path / "trian", 1)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        loader(tmp_path / "*.parquet", 1)


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no Parquet files"):
        loader(tmp_path, 1)


@pytest.mark.parametrize("kept", [0, 3, 4, 11, 100, -9, -1])
def test_a_file_that_is_cut_short(tmp_path, kept):
    path = write(tmp_path / "data.parquet", {"id": np.arange(100)})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(rf.DataError, match=r"data\.parquet.*(cut short|empty|not a Parquet file)"):
        loader(tmp_path, 1)


def test_an_encrypted_file(tmp_path):
    path = write(tmp_path / "data.parquet", {"id": [1]})
    path.write_bytes(path.read_bytes().replace(b"PAR1", b"PARE"))
    with pytest.raises(rf.DataError, match=r"data\.parquet.* is an encrypted Parquet file"):
        loader(tmp_path, 1)


def test_a_footer_beyond_the_limit(tmp_path):
    size = (1 << 30) + 1
    with (tmp_path / "data.parquet").open("wb") as file:
        file.write(b"PAR1")
        file.seek(4 + size)
        file.write(size.to_bytes(4, "little") + b"PAR1")
    with pytest.raises(rf.DataError, match=r"data\.parquet has a footer .* beyond the limit of 1"):
        loader(tmp_path, 1)


def test_nesting_beyond_the_limit(tmp_path):
    value = 1
    for _ in range(65):
        value = {"a": value}
    with pytest.raises(rf.DataError, match=r"data\.parquet.*64"):
        loader(write(tmp_path / "data.parquet", {"deep": [value]}), 1)


def test_a_file_that_is_not_parquet(tmp_path):
    (tmp_path / "data.parquet").write_bytes(np.random.default_rng(0).bytes(1000))
    with pytest.raises(rf.DataError, match=r"data\.parquet is not a Parquet file"):
        loader(tmp_path, 1)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_damaged_page_is_raised_at_its_place_in_the_order(tmp_path, threads):
    path = write(tmp_path / "data.parquet", {"id": np.arange(300)}, row_group_size=100, write_page_checksum=True)
    chunk, data = pq.read_metadata(path).row_group(2).column(0), bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + 100] ^= 1
    path.write_bytes(data)
    batches = iter(loader(path, 50, threads=threads))
    assert ids(next(batches) for _ in range(4)) == list(range(200))
    with pytest.raises(rf.DataError, match=r"data\.parquet, row group 2, column 'id'.*checksum.*Restore the file"):
        next(batches)


def test_a_file_that_changes_or_goes_after_opening(tmp_path):
    changed, gone = loader(write_ids(tmp_path / "a", [5]), 2), loader(write_ids(tmp_path / "b", [5]), 2)
    write_ids(tmp_path / "a", [6])
    (tmp_path / "b" / "part-0.parquet").unlink()
    with pytest.raises(rf.DataError, match=r"part-0\.parquet has changed"):
        list(changed)
    with pytest.raises(rf.DataError, match=r"part-0\.parquet.*No such file") as caught:
        list(gone)
    assert caught.value.__cause__ is None
    assert caught.value.__suppress_context__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer"),
        ({"shuffle": "no"}, TypeError, "shuffle must be True or False"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"tail": "padd"}, ValueError, "Did you mean 'pad'"),
        ({"output": "pytorch"}, ValueError, "Did you mean 'torch'"),
        ({"nulls": "drop"}, ValueError, "nulls must be one of"),
        ({"memory": "lots"}, ValueError, "memory must be a number of bytes"),
        ({"memory": -1}, ValueError, "memory must be at least 1"),
        ({"threads": -1}, ValueError, "threads must be at least 0"),
        ({"processes": -1}, ValueError, "processes must be at least 0"),
        ({"threads": 100_000}, ValueError, "threads=100,000 is beyond the limit of 4,096"),
        ({"processes": 100_000, "transform": dict}, ValueError, "processes=100,000 is beyond the limit"),
        ({"batch_size": 10**12, "tail": "pad"}, ValueError, "beyond the limit of .* Lower batch_size="),
        ({"window_rows": 0}, ValueError, "window_rows must be at least 1"),
        ({"transform": "normalize"}, TypeError, "transform must be a function"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be from 0"),
        ({"source": 3}, TypeError, "path"),
        ({"source": []}, ValueError, "list of paths is empty"),
    ],
)
def test_a_wrong_argument(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        rf.Loader(**{"source": write_ids(tmp_path, [4]), "batch_size": 2} | options)


def test_a_batch_size_beyond_all_rows_is_one_batch(tmp_path):
    assert ids(loader(write_ids(tmp_path, [4]), 10**12)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("batch_size", "page_rows", "floor"),
    [(64, 1, "one batch, with its decoded rows"), (1, 64, "a page of .* column 'text'")],
)
def test_a_warning_names_the_floor_that_is_above_memory(tmp_path, batch_size, page_rows, floor):
    texts = [f"{row:02}" * 100_000 for row in range(64)]
    # A page of snappy or zstd would be decompressed in parts.
    options = {"use_dictionary": False, "compression": "gzip", "write_batch_size": page_rows, "data_page_size": 1}
    path = write(tmp_path / "a.parquet", {"text": texts}, **options)
    with pytest.warns(rf.RowfeedWarning, match=f"more than memory=8 MiB. The floor is {floor}"):
        assert [text for batch in loader(path, batch_size, memory="8MiB") for text in batch["text"]] == texts


def test_names_from_files_cannot_drive_a_terminal(tmp_path):
    path = write(tmp_path / "a\x1b[2J.parquet", {"b\x1b[2J": [1, None]})
    with pytest.raises(rf.DataError) as caught:
        list(loader(path, 2))
    assert "\x1b" not in str(caught.value) + repr(loader(path, 2))
