"""Web servers, Google's and Azure's protocols, and filesystems. All servers are on loopback."""

import functools
import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs
from s3_support import Handler, Server, every_kind, same_batches
from support import ids, loader, write

import rowfeed as rf
from rowfeed._storage.files import read_file
from rowfeed._storage.listing import list_paths
from rowfeed._storage.locate import locate


def is_like_local(dataset, source):
    here, there = loader(source, 500, shuffle=True), loader(dataset, 500, shuffle=True)
    same_batches(here, there)
    return here.state_dict() == there.state_dict()


def test_web_files_keep_their_names_and_partitions(s3, tmp_path):
    names = {"day=1/a b.parquet": "day=1/a%20b.parquet", "day=2/c.parquet": "day%3D2/c.parquet"}
    for number, (name, escaped) in enumerate(names.items()):
        s3.upload(write(tmp_path / name, {"id": [number]}), name)
        s3.make_public(escaped)
    base = f"{s3.proxy.endpoint}/{s3.name}"
    assert is_like_local([f"{base}/{escaped}" for escaped in names.values()], tmp_path)
    with pytest.raises(FileNotFoundError, match="cannot be listed"):
        rf.ParquetDataset(f"{base}/*.parquet")


def test_a_server_without_ranges_sends_each_file_once(tmp_path):
    downloads = []

    class Plain(SimpleHTTPRequestHandler, Handler):
        def copyfile(self, source, target):
            downloads.append(self.path)
            super().copyfile(source, target)

    path = every_kind(tmp_path) / "part-0.parquet"
    (tmp_path / "empty.parquet").touch()
    with Server(functools.partial(Plain, directory=tmp_path)) as server:
        dataset = rf.ParquetDataset(f"{server.endpoint}/part-0.parquet")
        downloads.clear()
        assert is_like_local(dataset, path)
        assert not downloads
        with pytest.raises(rf.DataError, match="is empty"):
            rf.ParquetDataset(f"{server.endpoint}/empty.parquet")


def test_gs(s3, tmp_path):
    # Google's XML protocol lists and reads as S3's does.
    url = s3.upload(every_kind(tmp_path), "data").replace("s3://", "gs://")
    dataset = rf.ParquetDataset(url, storage_options={"endpoint_url": s3.proxy.endpoint, "token": "an-access-token"})
    assert is_like_local(dataset, tmp_path)
    assert {request.headers["authorization"] for request in s3.proxy.requests} == {"Bearer an-access-token"}


def test_az(s3, tmp_path):
    # Azure reads single files as S3 does, but lists otherwise.
    path = every_kind(tmp_path) / "part-0.parquet"
    url = s3.upload(path, "part-0.parquet").replace("s3://", "az://")
    s3.make_public("part-0.parquet")
    options = {"account_name": "account", "endpoint": s3.proxy.endpoint, "anon": True}
    assert is_like_local(rf.ParquetDataset(url, storage_options=options), path)


def test_a_listing_says_which_paths_it_would_take_in(tmp_path):
    write(tmp_path / "day=1" / "a.parquet", {"id": [1]})
    folder, pattern = list_paths([tmp_path, tmp_path / "day=*" / "a*"])
    paths = [f"{tmp_path}/{name}" for name in ("day=2/a2.parquet", "day=2/b.parquet", "a.parquet")]
    assert [folder.takes_in(path) for path in paths] == [True, True, True]
    assert [pattern.takes_in(path) for path in paths] == [True, False, False]


class Flaky(LocalFileSystem):
    """Each range fails once, and then comes short."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.seen = set()

    def cat_file(self, path, start=None, end=None):
        if (path, end) not in self.seen:
            self.seen.add((path, end))
            raise ConnectionResetError
        return super().cat_file(path, start, min(end, start + 40_000))


@pytest.mark.parametrize(
    "open_",
    [
        lambda data: rf.ParquetDataset(data.as_uri()),
        lambda data: rf.ParquetDataset(data, filesystem=fs.LocalFileSystem()),
        lambda data: rf.ParquetDataset(str(data), filesystem=fsspec.filesystem("file")),
        lambda data: rf.ParquetDataset(data, filesystem=Flaky()),
        lambda data: rf.ParquetDataset("", filesystem=fs.SubTreeFileSystem(str(data), fs.LocalFileSystem())),
        lambda data: rf.ParquetDataset("*/*.parquet", filesystem=DirFileSystem(str(data.parent), LocalFileSystem())),
        lambda data: rf.ParquetDataset(data, filesystem=fs.PyFileSystem(fs.FSSpecHandler(LocalFileSystem()))),
        lambda data: rf.ParquetDataset(f"zip://*.parquet::{shutil.make_archive(data, 'zip', data)}"),
    ],
    ids=["file URL", "arrow local", "fsspec local", "flaky", "subtree", "dirfs", "arrow on fsspec", "zip"],
)
def test_filesystems(tmp_path, open_):
    data = every_kind(tmp_path / "the data")
    same_batches(loader(data, 500, shuffle=True), loader(open_(data), 500, shuffle=True))


@pytest.mark.parametrize("kind", ["fsspec", "arrow"])
def test_filesystems_take_writes_and_show_changes(tmp_path, kind):
    subtree = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    path, filesystem = (f"memory://{tmp_path.name}/new", None) if kind == "fsspec" else ("new", subtree)
    store, folder = locate(path, filesystem)

    def store_rows(rows):
        with store.write(f"{folder}/a.parquet") as file:
            file.write(write(tmp_path / "a.parquet", {"id": rows}).read_bytes())

    store_rows([1, 2])
    dataset = rf.ParquetDataset(path, filesystem=filesystem)
    assert is_like_local(dataset, tmp_path / "a.parquet")
    store_rows([2, 1, 0])
    with pytest.raises(rf.DataError, match="has changed"):
        ids(loader(dataset, 9))
    assert [read_file(file) for file in store.walk(folder)] == [(tmp_path / "a.parquet").read_bytes()]
    store.delete(f"{folder}/a.parquet")
    store.delete(f"{folder}/a.parquet")
    assert not list(store.walk(folder))


@pytest.mark.parametrize(
    ("path", "arguments", "kind", "message"),
    [
        ("nonsense://me:password@a/b", {}, ValueError, "Cannot open nonsense://a/b"),
        ("s3://key:password@bucket/a", {}, ValueError, "Credentials and the endpoint go in storage_options"),
        (Path("s3://bucket/a"), {}, ValueError, "has lost a slash"),
        ("a", {"filesystem": "s3"}, TypeError, "must be an fsspec or PyArrow filesystem"),
        ("a", {"storage_options": "anon"}, TypeError, "must be a dict"),
        (
            "a",
            {"filesystem": fs.LocalFileSystem(), "storage_options": {"anon": True}},
            ValueError,
            "takes only timeout",
        ),
    ],
)
def test_mistakes_are_named(path, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        rf.ParquetDataset(path, **arguments)
    assert "password" not in str(caught.value)
