"""A server that answers 429."""

import time

import fsspec
import pytest
from support import ids, loader, write_ids

import rowfeed as rf
from rowfeed._storage import retries
from rowfeed._storage.headers import seconds_to_wait

NOON = "Wed, 21 Oct 2015 12:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"retry-after": " 0.5"}, 0.5),
        ({"Retry-After": NOON.replace("00 GMT", "30 GMT"), "Date": NOON}, 30),
        ({"Retry-After": NOON}, 0),
        ({"RateLimit": '"api";r=0;t=55', "Date": NOON}, 55),
        ({"RateLimit": '"day";r=900;t=80000, "minute"; t=20; r=0'}, 20),
        ({"Retry-After": "-1"}, 0),
        ({"Retry-After": "inf"}, 0),
        ({}, 0),
    ],
    ids=str,
)
def test_the_wait_is_read_from_the_headers(headers, seconds):
    assert seconds_to_wait(headers) == seconds


def limit_for(proxy, seconds):
    """Refuse every request for this long after the next one. Return the times of the refusals."""
    refused = []

    def limit(request):
        if refused and time.monotonic() >= refused[0] + seconds:
            return None
        refused.append(time.monotonic())
        return 429, {"Retry-After": seconds}

    proxy.fault = limit
    return refused


@pytest.mark.parametrize("stage", ["open", "read"])
@pytest.mark.parametrize("kind", ["s3", "gs", "az", "web", "fsspec"])
def test_a_store_is_left_alone_for_as_long_as_it_asks(s3, tmp_path, kind, stage):
    s3.upload(write_ids(tmp_path, [2], [1]), "data")
    for name in s3.contents():
        s3.make_public(name)
    anonymous = {"endpoint": s3.proxy.endpoint, "anon": True}
    root, options = {
        "s3": ("s3:/", s3.options),
        "gs": ("gs:/", anonymous),
        "az": ("az:/", anonymous | {"account_name": "account"}),
    }.get(kind, (s3.proxy.endpoint, {}))
    filesystem = fsspec.filesystem("http") if kind == "fsspec" else None

    def open_():
        paths = [f"{root}/{s3.name}/data/part-{number}.parquet" for number in range(2)]
        return rf.ParquetDataset(paths, filesystem=filesystem, storage_options=options | {"retry_timeout": 0})

    dataset = open_() if stage == "read" else None
    refused = limit_for(s3.proxy, 0.7)
    with pytest.warns(rf.RowfeedWarning, match="limits the rate of requests.*0.7 s") as warned:
        assert ids(loader(dataset or open_(), 9)) == [0, 1, 2]
    assert len(warned) == 1
    # For each file, the request itself and one more: obstore's to see the headers, and fsspec's to try GET for HEAD.
    assert len(refused) <= (6 if kind == "fsspec" else 4)


@pytest.mark.parametrize(
    ("headers", "options", "message"),
    [
        ({"Retry-After": 0.1}, {}, "asks to wait 0.1 s"),
        ({"Retry-After": 500}, {"max_retries": 0}, "asks to wait 500 s"),
        ({}, {"retry_timeout": 0.2}, "raise 'timeout' and 'retry_timeout'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*limits the rate")
def test_a_limit_that_never_ends_is_an_error(s3, monkeypatch, headers, options, message):
    monkeypatch.setattr(retries, "_RATE_LIMIT_SECONDS", 0.3)
    s3.proxy.fault = lambda request: (429, headers)
    with pytest.raises(rf.DataError, match=f"429.*{message}"):
        rf.ParquetDataset(s3.url("data"), storage_options=s3.options | options)
