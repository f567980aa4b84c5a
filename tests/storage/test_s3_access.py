"""Keys for part of a bucket, virtual hosts and regions. A proxy applies S3's documented rules before moto."""

from urllib.parse import parse_qs, urlsplit

import pytest
from s3_support import KEY, SECRET, _Forward
from support import ids, loader, write_ids

import rowfeed as rf


def allow_only(s3, folder, may_get=True, listings=None):
    """Apply a policy for `folder`/*. Since it may not list the whole bucket, a missing key is also a 403."""

    def policy(request):
        url = urlsplit(request.path)
        key, query = url.path.removeprefix(f"/{s3.name}").removeprefix("/"), parse_qs(url.query)
        if "list-type" in query:
            prefix = query.get("prefix", [""])[0]
            return None if (prefix in listings if listings is not None else prefix.startswith(f"{folder}/")) else 403
        is_read = request.method in ("GET", "HEAD")
        exists = is_read and any(found["path"] == key for found in s3.client.list().collect())
        return None if key.startswith(f"{folder}/") and (not is_read or (may_get and exists)) else 403

    s3.proxy.fault = policy


@pytest.fixture
def data(s3, tmp_path):
    return s3.upload(write_ids(tmp_path / "data", [2], [1]), "team/data")


def rows(s3, url):
    return ids(loader(rf.ParquetDataset(url, storage_options=s3.options), 9))


@pytest.mark.parametrize("listings", [None, ["team/data/"]], ids=["any listing below", "one listing"])
def test_keys_for_one_folder_open_it(s3, data, listings):
    allow_only(s3, "team/data", listings=listings)
    for ending in ("", "/", "/*.parquet", "/**/part-?.parquet"):
        assert rows(s3, data + ending) == [0, 1, 2]
    assert rows(s3, f"{data}/part-1.parquet") == [2]
    with pytest.raises(FileNotFoundError if listings is None else PermissionError, match="part-9"):
        rows(s3, f"{data}/part-9.parquet")


def test_keys_that_cannot_list_open_a_named_file(s3, data):
    allow_only(s3, "team/data", listings=[])
    assert rows(s3, f"{data}/part-1.parquet") == [2]


@pytest.mark.parametrize(
    ("path", "policy"),
    [
        ("team", {}),
        ("team/other", {}),
        ("team/*/part-0.parquet", {}),
        ("team/data", {"listings": []}),
        ("team/data", {"may_get": False}),
        ("team/data/part-0.parquet", {"may_get": False}),
    ],
    ids=str,
)
def test_a_real_denial_is_an_error(s3, data, path, policy):
    allow_only(s3, "team/data", **policy)
    with pytest.raises((PermissionError, rf.DataError), match=f"{s3.url('team')}.*403.*Check the credentials"):
        rows(s3, s3.url(path))


def test_a_job_writes_with_keys_for_its_folder_alone(s3, tmp_path):
    allow_only(s3, "team/out")
    rf.reshard(write_ids(tmp_path / "data", [3]), s3.url("team/out"), processes=0, storage_options=s3.options)
    assert rows(s3, s3.url("team/out")) == [0, 1, 2]


def test_a_jobs_records_hold_no_credentials(s3, tmp_path):
    url = s3.upload(write_ids(tmp_path / "data", [3]) / "part-0.parquet", "a.parquet")
    rf.reshard(url, tmp_path / "out", processes=0, storage_options=s3.options | {"token": "a-session-token"})
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"a.parquet" in written
    for secret in KEY, SECRET, "a-session-token":
        assert secret.encode() not in written


class VirtualHosts(_Forward):
    """An HTTP proxy for the store s3.test, which takes buckets only as subdomains."""

    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, domain = url.netloc.partition(".")
        if domain != "s3.test":
            self.reply(400)
            return
        self.path = f"/{bucket}{url.path}?{url.query}"
        self.headers.replace_header("Host", "127.0.0.1")
        self.forward()

    do_HEAD = do_GET


@pytest.mark.parametrize("way", ["obstore", "boto", "pyarrow", "bucket in endpoint", "variable", "profile"])
def test_virtual_hosts_at_a_custom_endpoint(s3, data, tmp_path, monkeypatch, way):
    s3.proxy.RequestHandlerClass = VirtualHosts
    s3.options |= {"endpoint_url": "http://s3.test", "proxy_url": s3.proxy.endpoint}
    if way == "variable":
        monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    elif way == "profile":
        (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    else:
        s3.options |= {
            "obstore": {"virtual_hosted_style_request": True},
            "boto": {"config_kwargs": {"s3": {"addressing_style": "virtual"}}},
            "pyarrow": {"force_virtual_addressing": True},
            "bucket in endpoint": {"virtual_hosted_style_request": True, "endpoint_url": f"http://{s3.name}.s3.test"},
        }[way]
    assert rows(s3, data) == [0, 1, 2]
    # A forked process has PyArrow's client.
    monkeypatch.setattr("rowfeed._storage.obstore_calls.was_forked", lambda: True)
    assert rows(s3, f"{data}/part-1.parquet") == [2]


def test_an_ip_address_has_no_virtual_hosts(s3, data):
    s3.options["virtual_hosted_style_request"] = True
    assert rows(s3, data) == [0, 1, 2]


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_is_followed_to_its_region(s3, data, status):
    moved = status, {"x-amz-bucket-region": "eu-north-1"}
    s3.proxy.fault = lambda request: None if "/eu-north-1/" in request.headers.get("authorization", "") else moved
    assert rows(s3, data) == [0, 1, 2]
