"""Reading and writing S3, against a server on loopback."""

import json
import pickle
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from s3_support import KEY, SECRET, every_kind, fetched, same_batches
from support import ids, loader, run_python, write, write_ids

import rowfeed as rf
from rowfeed._storage import prefetch
from rowfeed._storage.files import read_file
from rowfeed._storage.locate import locate


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "threads": 0},
        {"shuffle": True, "window_rows": 700, "threads": 3},
        {"shuffle": True, "window_rows": 1500, "rank": 2, "world_size": 3, "memory": "4MiB"},
        {"rank": 1, "world_size": 2, "lanes": 4, "window_rows": 300},
    ],
    ids=str,
)
def test_batches_and_states_equal_the_local_ones(s3, tmp_path, options):
    remote = rf.ParquetDataset(s3.upload(every_kind(tmp_path), "some/data"), storage_options=s3.options)
    here, there = loader(tmp_path, 200, **options), loader(remote, 200, **options)
    same_batches(here.steps(3), there.steps(3))
    assert here.state_dict() == there.state_dict()
    there.load_state_dict(json.loads(json.dumps(here.state_dict())))
    same_batches(here.steps(len(here)), there.steps(len(here)))


def test_a_filter_gives_the_local_rows(s3, tmp_path):
    where = pa.compute.field("id").isin([*range(40), *range(900, 6000, 7)])
    remote = rf.ParquetDataset(s3.upload(every_kind(tmp_path), "data"), where=where, storage_options=s3.options)
    options = {"shuffle": True, "window_rows": 200}
    same_batches(loader(rf.ParquetDataset(tmp_path, where=where), 64, **options), loader(remote, 64, **options))


def test_folders_globs_lists_and_odd_names(s3, tmp_path):
    names = ["day=1/a b[1].parquet", "day=1/é%2F#+&.parquet", "day=2/part-9.parquet", "day=2/part-10.parquet"]
    for number, name in enumerate(names):
        write(tmp_path / name, {"id": [number]})
    url = s3.upload(tmp_path, "t.parquet")
    s3.upload(tmp_path, "t.parquet.old")
    for marker in ("t.parquet/", "t.parquet/day=1/", "t.parquet/_SUCCESS"):
        s3.put_empty(marker)

    def rows(paths):
        return ids(loader(rf.ParquetDataset(paths, storage_options=s3.options), 9))

    assert rows(url) == rows(url + "/") == rows([f"{url}/{name}" for name in names]) == [0, 1, 2, 3]
    assert rows(f"{url}/day=?/part-*") == [2, 3]
    assert rows(s3.url()) == [0, 1, 2, 3] * 2
    for missing in (f"{url}/day=3", f"{url}/*.pq", "s3://no-such-bucket/data"):
        with pytest.raises(FileNotFoundError, match=missing.rpartition("/")[2].replace("*", "")):
            rows(missing)


def test_opening_takes_no_request_for_each_page_of_a_list_column(s3, tmp_path):
    lists = list(np.random.default_rng(0).random((1000, 100), np.float32))
    path = write(tmp_path / "a.parquet", {"emb": lists}, use_dictionary=False, data_page_size=4000)
    dataset = rf.ParquetDataset(s3.upload(path, "a.parquet"), storage_options=s3.options)
    s3.proxy.requests.clear()
    opened = loader(dataset, 10)
    assert len(s3.proxy.requests) <= 2
    assert next(iter(opened))["emb"].shape == (10, 100)


def test_only_the_chosen_columns_are_fetched_and_neighbours_together(s3, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.random(40_000) for n in range(10)} | {"id": np.arange(40_000)}
    path = write(tmp_path / "wide.parquet", columns, row_group_size=10_000, use_dictionary=False, compression="none")
    dataset = rf.ParquetDataset(s3.upload(path, "wide.parquet"), storage_options=s3.options)
    s3.proxy.requests.clear()
    assert ids(loader(dataset, 5000, columns=["x8", "x9", "id"])) == list(range(40_000))
    assert len(s3.proxy.requests) == 4
    assert 3 * 8 * 40_000 < fetched(s3.proxy) < 1.01 * 3 * 8 * 40_000


@pytest.mark.parametrize("encoding", ["PLAIN", "BYTE_STREAM_SPLIT"])
def test_slices_of_a_giant_row_group_are_foreseen_and_fit_the_budget(s3, tmp_path, monkeypatch, encoding):
    values = np.random.default_rng(0).random(1_500_000)
    options = {"use_dictionary": False, "column_encoding": encoding, "compression": "none", "data_page_size": 160_000}
    path = write(tmp_path / "giant.parquet", {"x": values}, row_group_size=len(values), **options)
    dataset = rf.ParquetDataset(s3.upload(path, "giant.parquet"), storage_options=s3.options)
    unforeseen = []
    monkeypatch.setattr(prefetch.Ticket, "_read_ahead", lambda *arguments: unforeseen.append(arguments))
    batches = loader(dataset, 10_000, memory="10MiB", threads=2)
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), values)
    assert not unforeseen
    assert fetched(s3.proxy) < 1.6 * values.nbytes
    assert batches.stats()["peak_buffer_bytes"] <= 10 << 20


def test_a_wrong_forecast_changes_no_value(s3, tmp_path):
    lengths = np.where(np.arange(6000) < 5000, 1, 1500)
    offsets = np.insert(np.cumsum(lengths), 0, 0).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, np.random.default_rng(0).integers(1 << 30, size=offsets[-1]))
    options = {"use_dictionary": False, "data_page_size": 20_000, "write_batch_size": 500}
    path = write(tmp_path / "skewed.parquet", {"x": lists}, **options)
    dataset = rf.ParquetDataset(s3.upload(path, "skewed.parquet"), storage_options=s3.options)
    for rank in (0, 6):
        share = {"window_rows": 300, "shuffle": True, "rank": rank, "world_size": 7}
        same_batches(loader(path, 100, **share), loader(dataset, 100, **share))


def spellings(endpoint):
    host = endpoint.removeprefix("http://")
    return {
        "s3fs": {"key": KEY, "secret": SECRET, "anon": False, "client_kwargs": {"endpoint_url": endpoint}},
        "boto": {
            "client_kwargs": {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "eu-west-1"},
            "config_kwargs": {"s3": {"addressing_style": "path"}, "read_timeout": 30, "signature_version": "s3v4"},
            "endpoint_url": endpoint,
            "use_listings_cache": False,
        },
        "obstore": {
            "config": {"access_key_id": KEY, "secret_access_key": SECRET},
            "endpoint": endpoint,
            "client_options": {"allow_http": True, "timeout": "30s"},
            "retry_config": {"max_retries": 3, "retry_timeout": timedelta(minutes=1)},
        },
        "deltalake": {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
        },
        "pyarrow": {"access_key": KEY, "secret_key": SECRET, "endpoint_override": host, "scheme": "http"},
    }


@pytest.mark.parametrize("words", spellings(""))
def test_options_in_each_librarys_words(s3, tmp_path, monkeypatch, words):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-login")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{s3.proxy.endpoint}/elsewhere")
    url = s3.upload(write_ids(tmp_path, [3]), "data")
    assert ids(loader(rf.ParquetDataset(url, storage_options=spellings(s3.proxy.endpoint)[words]), 9)) == [0, 1, 2]
    for request in s3.proxy.requests:
        assert KEY in request.headers["authorization"]
        assert "x-amz-security-token" not in request.headers


def test_a_bare_url_takes_its_settings_from_the_environment(s3, tmp_path, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    assert ids(loader(s3.upload(write_ids(tmp_path, [3]), "data"), 9)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"regoin": "x"}, ValueError, "unknown key 'regoin'. Did you mean 'region'"),
        ({"timeout": "soon"}, ValueError, "timeout in storage_options must be a number of seconds"),
        ({"max_retries": -1}, ValueError, "max_retries must be at least 0"),
        ({"secret": None}, ValueError, "needs both"),
    ],
)
def test_bad_options_are_named(s3, options, kind, message):
    with pytest.raises(kind, match=message):
        rf.ParquetDataset(s3.url("data"), storage_options=s3.options | options)


def test_writes_appear_whole_also_in_parts_and_through_faults(s3):
    store, folder = pickle.loads(pickle.dumps(locate(s3.url("out"), storage_options=s3.options)))
    s3.proxy.fault = lambda request: 503 if len(s3.proxy.requests) % 3 == 1 else None
    store.make_folder(folder)
    large = np.random.default_rng(0).bytes(9 << 20)
    for name, content in {"empty": b"", "large": large}.items():
        with store.write(f"{folder}/{name}") as file:
            file.write(content)
            assert store.find(f"{folder}/{name}") is None
        assert read_file(store.find(f"{folder}/{name}")) == content
    with pytest.raises(ZeroDivisionError), store.write(f"{folder}/large") as file:
        file.write(b"half" * (1 // 0))
    store.delete(f"{folder}/empty")
    store.delete(f"{folder}/empty")
    assert s3.contents("out") == {"large": large}


def test_a_pickled_dataset_reads_and_so_does_a_forked_child(s3, tmp_path):
    dataset = rf.ParquetDataset(s3.upload(write_ids(tmp_path / "data", [3], [2]), "data"), storage_options=s3.options)
    (tmp_path / "pickle").write_bytes(pickle.dumps(dataset))
    result = run_python(
        """
        import os, pickle, sys, rowfeed as rf
        dataset = pickle.load(open(sys.argv[1], "rb"))
        def show():
            print([batch["id"].tolist() for batch in rf.Loader(dataset, 9, output="numpy")], flush=True)
        show()
        if not os.fork():
            show()
            os._exit(0)
        os.wait()
        """,
        tmp_path / "pickle",
    )
    assert result.stdout.splitlines() == ["[[0, 1, 2, 3, 4]]"] * 2, result.stderr


def test_page_checksums_are_verified(s3, tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    path = write(tmp_path / "a.parquet", {"id": np.arange(1000)}, **options)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(0).column(0).data_page_offset + 500] ^= 1
    path.write_bytes(content)
    with pytest.raises(rf.DataError, match=r"s3://.*a\.parquet, row group 0, column 'id'.*checksum"):
        list(loader(rf.ParquetDataset(s3.upload(path, "a.parquet"), storage_options=s3.options), 100))
