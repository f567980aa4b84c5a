"""Repositories on the Hugging Face Hub: listed by its own library, and read as web files.

A file's version is the commit that was listed, and all reads ask for that commit. So a push during
training changes nothing, and no request is spent on looking for changes.
"""

import posixpath
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from rowfeed._storage.client import Cause, Entry, Failure, without_secrets
from rowfeed._storage.filesystems import cause_of
from rowfeed._storage.options import unknown_option
from rowfeed._storage.web import WebClient

Result = TypeVar("Result")


class HubClient:
    """Paths are like hf://datasets/owner/name@revision/folder/file."""

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        try:
            import huggingface_hub as hub
        except ImportError:
            raise ImportError("hf:// needs huggingface_hub. Install it with `pip install 'rowfeed[hf]'`.") from None
        for name in options.keys() - {"token", "endpoint"}:
            raise unknown_option(name, ("token", "endpoint"))
        self._options, self._timeout = options, timeout
        self._api = hub.HfApi(**options)
        self._parse = hub.parse_hf_uri
        self._commits: dict[tuple[str, str, str | None], str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HubClient, (self._options, self._timeout)

    @property
    def identity(self) -> str:
        return str(self._api.endpoint)

    def stat(self, path: str) -> Entry | None:
        found = self._look_up(path)
        return Entry(path, found.size, self._commit(path)) if hasattr(found, "size") else None

    def has_files(self, folder: str) -> bool:
        return not self._parse(folder).path_in_repo or hasattr(self._look_up(folder), "tree_id")

    def walk(self, folder: str) -> list[Entry]:
        place, commit = self._parse(folder), self._commit(folder)
        listed = self._attempt(
            lambda: list(
                self._api.list_repo_tree(
                    place.id, place.path_in_repo or None, recursive=True, revision=commit, repo_type=place.type
                )
            )
        )
        repository = folder.removesuffix(place.path_in_repo)
        return [
            Entry(posixpath.join(repository, file.path), file.size, commit) for file in listed if hasattr(file, "size")
        ]

    def read(self, entry: Entry, start: int, stop: int, failures: int) -> Iterator[Any]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        place = self._parse(entry.path)
        url = hf_hub_url(
            place.id, place.path_in_repo, repo_type=place.type, revision=entry.version, endpoint=self._api.endpoint
        )
        web = WebClient(url, {"default_headers": build_hf_headers(token=self._api.token)}, self._timeout)
        return web.read(Entry(web.path, entry.size, ""), start, stop, failures)

    def upload(self, path: str, content: BinaryIO) -> None:
        raise Failure(Cause.REJECTED, "the Hub is only read from. Write to a folder, and upload that")

    def delete(self, path: str) -> None:
        raise Failure(Cause.REJECTED, "the Hub is only read from")

    def _look_up(self, path: str) -> Any:
        place = self._parse(path)
        if not place.path_in_repo:
            return None
        commit = self._commit(path)
        found = self._attempt(
            lambda: self._api.get_paths_info(place.id, [place.path_in_repo], revision=commit, repo_type=place.type)
        )
        return found[0] if found else None

    def _commit(self, path: str) -> str:
        place = self._parse(path)
        key = place.type, place.id, place.revision
        if key not in self._commits:
            info = self._attempt(
                lambda: self._api.repo_info(
                    place.id, revision=place.revision, repo_type=place.type, timeout=self._timeout
                )
            )
            self._commits.setdefault(key, info.sha)
        return self._commits[key]

    def _attempt(self, call: Callable[[], Result]) -> Result:
        from huggingface_hub import errors

        try:
            return call()
        except errors.GatedRepoError:
            raise Failure(Cause.DENIED, "the repository is gated. Ask for access, and log in") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise Failure(Cause.NO_ROOT, "there is no such repository or revision, or it is private") from None
        except errors.EntryNotFoundError:
            raise Failure(Cause.MISSING, "there is no such folder") from None
        except Exception as error:
            cause = Cause.REJECTED if isinstance(error, errors.OfflineModeIsEnabled) else cause_of(error)
            raise Failure(cause, without_secrets(f"{type(error).__name__}: {error}".partition("\n")[0])) from None
