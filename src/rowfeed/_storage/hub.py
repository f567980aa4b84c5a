"""Repositories on the Hugging Face Hub.

A file's version is the commit that was listed, and all reads ask for that commit. So a push during training changes
nothing. The Hub limits requests to /resolve/, so a process resolves each file once, and reads all its ranges from the
signed URL that it was sent to. Requests go through huggingface_hub's session but not through its listing functions,
which have no timeout and wait out a rate limit where they cannot be cancelled.
"""

import functools
import posixpath
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from rowfeed._runtime.parallel import Cancelled, in_background
from rowfeed._storage.client import Cause, Failure, FileInfo
from rowfeed._storage.filesystems import failure_of
from rowfeed._storage.obstore_calls import refuse_fork
from rowfeed._storage.options import unknown_option
from rowfeed._storage.web import WebClient

Result = TypeVar("Result")

_MOST_REDIRECTS = 10
# Servers refuse an expired signature with 400, 401, 403, 404 or 410. The file may also have moved to another host.
_STALE_LINK = (Cause.DENIED, Cause.EXPIRED, Cause.MISSING, Cause.REJECTED, Cause.NO_CONNECTION)


class HubClient:
    """Reads paths like hf://datasets/owner/name@revision/folder/file."""

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        try:
            import huggingface_hub as hub
        except ImportError:
            raise ImportError("hf:// needs huggingface_hub. Install it with `pip install 'rowfeed[hf]'`.") from None
        for name in options.keys() - {"token", "endpoint"}:
            raise unknown_option(name, ("token", "endpoint"))
        self._options, self._timeout, self._hub = options, timeout, hub
        self._api = hub.HfApi(**options)
        self._endpoint = str(self._api.endpoint).rstrip("/")
        self._commits: dict[tuple[str, str, str | None], str] = {}
        # By folder, the files so far and the next page of a listing that failed midway.
        self._unfinished: dict[str, tuple[list[FileInfo], str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HubClient, (self._options, self._timeout)

    @property
    def identity(self) -> str:
        return str(self._api.endpoint)

    def stat(self, path: str) -> FileInfo | None:
        found = self._look_up(path)
        return FileInfo(path, found["size"], self._commit(path)) if found.get("type") == "file" else None

    def has_files(self, folder: str) -> bool:
        return not self._hub.parse_hf_uri(folder).path_in_repo or self._look_up(folder).get("type") == "directory"

    def walk(self, folder: str) -> list[FileInfo]:
        inner, commit = self._hub.parse_hf_uri(folder).path_in_repo, self._commit(folder)
        first = f"{self._api_url(folder, 'tree')}/{quote(inner, safe='')}".rstrip("/") + "?recursive=true"
        entries, url = self._unfinished.pop(folder, ([], first))
        while url:
            try:
                page, url = self._json("GET", url)
            except Failure:
                self._unfinished[folder] = entries, url
                raise
            entries += [
                FileInfo(posixpath.join(folder.removesuffix(inner), found["path"]), found["size"], commit)
                for found in page
                if found["type"] == "file"
            ]
        return entries

    def read(self, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
        refuse_fork()
        place = self._hub.parse_hf_uri(entry.path)
        url = self._hub.hf_hub_url(
            place.id, place.path_in_repo, repo_type=place.type, revision=entry.version, endpoint=self._endpoint
        )
        with _links_lock:
            link = _link(url, self._headers(url).get("authorization"), self._timeout)
        web, is_new = link.client(lambda: self._resolve(url))
        try:
            for chunk in web.read(FileInfo(web.path, entry.size, ""), start, stop, failures):
                start += len(chunk)
                yield chunk
        except Failure as failure:
            if failure.cause not in _STALE_LINK:
                raise
            link.forget(web)
            if is_new:
                raise
            yield from self.read(entry, start, stop, failures)

    def upload(self, path: str, content: BinaryIO) -> None:
        raise Failure(Cause.REJECTED, "the Hub is only read from. Write to a folder, and upload that")

    def delete(self, path: str) -> None:
        raise Failure(Cause.REJECTED, "the Hub is only read from")

    def _resolve(self, url: str) -> WebClient:
        """Follow redirects until one leaves the Hub, or until the Hub sends the file itself."""

        def redirect_of(url: str) -> str | None:
            arguments = {"headers": self._headers(url), "timeout": self._timeout, "follow_redirects": False}
            with self._hub.get_session().stream("GET", url, **arguments) as answer:
                if answer.is_success:
                    return None
                answer.read()
                if not answer.has_redirect_location:
                    self._hub.utils.hf_raise_for_status(answer)
                return urljoin(url, str(answer.headers["location"]))

        for _ in range(_MOST_REDIRECTS):
            if not self._is_hub(url) or not (target := self._attempt(functools.partial(redirect_of, url))):
                return WebClient(url, {"default_headers": self._headers(url)}, self._timeout)
            url = target
        raise Failure(Cause.REJECTED, "the Hub redirects in a circle")

    def _look_up(self, path: str) -> dict[str, Any]:
        inner = self._hub.parse_hf_uri(path).path_in_repo
        found = self._json("POST", self._api_url(path, "paths-info"), data={"paths": [inner]})[0] if inner else []
        return found[0] if found else {}

    def _commit(self, path: str) -> str:
        place = self._hub.parse_hf_uri(path)
        key = place.type, place.id, place.revision
        if key not in self._commits:
            arguments = {"revision": place.revision, "repo_type": place.type, "timeout": self._timeout}
            info = self._attempt(lambda: self._api.repo_info(place.id, expand=["sha"], **arguments))
            self._commits.setdefault(key, info.sha)
        return self._commits[key]

    def _api_url(self, path: str, route: str) -> str:
        place = self._hub.parse_hf_uri(path)
        return f"{self._endpoint}/api/{place.type}s/{place.id}/{route}/{self._commit(path)}"

    def _json(self, method: str, url: str, **arguments: Any) -> tuple[Any, str]:
        """Return the answer's content, and the URL of the next page if there is one."""

        def ask() -> tuple[Any, str]:
            session, headers = self._hub.get_session(), self._headers(url)
            answer = session.request(method, url, headers=headers, timeout=self._timeout, **arguments)
            self._hub.utils.hf_raise_for_status(answer)
            following = answer.links.get("next", {}).get("url", "")
            return answer.json(), following and urljoin(url, following)

        return self._attempt(ask)

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url.lower())[:2] == urlsplit(self._endpoint.lower())[:2]

    def _headers(self, url: str) -> dict[str, str]:
        """Return the headers for a URL. Only the Hub gets the token."""
        return dict(self._hub.utils.build_hf_headers(token=self._api.token)) if self._is_hub(url) else {}

    def _attempt(self, request: Callable[[], Result]) -> Result:
        from huggingface_hub import errors

        try:
            # The client's timeout is for silence. This one ends an answer that only trickles.
            return in_background(request, 2 * self._timeout)
        except Cancelled:
            raise
        except errors.GatedRepoError:
            raise Failure(Cause.DENIED, "the repository is gated. Ask for access, and log in") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise Failure(Cause.NO_ROOT, "there is no such repository or revision, or it is private") from None
        except errors.EntryNotFoundError:
            raise Failure(Cause.MISSING, "there is no such file or folder") from None
        except errors.OfflineModeIsEnabled:
            raise Failure(Cause.REJECTED, "HF_HUB_OFFLINE is set") from None
        except Exception as error:
            raise failure_of(error) from None


@dataclass
class _Link:
    """Holds where one file's bytes are. Of the threads that need it at once, only one asks the Hub."""

    _client: WebClient | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def client(self, resolve: Callable[[], WebClient]) -> tuple[WebClient, bool]:
        """Return the client for the file's URL, and whether this call resolved it."""
        with self._lock:
            is_new = self._client is None
            self._client = self._client or resolve()
            return self._client, is_new

    def forget(self, client: WebClient) -> None:
        with self._lock:
            if self._client is client:
                self._client = None


_links_lock = threading.Lock()


# Links belong to the process, since a job's worker unpickles a new client for each task.
@functools.lru_cache(maxsize=1 << 15)
def _link(url: str, authorization: str | None, timeout: float) -> _Link:
    return _Link()
