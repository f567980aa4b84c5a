"""An S3 server on loopback, behind a proxy that can misbehave."""

import atexit
import functools
import http.client
import itertools
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from obstore.store import S3Store
from support import write

KEY, SECRET = "AKIAROWFEEDTESTKEY00", "a-secret-that-must-never-be-shown"

# It ends when its input does, so it cannot outlive the tests.
_MOTO = """
import logging, os, sys
os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = str(1 << 30)
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)
"""
_bucket_numbers = itertools.count()


@functools.cache
def moto_port():
    server = subprocess.Popen([sys.executable, "-c", _MOTO], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return int(server.stdout.readline())


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # unquoted, with its query
    range: tuple[int, int] | None
    headers: dict[str, str]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parsed(self):
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        span = (int(first), int(last) + 1) if first and last else None
        headers = {name.lower(): value for name, value in self.headers.items()}
        return Request(self.command, unquote(self.path), span, headers)

    def reply(self, status, headers=(), body=b""):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Proxy(Server):
    """Set `fault` to a function from a Request to None, an HTTP status, a status and headers, or one of these:

    "stall": no answer. "trickle": a byte now and then. "cut": the connection ends in mid-body.
    "short": half the body, with a Content-Length to match. "whole": the Range header is ignored.
    """

    def __init__(self, upstream_port, delay=0.0):
        super().__init__(_Forward)
        self.upstream_port, self.delay = upstream_port, delay
        self.fault = lambda request: None
        self.stalled = threading.Event()


class _Forward(Handler):
    def forward(self):
        proxy, request = self.server, self.parsed()
        sent = self.rfile.read(int(request.headers.get("content-length", 0)))
        proxy.requests.append(request)
        fault = proxy.fault(request)
        proxy.closing.wait(proxy.delay)
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            # Like S3's, the error repeats what it was sent.
            echo = f"<Error><Code>Fault{status}</Code><Request>{self.path} {request.headers}</Request></Error>"
            self.reply(status, headers, echo.encode())
        elif fault == "stall":
            proxy.stalled.set()
            proxy.closing.wait()
            self.close_connection = True
        else:
            headers = {name: value for name, value in request.headers.items() if (fault, name) != ("whole", "range")}
            self._answer(fault, *_exchange(proxy.upstream_port, self.command, self.path, sent, headers))

    def _answer(self, fault, status, headers, body):
        if fault == "short" and body:
            headers["content-length"] = len(body) // 2
        self.reply(
            status,
            headers,
            {"cut": body[: len(body) // 2], "short": body[: len(body) // 2], "trickle": b""}.get(fault, body),
        )
        if fault == "trickle":
            for at in itertools.takewhile(lambda _: not self.server.closing.wait(0.05), range(len(body))):
                self.wfile.write(body[at : at + 1])
        self.close_connection = fault in ("cut", "trickle")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


def _exchange(port, method, path, body=b"", headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        kept = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding"):
            kept.pop(name, None)
        return response.status, kept, response.read()


class Bucket:
    """A new bucket. `options` reach it through the proxy; the methods go straight to the server."""

    def __init__(self, proxy):
        self.proxy, self.name = proxy, f"bucket{next(_bucket_numbers)}"
        _exchange(proxy.upstream_port, "PUT", f"/{self.name}")
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": proxy.endpoint, "region": "us-east-1"}
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "AWS_REGION": "us-east-1",
        }
        self.client = self.client_at(f"http://127.0.0.1:{proxy.upstream_port}")

    def client_at(self, endpoint):
        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        return S3Store(self.name, endpoint=endpoint, client_options={"allow_http": True}, **keys)

    def url(self, name=""):
        return f"s3://{self.name}/{name}"

    def upload(self, source, name):
        """Copy a local file or folder, and return its URL."""
        source = Path(source)
        for file in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
            self.client.put((name / file.relative_to(source)).as_posix(), file, use_multipart=False)
        return self.url(name)

    def make_public(self, name):
        body = bytes(self.client.get(unquote(name)).bytes())
        self.client.delete(unquote(name))
        headers = {"x-amz-acl": "public-read", "content-type": "application/octet-stream"}
        assert _exchange(self.proxy.upstream_port, "PUT", f"/{self.name}/{name}", body, headers)[0] == 200

    def put_empty(self, name):
        """Also under a name that ends with a slash, which clients strip."""
        _exchange(self.proxy.upstream_port, "PUT", f"/{self.name}/{name}")

    def contents(self, folder=""):
        """The bytes of each object, by its name below the folder."""
        names = [found["path"] for found in self.client.list(folder or None).collect()]
        return {name.removeprefix(f"{folder}/"): bytes(self.client.get(name).bytes()) for name in names}


@contextmanager
def new_bucket(delay=0.0):
    with Proxy(moto_port(), delay) as proxy:
        yield Bucket(proxy)


@pytest.fixture
def s3():
    with new_bucket() as bucket:
        yield bucket


def fetched(proxy):
    """The bytes that were asked for in ranges."""
    return sum(request.range[1] - request.range[0] for request in proxy.requests if request.range)


def every_kind(folder):
    """Two files of 6,000 rows in all, with small pages, and columns for each decoder."""
    rng = np.random.default_rng(0)
    for number in range(2):
        rows = np.arange(3000) + 3000 * number
        columns = {
            "id": rows,
            "x": rng.random(3000),
            "small": (rows % 100).astype(np.int8),
            "tokens": [rng.integers(50_000, size=row % 40) for row in rows],
            "text": [f"row {row}" * (row % 5) for row in rows],
            "chat": [[{"role": "user", "turn": int(row)}] for row in rows],
        }
        write(
            folder / f"part-{number}.parquet", columns, row_group_size=1000, data_page_size=2000, write_batch_size=100
        )
    return folder


def same_batches(expected, actual):
    count = 0
    for count, (wanted, got) in enumerate(zip(expected, actual, strict=True), 1):  # noqa: B007
        assert wanted.keys() == got.keys()
        for key, values in wanted.items():
            assert values == got[key] if isinstance(values, list) else np.array_equal(values, got[key]), key
    assert count
