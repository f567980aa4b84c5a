"""Turns the paths that a user gives into a list of files, in an order that no machine changes."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rowfeed._errors import printable
from rowfeed._runtime.arguments import suggestion
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.client import shown
from rowfeed._storage.files import Store, StoredFile
from rowfeed._storage.local import LocalStore
from rowfeed._storage.locate import Locator
from rowfeed._storage.retries import AccessDenied

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Found = TypeVar("Found")

_WILDCARD = re.compile(r"[*?\[]")
# The endings of files that some tool is still writing, or keeps beside the data.
_LEFTOVER = re.compile(
    r"(~|_\$folder\$|\.(crc|tmp|temp|part|partial|incomplete|inprogress|crdownload|_copying_|bak|lock))$", re.IGNORECASE
)


@dataclass(frozen=True)
class Listing:
    """The files that one path, folder or pattern stands for."""

    root: str  # the folder that names are relative to
    files: list[StoredFile]
    hidden: list[StoredFile]  # markers, logs and temporary files
    named: bool  # the path is that of a file, so the user meant this very one
    pattern: tuple[str, ...] = ()  # the path's parts below the root, if it is a pattern

    def takes_in(self, path: str) -> bool:
        """Return whether a path below the root matches the pattern. Without a pattern, every such path does."""
        return _matches(_names_in(path[len(self.root) :]), self.pattern)

    def names_below(self, file: StoredFile) -> list[str]:
        """Return the folders between the root and a file, and the file's name."""
        return _names_in(file.path[len(self.root) :])

    def shown(self, *names: str) -> str:
        """Return the root, or a path below it, for a message."""
        return printable(shown(posixpath.join(self.root, *names)))


def list_paths(
    paths: Paths, filesystem: Any = None, storage_options: Mapping[str, Any] | None = None, cache: Any = None
) -> list[Listing]:
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    if isinstance(paths, bytes | dict | set | frozenset) or not isinstance(paths, Iterable):
        raise TypeError(f"Expected a path or a list of paths, not a {type(paths).__name__}.")
    places = Locator(filesystem, storage_options, cache).locate_all(list(paths))
    if all(store.is_local for store, _ in places):
        return [_list_path(*place) for place in places]
    return list(ordered_map(lambda place: _list_path(*place), places))


def relative_names(listings: Sequence[Listing], files: Iterable[StoredFile]) -> list[str]:
    """Return each file's path below the folder that holds all listings. These names stay the same when data moves."""
    depth = len(os.path.commonprefix([_names_in(listing.root) for listing in listings]))  # noqa: RUF071
    return ["/".join(_names_in(file.path)[depth:]) for file in files]


def natural_order(path: str) -> list[tuple[list[Any], str]]:
    """Return a sort key that reads digits as numbers, so that part-2 comes before part-10."""
    return [
        ([int(run) if place % 2 else run for place, run in enumerate(re.split(r"([0-9]+)", name))], name)
        for name in path.split("/")
    ]


def _names_in(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _list_path(store: Store, path: str) -> Listing:
    denials: list[AccessDenied] = []

    def probe(look: Callable[[str], Found | None], name: str) -> Found | None:
        try:
            return look(name)
        except AccessDenied as denial:
            if not _WILDCARD.search(name):
                raise
            # It may be a pattern, and nobody needs access to the pattern's own text.
            denials.append(denial)
            return None

    # A name that exists wins over its reading as a pattern, so brackets in names need no escape.
    if file := probe(store.find, path):
        return Listing(posixpath.dirname(path), [file], [], named=True)
    root, pattern = path, list[str]()
    while (found := probe(partial(_files_in, store), root)) is None:
        if not _WILDCARD.search(root):
            raise denials[0] if denials else FileNotFoundError(_missing(store, path))
        root, name = posixpath.split(root)
        pattern.insert(0, name)
    files, hidden = list[StoredFile](), list[StoredFile]()
    for file in sorted(found, key=lambda file: natural_order(file.path)):
        names = file.path[len(root) :].strip("/").split("/")
        if any(map(_is_hidden, names)) or _LEFTOVER.search(names[-1]):
            hidden.append(file)
        elif _matches(names, pattern):
            files.append(file)
    if pattern and not files:
        raise denials[0] if denials else FileNotFoundError(f"No file matches {shown(path)}.")
    return Listing(root, files, hidden, named=False, pattern=tuple(pattern))


def _files_in(store: Store, folder: str) -> list[StoredFile] | None:
    """Return a folder's files, or None if it is no folder. A remote one without files does not exist."""
    if store.is_local:
        return list(store.walk(folder)) if store.is_folder(folder) else None
    return list(store.walk(folder)) or None


def _is_hidden(name: str) -> bool:
    # Spark's rule: a partition folder such as _day=3 holds data.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether the path, or a folder that it lies in, matches. "**" stands for any folders."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _missing(store: Store, path: str) -> str:
    folder, name = posixpath.split(path)
    beside = os.listdir(folder) if isinstance(store, LocalStore) and store.is_folder(folder) else []
    hint = " A web server cannot be listed: give each file's URL." if re.match(r"https?://.*(\*|/$)", path) else ""
    return f"There is no file or folder {shown(path)}.{suggestion(name, beside[:10_000])}{hint}"
