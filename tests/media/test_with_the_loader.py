"""`Image` and `Audio` beside the loader's other features."""

import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from media_support import clip, encoded, files_table, photo
from support import loader, loader_threads, one_batch, run_python, write

import rowfeed as rf
from rowfeed._media.images import ImageDecoder

ROWS = 24
COLUMNS = {"image": rf.Image("file", (6, 8)), "audio": rf.Audio("sound", 8000), "id": "id"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    files = [encoded(photo(30 + row, 40, row)) for row in range(ROWS)]
    frames = [200 + 40 * row for row in range(ROWS)]
    table = files_table(files, sound=list(map(clip, frames)), seconds=np.divide(frames, 16_000))
    return write(tmp_path_factory.mktemp("media") / "a.parquet", table, row_group_size=5)


def assert_right(batches, path):
    expected, seen = one_batch(path, COLUMNS), []
    for batch in batches:
        rows, width = np.asarray(batch["id"]), batch["audio"].shape[1]
        assert width == 100 + 20 * rows.max()
        assert np.array_equal(batch["image"], expected["image"][rows])
        for key in ("audio", "audio_mask"):
            assert np.array_equal(batch[key], expected[key][rows, :width])
        seen += rows.tolist()
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "threads": 0},
        {"shuffle": "full", "threads": 4},
        {"output": "torch", "device": "cpu"},
        {"output": "jax"},
        {"transform": dict, "threads": 1},
        {"transform": dict, "processes": 1},
    ],
    ids=str,
)
def test_the_loaders_options(path, options):
    with loader(path, 7, columns=COLUMNS, **options) as batches:
        assert_right(batches, path)


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_batches_by_duration(path, shuffle):
    batches = list(loader(path, rf.ByLength("seconds", 0.2), columns=COLUMNS, shuffle=shuffle))
    assert_right(batches, path)
    assert max(batch["audio"].size for batch in batches) <= 0.2 * 8000


def test_a_table_has_them_as_nested_lists(path):
    table, expected = one_batch(path, COLUMNS, output="arrow"), one_batch(path, COLUMNS)
    assert table.to_pydict() == {key: values.tolist() for key, values in expected.items()}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_map_dataset(path, workers):
    rows = pickle.loads(pickle.dumps(rf.MapDataset(path, columns=COLUMNS)))
    assert rows[3]["image"].shape == (3, 6, 8)
    assert rows[[]]["image"].shape == (0, 3, 6, 8)
    batches = torch.utils.data.DataLoader(rows, 5, shuffle=True, num_workers=workers)
    assert_right(({key: value.numpy() for key, value in batch.items()} for batch in batches), path)


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())], ids=str)
def test_plain_bytes_and_a_structs_field_give_the_same(tmp_path, kind):
    files = [encoded(photo(20, 20, seed)) for seed in range(3)]
    path = write(tmp_path / "a.parquet", files_table(files, plain=pa.array(files).cast(kind)))
    batch = one_batch(path, [rf.Image(name, 8) for name in ("file", "file.bytes", "plain")])
    assert np.array_equal(batch["file"], batch["file.bytes"])
    assert np.array_equal(batch["file"], batch["plain"])


def test_a_single_batch_is_shared_among_the_threads(path, monkeypatch):
    barrier, decode = threading.Barrier(3, timeout=60), ImageDecoder.decode
    monkeypatch.setattr(ImageDecoder, "decode", lambda *arguments: (barrier.wait(), decode(*arguments))[1])
    assert one_batch(path, COLUMNS, threads=3)["image"].any()


def test_closing_stops_a_batch_that_is_being_decoded(path, monkeypatch):
    reader, decode, calls = loader(path, ROWS, columns=COLUMNS, threads=2), ImageDecoder.decode, []

    def close_and_decode(*arguments):
        calls.append(threading.current_thread())
        reader.close()
        return decode(*arguments)

    monkeypatch.setattr(ImageDecoder, "decode", close_and_decode)
    with pytest.raises(RuntimeError, match="closed"):
        list(reader)
    for thread in calls:
        thread.join(60)
    assert len(calls) <= 2
    assert not set(calls) & set(loader_threads())


@pytest.mark.parametrize("spec", [rf.Image("file", 256), rf.Audio("sound", 8000, length=40_000)], ids=repr)
def test_decoded_batches_count_towards_memory(path, spec):
    reader = loader(path, 4, columns=[spec], memory="8MiB", threads=4)
    assert len(list(reader.steps(20))) == 20
    assert 4 * 3 * 256 * 256 < reader.stats()["peak_buffer_bytes"] <= 8 << 20
    with pytest.warns(rf.RowfeedWarning, match="one batch.*lower batch_size"):
        list(loader(path, ROWS, columns=[spec], memory="4MiB"))


def test_an_image_that_takes_more_than_memory_to_decode_is_announced():
    table = files_table([encoded(photo(8, 8).resize((1500, 1500), 0), "PNG")])
    with pytest.warns(rf.RowfeedWarning, match="one image or clip, while it is decoded"):
        one_batch(table, [rf.Image("file", 8)], memory="8MiB")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.Image(3, 8), "name of a column"),
        (lambda: rf.Image("a", 0), "size must be at least 1"),
        (lambda: rf.Image("a", (3, 8, 8)), r"\(height, width\)"),
        (lambda: rf.Image("a", 10**6), "beyond the limit"),
        (lambda: rf.Image("a", 8, crop="centre"), "'center'"),
        (lambda: rf.Image("a", 8, scale=(0.5, 1)), "needs crop='random'"),
        (lambda: rf.Image("a", 8, crop="random", scale=(8, 100)), "share of the image's area"),
        (lambda: rf.Image("a", 8, crop="random", scale=0.5), "two numbers"),
        (lambda: rf.Image("a", 8, crop="random", ratio=(2, 1)), "ascending"),
        (lambda: rf.Image("a", 8, flip=0.5), "True or False"),
        (lambda: rf.Audio("a", 16_000, on_error="skip"), "'raise', 'mask'"),
        (lambda: rf.Audio("a", 16_000, length=1.5), "length must be an integer"),
        (lambda: one_batch(pa.table({"a": [1]}), [rf.Image("a", 8)]), "needs bytes.*holds int64"),
        (lambda: one_batch(pa.table({"a": [{"array": [0.5]}]}), [rf.Audio("a", 8)]), r"Padded\('a.array'\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_missing_library_names_the_extra():
    script = """
        import sys
        sys.modules["simplejpeg"] = sys.modules["soxr"] = None
        import pyarrow as pa, rowfeed as rf
        for spec in (rf.Image("a", 8), rf.Audio("a", 8)):
            try:
                rf.Loader(pa.table({"a": [b""]}), 1, columns=[spec], output="numpy")
            except ImportError as error:
                print(error)
    """
    image, audio = run_python(script).stdout.splitlines()
    assert "pip install 'rowfeed[image]'" in image
    assert "pip install 'rowfeed[audio]'" in audio
