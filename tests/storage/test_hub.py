"""hf:// paths, against a small server that follows the Hub's documented behaviour."""

import json
import pickle
import time
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from s3_support import Handler, Server, every_kind, same_batches
from support import ids, loader, write, write_ids

import rowfeed as rf
from rowfeed._storage import hub as hub_module


class Files(Handler):
    def send_file(self, path):
        content, span = path.read_bytes(), self.parsed().range
        if not span:
            self.reply(200, body=content)
            return
        self.reply(206, {"Content-Range": f"bytes {span[0]}-{span[1] - 1}/{len(content)}"}, content[slice(*span)])


class Cdn(Files):
    """Serves the URLs that carry the current signature."""

    def do_GET(self):
        self.server.requests.append(request := self.parsed())
        name, _, query = request.path.partition("?")
        if query == f"Signature={self.server.signature}":
            self.send_file(self.server.folder / name[1:])
        else:
            self.reply(403)


class Hub(Files):
    """Serves the dataset me/set, whose commits are folders. A listing has two entries a page."""

    def do_GET(self):
        hub, request = self.server, self.parsed()
        hub.requests.append(request)
        sent = self.rfile.read(int(request.headers.get("content-length", 0))).decode()
        route, commit, name = [*request.path.partition("?")[0].partition("me/set")[2].split("/", 3), "", "", ""][1:4]
        root = hub.folder / commit
        if (fault := hub.fault(request)) == "stall":
            hub.closing.wait()
        elif fault:
            self.reply(*fault)
        elif "me/set" not in request.path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif route == "resolve" and hub.cdn:
            self.reply(302, {"Location": f"{hub.cdn.endpoint}/{commit}/{quote(name)}?Signature={hub.cdn.signature}"})
        elif route == "resolve":
            self.reply(307, {"Location": f"/api/resolve-cache/datasets/me/set/cached/{commit}/{quote(name)}"})
        elif route == "cached":
            self.send_file(root / name)
        elif route == "tree" and not (root / name).is_dir():
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif route == "tree":
            url, paths = urlsplit(self.path), sorted((root / name).rglob("*"))
            end = int(parse_qs(url.query).get("cursor", [0])[0]) + 2
            following = {"Link": f'<{hub.endpoint}{url.path}?cursor={end}>; rel="next"'} if paths[end:] else {}
            self.describe(root, paths[end - 2 : end], following)
        elif route == "paths-info":
            self.describe(root, filter(Path.exists, [root / parse_qs(sent)["paths"][0]]))
        else:
            self.reply(200, body=json.dumps({"id": "me/set", "sha": hub.branches[commit or "main"]}).encode())

    do_POST = do_GET

    def describe(self, root, paths, headers=()):
        entries = [
            {"type": "file" if path.is_file() else "directory", "path": str(path.relative_to(root))}
            | {"size": path.stat().st_size, "oid": "0"}
            for path in paths
        ]
        self.reply(200, headers, json.dumps(entries).encode())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub_module._link.cache_clear()
    with Server(Hub) as hub, Server(Cdn) as cdn:
        hub.folder = cdn.folder = tmp_path
        hub.cdn, hub.branches, hub.fault, cdn.signature = cdn, {"main": "c1", "old": "c1"}, lambda request: None, "s1"
        yield hub


def open_(hub, path="me/set", **options):
    options = {"endpoint": hub.endpoint, "token": "hf_secret"} | options
    return rf.ParquetDataset(f"hf://datasets/{path}", storage_options=options)


def asked(hub, route):
    return Counter(request.path for request in hub.requests if f"/{route}/" in request.path)


def test_a_dataset_stays_on_the_commit_that_it_opened(hub, tmp_path):
    write_ids(tmp_path / "c1" / "data", [2], [1])
    write_ids(tmp_path / "c2" / "data", [4], [1])
    first = open_(hub)
    hub.branches["main"] = "c2"
    hub_module._link.cache_clear()
    assert ids(loader(pickle.loads(pickle.dumps(first)), 9)) == [0, 1, 2]
    paths = "me/set/data", "me/set@old/data/*", "me/set/data/part-0.parquet"
    assert [len(open_(hub, path)) for path in paths] == [5, 3, 4]
    for missing in ("me/other", "me/set/other"):
        with pytest.raises(FileNotFoundError, match=missing):
            open_(hub, missing)


def test_a_file_is_resolved_once_until_its_url_expires_and_only_the_hub_gets_the_token(hub, tmp_path):
    local = every_kind(tmp_path / "c1" / "a b#é")
    dataset, options = open_(hub), {"shuffle": True, "window_rows": 500, "columns": ["id", "tokens"]}
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        same_batches(loader(local, 500, **options), loader(copy, 500, **options))
    assert list(asked(hub, "resolve").values()) == [1, 1]
    assert len(hub.cdn.requests) > 4

    hub.cdn.signature = "s2"
    same_batches(loader(local, 500, **options), loader(dataset, 500, **options))
    assert list(asked(hub, "resolve").values()) == [2, 2]
    assert all(request.headers["authorization"] == "Bearer hf_secret" for request in hub.requests)
    assert not any("hf_secret" in str(request) for request in hub.cdn.requests)


def test_a_new_url_that_is_refused_is_an_error(hub, tmp_path):
    write_ids(tmp_path / "c1", [2])
    hub.fault = lambda request: "/resolve/" in request.path and (302, {"Location": f"{hub.cdn.endpoint}/a?Signature=x"})
    with pytest.raises((PermissionError, rf.DataError), match="part-0.parquet.*403") as caught:
        open_(hub)
    assert "Signature" not in str(caught.value)
    assert asked(hub, "resolve").total() == 1


def test_small_files_come_from_the_hub_itself(hub, tmp_path):
    write(tmp_path / "c1" / "a b.parquet", {"id": [7]})
    hub.cdn = None
    assert ids(loader(open_(hub), 9)) == [7]
    assert asked(hub, "resolve").total() == 1
    assert all(request.headers["authorization"] == "Bearer hf_secret" for request in hub.requests)


@pytest.mark.parametrize("route", ["/resolve/", "cursor=4"])
def test_a_rate_limit_is_waited_out_and_nothing_is_asked_for_twice(hub, tmp_path, route):
    write_ids(tmp_path / "c1", *[[1]] * 6)
    refused = []

    def limit(request):
        if route in request.path and (not refused or time.monotonic() < refused[0] + 1):
            refused.append(time.monotonic())
            return 429, {"RateLimit": '"resolvers";r=0;t=1'}
        return None

    hub.fault = limit
    with pytest.warns(rf.RowfeedWarning, match="waits for 1 s") as warned:
        assert ids(loader(open_(hub, retry_timeout=0), 9)) == list(range(6))
    assert len(warned) == 1
    assert len(refused) <= (6 if route == "/resolve/" else 1)
    assert asked(hub, "tree").total() + asked(hub, "resolve").total() == 3 + 6 + len(refused)


@pytest.mark.parametrize("route", ["me/set?", "/paths-info/", "/tree/", "cursor=2", "/resolve/"])
def test_every_request_has_a_timeout(hub, tmp_path, route):
    write_ids(tmp_path / "c1" / "data", *[[1]] * 3)
    hub.fault = lambda request: route in request.path and "stall"
    with pytest.raises(rf.DataError, match="hf://datasets/me/set/data.*Timeout.*Gave up"):
        open_(hub, "me/set/data", timeout=0.3, max_retries=0)
