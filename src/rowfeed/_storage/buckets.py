"""The client for S3, Google Cloud Storage and Azure, which is built on obstore."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, BinaryIO

from rowfeed._runtime.parallel import pause
from rowfeed._storage import obstore_calls as calls
from rowfeed._storage.client import Cause, Client, Failure, FileInfo, secrets_in, without_secrets
from rowfeed._storage.credentials import completed
from rowfeed._storage.credentials.aws import with_bucket_in_host
from rowfeed._storage.filesystems import ArrowClient
from rowfeed._storage.headers import refusal_headers
from rowfeed._storage.options import ObstoreSettings, is_on, unknown_option

_USUAL_KEYS = ("key", "secret", "token", "region", "endpoint", "profile", "access_key_id", "secret_access_key")
# A listing or an upload is many requests, so obstore repeats single ones before the whole is given up.
_PAGE_RETRIES = 3
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 10_000, 4


class BucketClient:
    """Reads and writes one bucket. Paths start with `root`, such as "s3://bucket"."""

    def __init__(self, kind: str, root: str, settings: ObstoreSettings, timeout: float) -> None:
        self._kind, self._root, self._given, self._timeout = kind, root, settings, timeout
        self._bucket = root.partition("://")[2]
        # Each process finds its own credentials, and opens its own connections.
        self._settings: ObstoreSettings | None = None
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
        options = self._obstore_config(settings) | settings.client
        if self._kind == "s3" and settings.credential_provider:
            options |= {name: value for name, value in settings.credential_provider().items() if value}
        plain = {name: value for name, value in options.items() if isinstance(value, str | bool)}
        return {name: value if isinstance(value, str) else str(value).lower() for name, value in plain.items()}

    def after_fork(self) -> Client:
        """Return a client for a forked process, in which obstore does not work. Only S3 has one."""
        if self._kind != "s3":
            return self
        from pyarrow import fs

        options = BucketClient(self._kind, self._root, self._given, self._timeout).native_options()
        endpoint, is_virtual = options.get("endpoint"), is_on(options["virtual_hosted_style_request"])
        if endpoint and is_virtual:
            # PyArrow adds the bucket itself.
            is_virtual = f"://{self._bucket}." in endpoint
            endpoint = endpoint.replace(f"://{self._bucket}.", "://").removesuffix(f"/{self._bucket}")
        filesystem = fs.S3FileSystem(
            access_key=options.get("access_key_id"),
            secret_key=options.get("secret_access_key"),
            session_token=options.get("token"),
            anonymous=is_on(options.get("skip_signature")),
            region=options["region"],
            endpoint_override=endpoint,
            force_virtual_addressing=is_virtual,
            proxy_options=options.get("proxy_url"),
        )
        return ArrowClient(filesystem, self._timeout, prefix=self._root.removesuffix(self._bucket))

    def stat(self, path: str) -> FileInfo | None:
        if not self._key(path):
            return None
        try:
            with self._using("read", path) as store:
                meta = store.head(self._key(path))
        except Failure as failure:
            if failure.cause is Cause.DENIED and self._listing_shows_no_file(path):
                return None
            raise
        # Some servers show a folder as an empty object.
        if not meta["size"] and self.has_files(path):
            return None
        return calls.file_info(path, meta)

    def has_files(self, folder: str) -> bool:
        with self._using("list", folder) as store:
            return bool(next(iter(store.list(self._key(folder) or None, chunk_size=1)), None))

    def walk(self, folder: str) -> list[FileInfo]:
        listed = []
        with self._using("list", folder) as store:
            for page in store.list(self._key(folder) or None, chunk_size=1000):
                pause(0)
                listed += page
        # Tools mark a folder with an empty object, which is listed under the folder's own name.
        folders = {self._key(folder)}
        for parent in {meta["path"].rpartition("/")[0] for meta in listed}:
            while parent and parent not in folders:
                folders.add(parent)
                parent = parent.rpartition("/")[0]
        return [
            calls.file_info(f"{self._root}/{meta['path']}", meta)
            for meta in listed
            if meta["size"] or meta["path"] not in folders
        ]

    def read(self, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
        with self._using("read", entry.path) as store:
            yield from calls.read_range(store, self._key(entry.path), entry, start, stop, failures)

    def upload(self, path: str, content: BinaryIO) -> None:
        part = max(_PART_BYTES, content.seek(0, os.SEEK_END) // _MOST_PARTS + 1)
        content.seek(0)
        with self._using("upload", path) as store:
            store.put(self._key(path), content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, path: str) -> None:
        with self._using("read", path) as store:
            store.delete(self._key(path))

    def _listing_shows_no_file(self, path: str) -> bool:
        """Tell a missing object from a forbidden one.

        S3 answers 403 for both unless the caller may list the whole bucket. Keys that cover only team/data/* also get
        403 for team/data itself and for a listing of team/, but may list team/data/.
        """
        key = self._key(path)
        folder = key.rpartition("/")[0]
        with _unless_denied(), self._using("list", path) as store:
            # Keys are listed in order, from the first one after the offset.
            pages = store.list(folder or None, offset=key[:-1] or None, chunk_size=1)
            found = next((meta for page in pages for meta in page if meta["path"] >= key), None)
            return not found or found["path"] != key or (not found["size"] and self.has_files(path))
        with _unless_denied():
            self.has_files(path)
            return True
        return False

    def _key(self, path: str) -> str:
        return path[len(self._root) :].strip("/")

    def _completed(self) -> ObstoreSettings:
        if self._settings is None:
            with self._lock:
                self._settings = self._settings or completed(self._kind, self._bucket, self._given)
        return self._settings

    def _secrets(self) -> list[str]:
        cloud = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}
        found = self._settings.config if self._settings else {}
        return secrets_in(self._given.config | self._given.client | found | cloud)

    @contextmanager
    def _using(self, use: str, path: str) -> Iterator[Any]:
        """Lend obstore's store for "read", "list" or "upload", and translate the errors of the block."""
        calls.refuse_fork()
        settings = self._completed()
        region, store = settings.config.get("region"), self._store(use)

        def headers_at(url: str) -> dict[str, str]:
            if self._kind == "s3" and not settings.config["skip_signature"]:
                import obstore

                # A limit may hold only for this user. Other clouds would need one more request to sign a URL.
                with suppress(obstore.exceptions.BaseError):
                    url = obstore.sign(store, "GET", self._key(path) or "_", timedelta(minutes=1))
            return refusal_headers(url, settings.client, self._timeout)

        try:
            with calls.translated(self._secrets, headers_at):
                yield store
        except Failure as failure:
            if isinstance(failure, calls.RegionFailure) and failure.region != region:
                with self._lock:
                    self._given.config["region"] = settings.config["region"] = failure.region
                    self._stores = {}
                raise Failure(Cause.TRANSIENT, f"the bucket lies in the region {failure.region}") from None
            # Unless requests are anonymous, obstore may have failed to get a token from a metadata service.
            if settings.login_advice and (failure.cause is Cause.DENIED or not settings.config.get("skip_signature")):
                failure.args = (f"{failure}. {settings.login_advice}",)
            raise

    def _store(self, use: str) -> Any:
        settings = self._completed()
        with self._lock:
            if use not in self._stores:
                self._stores[use] = self._connect(use, settings)
            return self._stores[use]

    def _obstore_config(self, settings: ObstoreSettings) -> dict[str, Any]:
        config = settings.config
        if self._kind == "s3" and config["virtual_hosted_style_request"] and "endpoint" in config:
            return config | {"endpoint": with_bucket_in_host(config["endpoint"], self._bucket)}
        return config

    def _connect(self, use: str, settings: ObstoreSettings) -> Any:
        from obstore.store import AzureStore, GCSStore, S3Store

        # Nothing comes back while a part is being sent.
        timeout = self._timeout * (6 if use == "upload" else 1)
        arguments = calls.connection(settings.client, timeout, retries=0 if use == "read" else _PAGE_RETRIES)
        arguments["credential_provider"], config = settings.credential_provider, self._obstore_config(settings)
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


@contextmanager
def _unless_denied() -> Iterator[None]:
    """End the block quietly if the store denies a request in it."""
    try:
        yield
    except Failure as failure:
        if failure.cause is not Cause.DENIED:
            raise
