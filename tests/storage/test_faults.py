"""A store that stalls, cuts bodies, refuses or changes."""

import collections
import importlib
import itertools
import os
import signal
import socket
import threading
import traceback
from datetime import timedelta

import obstore
import pytest
from pyarrow import fs
from s3_support import KEY, SECRET, every_kind, same_batches
from support import ids, loader, run_python, write, write_ids

import rowfeed as rf
from rowfeed._storage.locate import locate
from rowfeed._tables.dataset import selection_of

# A test that waited for this timeout would exceed its own.
PATIENT = {"timeout": 1000}


def first_attempts(fault):
    """Each distinct request fails once, or a few times if its answer gets shorter."""
    seen = collections.Counter()

    def choose(request):
        key = request.method, request.path, request.range and request.range[1]
        seen[key] += 1
        return fault if seen[key] == 1 else None

    return choose


def arrow_s3(bucket):
    keys = {"access_key": KEY, "secret_key": SECRET, "region": "us-east-1"}
    return fs.S3FileSystem(endpoint_override=bucket.proxy.endpoint, **keys)


@pytest.mark.parametrize("fault", [503, 500, 429, "stall", "trickle", "cut", "short"])
def test_passing_faults_change_no_batch(s3, tmp_path, fault):
    url = s3.upload(every_kind(tmp_path), "data")
    s3.proxy.fault = first_attempts(fault)
    dataset = rf.ParquetDataset(url, storage_options=s3.options | {"timeout": 0.5, "retry_timeout": 200})
    same_batches(loader(tmp_path, 500, shuffle=True), loader(dataset, 500, shuffle=True))


def test_pyarrows_client_does_not_pass_off_a_short_body_as_whole(s3, tmp_path):
    url = s3.upload(every_kind(tmp_path), "data")
    once = first_attempts("short")
    s3.proxy.fault = lambda request: request.range and once(request)
    same_batches(loader(tmp_path, 500), loader(rf.ParquetDataset(url, filesystem=arrow_s3(s3)), 500))


@pytest.mark.parametrize(
    ("fault", "problem"), [(503, "503"), (403, "credentials"), ("stall", "timed out"), ("trickle", "timed out")]
)
def test_a_lasting_failure_names_the_object_at_its_place(s3, tmp_path, fault, problem):
    url = s3.upload(write_ids(tmp_path, [100], [100], [100]), "data")
    # The other files get a few attempts, which a loaded machine may need.
    options = s3.options | ({"timeout": 1, "max_retries": 2} if isinstance(fault, str) else {"max_retries": 2})
    dataset = rf.ParquetDataset(url, storage_options=options)
    s3.proxy.fault = lambda request: fault if "part-1" in request.path else None
    batches = iter(loader(dataset, 50))
    assert ids([next(batches), next(batches)]) == list(range(100))
    with pytest.raises(rf.DataError, match=rf"{url}/part-1.parquet, row group 0, column 'id'.*{problem}"):
        next(batches)


def test_an_outage_costs_one_deadline_and_the_loader_goes_on_after_it(s3, tmp_path):
    url = s3.upload(write_ids(tmp_path, *[[2]] * 150), "data")
    batches = loader(rf.ParquetDataset(url, storage_options=s3.options | {"max_retries": 2}), 50)
    s3.proxy.fault = lambda request: 503
    s3.proxy.requests.clear()
    with pytest.raises(rf.DataError, match="part-0.parquet.*503"):
        list(batches)
    assert len({request.path for request in s3.proxy.requests}) < 100
    s3.proxy.fault = lambda request: None
    assert ids(batches) == list(range(300))


def test_an_endpoint_that_never_answered_is_given_up_early():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = {"endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}", "anon": True, "retry_timeout": 1000}
        with pytest.raises(rf.DataError, match="s3://bucket/data: no connection.*Check the endpoint"):
            rf.ParquetDataset("s3://bucket/data", storage_options=options)


@pytest.mark.parametrize("client", ["obstore", "pyarrow", "web"])
@pytest.mark.parametrize("rows", [[3, 2, 1], [1], None], ids=["same size", "shorter", "removed"])
def test_a_changed_object_is_noticed(s3, tmp_path, client, rows):
    url = s3.upload(write(tmp_path / "a.parquet", {"id": [1, 2, 3]}), "a.parquet")
    dataset = {
        "obstore": lambda: rf.ParquetDataset(url, storage_options=s3.options),
        "pyarrow": lambda: rf.ParquetDataset(url, filesystem=arrow_s3(s3)),
        "web": lambda: rf.ParquetDataset(presigned(s3, "a.parquet")),
    }[client]()
    assert ids(loader(dataset, 9)) == [1, 2, 3]
    if rows:
        s3.upload(write(tmp_path / "a.parquet", {"id": rows}), "a.parquet")
    else:
        s3.client.delete("a.parquet")
    with pytest.raises(rf.DataError, match=rf"a\.parquet has {'changed' if rows else 'been removed'} since"):
        list(loader(dataset, 9))


def presigned(bucket, name):
    return obstore.sign(bucket.client_at(bucket.proxy.endpoint), "GET", name, timedelta(hours=1))


@pytest.mark.parametrize("fault", [503, 403, 400, 404, "cut"])
@pytest.mark.parametrize("way", ["options", "presigned", "password"])
def test_credentials_are_never_shown(s3, tmp_path, way, fault):
    url, options = s3.upload(write(tmp_path / "a.parquet", {"id": [1]}), "a.parquet"), {"max_retries": 1}
    if way == "options":
        options |= s3.options | {"token": "a-session-token"}
    elif way == "presigned":
        url = presigned(s3, "a.parquet")
    else:
        url = presigned(s3, "a.parquet").replace("://", f"://{KEY}:{SECRET}@")
    dataset = rf.ParquetDataset(url, storage_options=options)
    batches = loader(dataset, 9)
    shown = [repr(dataset), repr(batches), str(batches.state_dict()), repr(selection_of(dataset).table.index.files)]
    s3.proxy.fault = lambda request: fault
    for failing in (lambda: list(batches), lambda: rf.ParquetDataset(url, storage_options=options)):
        with pytest.raises((rf.DataError, FileNotFoundError), match=r"a\.parquet") as caught:
            failing()
        error = caught.value
        while error:
            shown += traceback.format_exception_only(error)
            error = error.__cause__ or error.__context__
    for secret in (KEY, SECRET, "a-session-token", "Signature"):
        assert secret not in "".join(shown)


def test_ready_batches_come_and_break_returns_while_a_request_stalls(s3, tmp_path):
    url = s3.upload(write_ids(tmp_path, *[[40_000]] * 3), "data")
    dataset = rf.ParquetDataset(url, storage_options=s3.options | PATIENT)
    s3.proxy.fault = lambda request: None if "part-0" in request.path else "stall"
    # With this budget, the second window reaches into the second file. The only thread must not wait for that.
    batches = iter(loader(dataset, 1000, threads=1, memory="3MiB"))
    first = next(batches)
    assert s3.proxy.stalled.wait(30)
    assert ids([first, *itertools.islice(batches, 9)]) == list(range(10_000))
    batches.close()


def interrupt_when(event):
    importlib.import_module("polars")  # its signal handler restarts untimed waits

    def interrupt():
        event.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


@pytest.mark.parametrize("stage", ["open", "threads", "no threads"])
def test_ctrl_c_ends_a_stalled_request(s3, tmp_path, stage):
    url = s3.upload(write_ids(tmp_path, [10], [10]), "data")
    dataset = rf.ParquetDataset(url, storage_options=s3.options | PATIENT)
    s3.proxy.fault = lambda request: request.range and "stall"

    def stall():
        interrupt_when(s3.proxy.stalled)
        if stage == "open":
            rf.ParquetDataset(url, storage_options=s3.options | PATIENT)
        list(loader(dataset, 5, threads=2 if stage == "threads" else 0))

    with pytest.raises(KeyboardInterrupt):
        stall()


def write_nothing(store, path):
    with store.write(path):
        pass


@pytest.mark.parametrize(
    "wait", ["find", "is_folder", "walk", "delete", "write", "credentials", "rate limit", "fsspec", "hub"]
)
@pytest.mark.filterwarnings("ignore:.*limits the rate")
def test_ctrl_c_ends_every_wait_of_a_store(s3, monkeypatch, wait):
    store, path = locate(s3.url("a"), storage_options=s3.options | PATIENT)
    waiting = s3.proxy.stalled
    s3.proxy.fault = lambda request: "stall"
    if wait == "rate limit":
        s3.proxy.fault = lambda request: (429, {"Retry-After": 1000})
        monkeypatch.setattr("rowfeed._storage.retries.warn", lambda message: waiting.set())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    at_proxy = {"endpoint": s3.proxy.endpoint} | PATIENT

    def provider():
        waiting.set()
        s3.proxy.closing.wait()
        raise ConnectionError

    call = {
        "write": lambda: write_nothing(store, path),
        "credentials": lambda: rf.ParquetDataset(path, storage_options=at_proxy | {"credential_provider": provider}),
        "rate limit": lambda: store.find(path),
        "fsspec": lambda: rf.ParquetDataset(f"zip://a::{s3.proxy.endpoint}/a.zip"),
        "hub": lambda: rf.ParquetDataset("hf://datasets/me/set", storage_options=at_proxy | {"token": False}),
    }.get(wait, lambda: getattr(store, wait)(path))

    def stall():
        interrupt_when(waiting)
        call()

    with pytest.raises(KeyboardInterrupt):
        stall()


def test_the_interpreter_exits_while_requests_stall_or_arrive(s3, tmp_path):
    url = s3.upload(write_ids(tmp_path, *[[1000]] * 40), "data")
    s3.proxy.fault = lambda request: "stall" if "part-30" in request.path and request.range[0] else None
    result = run_python(
        """
        import sys, rowfeed as rf
        dataset = rf.ParquetDataset(sys.argv[1], storage_options={"timeout": 1000})
        batches = iter(rf.Loader(dataset, 100, output="numpy", memory="1MiB"))
        print(next(batches)["id"][-1])
        """,
        url,
        env=os.environ | s3.environment,
    )
    assert (result.returncode, result.stdout) == (0, "99\n"), result.stderr
