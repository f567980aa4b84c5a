"""S3, Google Cloud Storage and Azure, through obstore."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from rowfeed._storage import obstore_calls as calls
from rowfeed._storage.client import Cause, Client, Entry, Failure, secrets_in, without_secrets
from rowfeed._storage.credentials import completed
from rowfeed._storage.filesystems import ArrowClient
from rowfeed._storage.options import Settings, is_on, unknown_option

_USUAL_KEYS = ("key", "secret", "token", "region", "endpoint", "profile", "access_key_id", "secret_access_key")
# A listing or an upload is many requests, so obstore repeats single ones before the whole is given up.
_PAGE_RETRIES = 3
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 10_000, 4


class BucketClient:
    """Paths start with `root`, such as "s3://bucket"."""

    def __init__(self, kind: str, root: str, settings: Settings, timeout: float) -> None:
        self._kind, self._root, self._given, self._timeout = kind, root, settings, timeout
        self._bucket = root.partition("://")[2]
        # Each process finds its own credentials, and opens its own connections.
        self._settings: Settings | None = None
        self._stores: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketClient, (self._kind, self._root, self._given, self._timeout)

    @property
    def identity(self) -> str:
        config = self._completed().config
        return str([config.get(name) for name in ("endpoint", "base_url", "account_name")])

    def native_options(self) -> dict[str, str]:
        settings = self._completed()
        options = settings.config | settings.client
        if self._kind == "s3" and settings.credential_provider:
            options |= {name: value for name, value in settings.credential_provider().items() if value}
        plain = {name: value for name, value in options.items() if isinstance(value, str | bool)}
        return {name: value if isinstance(value, str) else str(value).lower() for name, value in plain.items()}

    def stand_in(self) -> Client:
        """A client for a forked process, in which obstore does not work. Only S3 has one."""
        if self._kind != "s3":
            return self
        from pyarrow import fs

        options = BucketClient(self._kind, self._root, self._given, self._timeout).native_options()
        filesystem = fs.S3FileSystem(
            access_key=options.get("access_key_id"),
            secret_key=options.get("secret_access_key"),
            session_token=options.get("token"),
            anonymous=is_on(options.get("skip_signature")),
            region=options["region"],
            endpoint_override=options.get("endpoint"),
        )
        return ArrowClient(filesystem, self._timeout, prefix=self._root.removesuffix(self._bucket))

    def stat(self, path: str) -> Entry | None:
        if not self._key(path):
            return None
        store = self._store("read")
        with self._translated():
            meta = store.head(self._key(path))
        # Some servers show a folder as an empty object.
        if not meta["size"] and self.has_files(path):
            return None
        return Entry(path, meta["size"], calls.version_of(meta))

    def has_files(self, folder: str) -> bool:
        store = self._store("list")
        with self._translated():
            return bool(next(iter(store.list(self._key(folder) or None, chunk_size=1)), None))

    def walk(self, folder: str) -> list[Entry]:
        store = self._store("list")
        with self._translated():
            listed = store.list(self._key(folder) or None).collect()
        # Tools mark a folder with an empty object, which is listed under the folder's own name.
        folders = {self._key(folder)}
        for parent in {meta["path"].rpartition("/")[0] for meta in listed}:
            while parent and parent not in folders:
                folders.add(parent)
                parent = parent.rpartition("/")[0]
        return [
            Entry(f"{self._root}/{meta['path']}", meta["size"], calls.version_of(meta))
            for meta in listed
            if meta["size"] or meta["path"] not in folders
        ]

    def read(self, entry: Entry, start: int, stop: int, failures: int) -> Iterator[Any]:
        store = self._store("read")
        with self._translated():
            yield from calls.read_range(store, self._key(entry.path), entry, start, stop, failures)

    def upload(self, path: str, content: BinaryIO) -> None:
        store, part = self._store("upload"), max(_PART_BYTES, content.seek(0, os.SEEK_END) // _MOST_PARTS + 1)
        content.seek(0)
        with self._translated():
            store.put(self._key(path), content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, path: str) -> None:
        store = self._store("read")
        with self._translated():
            store.delete(self._key(path))

    def _key(self, path: str) -> str:
        return path[len(self._root) :].strip("/")

    def _completed(self) -> Settings:
        if self._settings is None:
            with self._lock:
                self._settings = self._settings or completed(self._kind, self._bucket, self._given)
        return self._settings

    def _secrets(self) -> list[str]:
        cloud = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}
        return secrets_in(self._given.config | self._given.client | cloud)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            with calls.translated(self._secrets):
                yield
        except Failure as failure:
            if failure.cause is Cause.DENIED and self._completed().lacks_credentials:
                raise Failure(Cause.DENIED, f"{failure}, and no credentials were found") from None
            raise

    def _store(self, use: str) -> Any:
        calls.refuse_fork()
        if use not in self._stores:
            settings = self._completed()
            with self._lock:
                self._stores[use] = self._stores.get(use) or self._connect(use, settings)
        return self._stores[use]

    def _connect(self, use: str, settings: Settings) -> Any:
        from obstore.store import AzureStore, GCSStore, S3Store

        # Nothing comes back while a part is being sent.
        timeout = self._timeout * (6 if use == "upload" else 1)
        arguments = calls.connection(settings.client, timeout, retries=0 if use == "read" else _PAGE_RETRIES)
        arguments["credential_provider"], config = settings.credential_provider, settings.config
        try:
            if self._kind == "az":
                return AzureStore.from_url(self._root, config=config, **arguments)
            if self._kind == "gs":
                return GCSStore(self._bucket, config=config, **arguments)
            # Otherwise the variable of this name would win over the endpoint that was given.
            endpoint = {"aws_endpoint_url_s3": config["endpoint"]} if "endpoint" in config else {}
            return S3Store(self._bucket, config=config | endpoint, **arguments)
        except Exception as error:
            text = str(error).partition("\n")[0]
        if unknown := re.match(r"Configuration key: '(.*)' is not valid", text):
            raise unknown_option(unknown[1], _USUAL_KEYS)
        raise ValueError(f"{self._root} cannot be opened with these settings: {without_secrets(text, self._secrets())}")
