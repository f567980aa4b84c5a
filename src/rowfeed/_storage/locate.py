"""Finds the store that a path or URL lies in."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from rowfeed._runtime.parallel import in_background
from rowfeed._storage.buckets import BucketClient
from rowfeed._storage.cache import Cache
from rowfeed._storage.client import Client, without_secrets
from rowfeed._storage.files import Store
from rowfeed._storage.filesystems import ArrowClient, FsspecClient
from rowfeed._storage.hub import HubClient
from rowfeed._storage.local import LocalStore
from rowfeed._storage.options import obstore_settings, split_retry_options, unknown_option
from rowfeed._storage.remote import RemoteStore
from rowfeed._storage.retries import RetryPolicy
from rowfeed._storage.web import WebClient

# fsspec chains protocols with "::".
_SCHEME = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+)://")
_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "abfss": "az"}


def locate(path: Any, filesystem: Any = None, storage_options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """Return the store, and the path as that store takes it: with "/" between its parts, and free of credentials."""
    return Locator(filesystem, storage_options).locate_all([path])[0]


class Locator:
    """Locates many paths. Those in one bucket share a store, and so its connections."""

    def __init__(self, filesystem: Any, storage_options: Mapping[str, Any] | None, cache: Any = None) -> None:
        self._filesystem, self._options, self._cache = filesystem, storage_options, Cache.of(cache)
        self._retries, self._client_options = split_retry_options(storage_options)
        self._stores: dict[Any, Store] = {}
        self._web_retries: dict[str, RetryPolicy] = {}  # a server's rate limit holds for all its URLs

    def locate_all(self, paths: Sequence[Any]) -> list[tuple[Store, str]]:
        # Making an fsspec filesystem may connect to a server, and Ctrl-C must be able to end that wait.
        if any(isinstance(path, str) and _SCHEME.match(path) for path in paths):
            return in_background(lambda: [self._locate(path) for path in paths])
        return [self._locate(path) for path in paths]

    def _locate(self, path: Any) -> tuple[Store, str]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"Expected a path, not a {type(path).__name__}.")
        text = os.fsdecode(path)
        if self._filesystem is not None:
            if self._client_options:
                raise ValueError("With filesystem=, storage_options takes only timeout, retry_timeout and max_retries.")
            return self._in_filesystem(self._filesystem, text)
        match = _SCHEME.match(text)
        scheme, rest = (match[1].lower(), text[match.end() :]) if match else ("", text)
        if not scheme:
            return _local(text)
        if scheme == "file":
            rest = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
            return _local(rest if os.path.exists(rest) else unquote(rest))
        if scheme in _BUCKETS:
            return self._in_bucket(scheme, rest)
        if scheme in ("http", "https"):
            retries, settings = obstore_settings("http", self._options)
            for name in settings.config.keys() - {"skip_signature"}:
                raise unknown_option(name)
            client = WebClient(text, settings.client, retries.timeout)
            retries = self._web_retries.setdefault(client.origin, retries)
            return RemoteStore(client, retries, self._cache), client.path
        if scheme == "hf" and not rest.startswith("buckets/"):
            hub = self._shared("hf", lambda: HubClient(self._client_options, self._retries.timeout), self._retries)
            return hub, f"hf://{rest.rstrip('/')}"
        return self._in_filesystem(*self._through_fsspec(scheme, text))

    def _in_bucket(self, scheme: str, rest: str) -> tuple[Store, str]:
        kind, (bucket, _, key) = _BUCKETS[scheme], rest.partition("/")
        if not re.fullmatch(r"[\w.-]+" + (r"(@[\w.-]+)?" if kind == "az" else ""), bucket):
            raise ValueError(f"Expected {scheme}://bucket/path. Credentials and the endpoint go in storage_options.")
        root = f"{'gs' if kind == 'gs' else scheme}://{bucket}"
        retries, settings = obstore_settings(kind, self._options)
        store = self._shared(root, lambda: BucketClient(kind, root, settings, retries.timeout), retries)
        return store, "/".join([root, *filter(None, key.split("/"))])

    def _in_filesystem(self, filesystem: Any, text: str) -> tuple[Store, str]:
        arrow, fsspec = sys.modules.get("pyarrow.fs"), sys.modules.get("fsspec")
        client: Callable[[Any, float], Client]
        if arrow and isinstance(filesystem, arrow.FileSystem):
            if type(filesystem) is arrow.LocalFileSystem:
                return _local(text.removeprefix("file://"))
            client, path = ArrowClient, _SCHEME.sub("", text, count=1).rstrip("/")
        elif fsspec and isinstance(filesystem, fsspec.AbstractFileSystem):
            client, path = FsspecClient, filesystem._strip_protocol(text)
            if type(filesystem) is fsspec.get_filesystem_class("file"):
                return _local(path)
        else:
            raise TypeError(f"filesystem must be an fsspec or PyArrow filesystem, not a {type(filesystem).__name__}.")
        return self._shared(id(filesystem), lambda: client(filesystem, self._retries.timeout), self._retries), path

    def _through_fsspec(self, scheme: str, url: str) -> tuple[Any, str]:
        try:
            from fsspec.core import url_to_fs
        except ImportError:
            raise ImportError(f"{scheme}:// needs fsspec. Install it with `pip install 'rowfeed[fsspec]'`.") from None
        try:
            filesystem, path = url_to_fs(url, **self._client_options)
        except ValueError as error:
            raise ValueError(f"Cannot open {without_secrets(url)}: {without_secrets(str(error))}.") from None
        return filesystem, path

    def _shared(self, key: Any, new_client: Callable[[], Client], retries: RetryPolicy) -> Store:
        if key not in self._stores:
            self._stores[key] = RemoteStore(new_client(), retries, self._cache)
        return self._stores[key]


def _local(text: str) -> tuple[Store, str]:
    if not text:
        raise ValueError("A path is empty. For the current folder, give '.'.")
    if re.match(r"(s3|gs|hf|https?):/", text) and not os.path.exists(text):
        raise ValueError(
            f"{without_secrets(text)} has lost a slash, as a URL does in a pathlib.Path. Give it as a str."
        )
    return LocalStore(), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
