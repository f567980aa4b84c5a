"""The disk cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from s3_support import every_kind, fetched, same_batches
from support import ids, loader, write

import rowfeed as rf
from rowfeed._storage.cache import Cache


def cached(bucket, url, cache):
    return rf.ParquetDataset(url, storage_options=bucket.options, cache=cache)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.range"))


def test_a_second_run_fetches_nothing_whatever_its_order_and_columns(s3, tmp_path):
    data = every_kind(tmp_path / "data")
    url = s3.upload(data, "data")
    same_batches(loader(data, 500), loader(cached(s3, url, tmp_path / "cache"), 500))
    s3.proxy.requests.clear()
    options = {"shuffle": True, "window_rows": 900, "columns": ["id", "chat"], "rank": 1, "world_size": 2}
    same_batches(loader(data, 100, **options), loader(cached(s3, url, tmp_path / "cache"), 100, **options))
    assert fetched(s3.proxy) == 0


def test_a_new_version_is_not_served_from_the_old_one(s3, tmp_path):
    for rows in ([1, 2, 3], [3, 2, 1]):
        url = s3.upload(write(tmp_path / "a.parquet", {"id": rows}), "a.parquet")
        assert ids(loader(cached(s3, url, tmp_path / "cache"), 9)) == rows


def test_damage_and_removal_only_cost_a_fetch(s3, tmp_path):
    data, cache = every_kind(tmp_path / "data"), tmp_path / "cache"
    dataset = cached(s3, s3.upload(data, "data"), cache)
    list(loader(dataset, 500))
    for number, path in enumerate(filter(Path.is_file, cache.rglob("*"))):
        path.write_bytes(b"?" * (path.stat().st_size // (1 + number % 2)))
    same_batches(loader(data, 500), loader(dataset, 500))
    shutil.rmtree(cache)
    same_batches(loader(data, 500), loader(dataset, 500))
    assert size_of(cache)


def test_ranges_are_pieced_together(tmp_path):
    cache, content = Cache.of(tmp_path), bytes(range(100))
    for start, stop in [(10, 30), (20, 40), (25, 35), (60, 70)]:
        cache.add("key", start, memoryview(content[start:stop]))
    buffer = bytearray(75)
    assert cache.read("key", 5, memoryview(buffer)) == [(5, 10), (40, 60), (70, 80)]
    assert buffer == bytes(5) + content[10:40] + bytes(20) + content[60:70] + bytes(10)


def test_writers_share_the_cap_and_delete_only_their_own_files(tmp_path):
    first = Cache.of((tmp_path, "300kB"))
    first.add("0", 0, memoryview(b"x"))
    (inner,) = tmp_path.glob("*/*/")
    outside = tmp_path / "outside" / "0-1-00000000.range"
    foreign = [outside, tmp_path / "notes.txt", inner.parent / "notes.txt", inner / "notes.range"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("!")
    (inner.parent / ("0" * 32)).symlink_to(outside.parent)

    def fill(number):
        # Each has its own descriptor for the lock, as another process would.
        cache, rng = Cache.of((tmp_path, "300kB")), np.random.default_rng(number)
        for start in range(0, 600_000, 20_000):
            cache.add(str(number), start, memoryview(rng.bytes(20_000)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    assert 150_000 < size_of(tmp_path) <= 300_000
    assert all(path.read_text() == "!" for path in foreign)


def test_a_cache_that_cannot_be_written_warns_once(tmp_path):
    cache = Cache.of(tmp_path)
    (Path(cache.folder) / "usage").mkdir()
    with pytest.warns(rf.RowfeedWarning, match="Nothing can be added to the cache"):
        cache.add("key", 0, memoryview(b"x"))
    cache.add("key", 1, memoryview(b"x"))


def test_the_layout_of_version_1_is_still_read(tmp_path):
    folder = tmp_path / "rowfeed-cache-1" / "2c70e12b7a0646f92279f427c7b38e73"
    folder.mkdir(parents=True)
    (folder / "4-7-352441c2.range").write_bytes(b"abc")
    buffer = bytearray(3)
    assert Cache.of(tmp_path).read("key", 4, memoryview(buffer)) == []
    assert buffer == b"abc"


@pytest.mark.parametrize("cache", [True, 5, "s3://bucket/cache", ("folder", "large"), ""])
def test_a_bad_argument_is_named(tmp_path, cache):
    with pytest.raises((TypeError, ValueError), match="cache"):
        rf.ParquetDataset(tmp_path, cache=cache)
