"""Compares a job's code, and the files that it declares, with what its folder has recorded."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rowfeed._jobs.fingerprints import stamp_of, whole_digests
from rowfeed._jobs.user_code.functions import short_digest
from rowfeed._jobs.user_code.ownership import local_folders
from rowfeed._jobs.user_code.reads import DECLARED, LEAST_STAMPED_BYTES, Places, Read
from rowfeed._jobs.user_code.version_1 import first_fingerprints
from rowfeed._jobs.user_code.walk import CodeWalk
from rowfeed._jobs.user_code.watch import Scope
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing

# No part can have this name. Fingerprints of the first version have no such entry.
_VERSION_KEY, _VERSION = "<version>", "3"

# Code that runs in this process may change its own counters and caches, which does not make it another job.
# For the fingerprints that such a run left behind, these are the ones that it started with.
_before_running: dict[str, Mapping[str, str]] = {}


class UserCode:
    """The code and values that a job's `fn`, `setup` or dataset can reach, as they are before it runs."""

    def __init__(
        self, roots: Mapping[str, Any], depends_on: Sequence[Listing] = (), outputs: Sequence[str] = ()
    ) -> None:
        self._roots, self._depends_on = roots, depends_on
        self._walk = _walk(roots, _VERSION)
        self._by_version = {_VERSION: _as_before_running(self._walk.digests)}
        self._declared: list[Read] = []
        self.places = Places(local_folders(roots), outputs)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {_VERSION_KEY: _VERSION, **self._by_version[_VERSION]}

    @property
    def was_partly_recorded(self) -> bool:
        """Whether an earlier rowfeed began the job, and is known to have missed some of what the code holds."""
        return "1" in self._by_version or ("2" in self._by_version and bool(self._walk.problems))

    @property
    def unchecked(self) -> list[str]:
        """Say which values cannot be compared, unless the user has said where their content comes from."""
        is_older = len(self._by_version) > 1
        return [] if self._depends_on or is_older else list(self._walk.problems)

    def scope(self, inputs: Sequence[StoredFile]) -> Scope:
        held = self._walk.held
        return Scope(self.places, [file.path for file in inputs[:1]], held.strings, held.optional, self._declared)

    def changes(self, recorded: Mapping[str, Any]) -> list[str]:
        """Name the parts that differ from a record's."""
        version = recorded.get(_VERSION_KEY, "1")
        if version not in ("1", "2", _VERSION):
            return ["the version of rowfeed's fingerprints"]
        if version not in self._by_version:
            self._by_version[version] = _as_before_running(self._digests(version))
        digests = self._by_version[version]
        if version == "1":
            return [name for name in {**recorded, **digests} if recorded.get(name) != digests.get(name)]
        # A part that only one side has was added or removed by a change in a part that both have.
        changed = [
            self._walk.labels.get(name, name)
            for name, digest in digests.items()
            if name in recorded and set(digest.split("/")).isdisjoint(str(recorded[name]).split("/"))
        ]
        return list(dict.fromkeys(name.removesuffix("()") for name in changed))

    def declare(self, recorded: Sequence[Read], begun: float) -> list[str]:
        """Digest `depends_on` and the datasets that the code holds, and name those that differ from the record's.

        One that the record lacks has changed if it was modified after the job had `begun`.
        """
        known = {(read.name, read.stamp): read.digest for read in recorded if read.kind == DECLARED}
        self._declared, changed = [], []
        for name, files in self._declared_files.items():
            stamps = [stamp_of(file) for file in files.values()]
            is_stamped = all(stamps) and sum(file.size for file in files.values()) >= LEAST_STAMPED_BYTES
            stamp = short_digest(repr([list(files), stamps])) if is_stamped else ""
            digest = stamp and known.get((name, stamp))
            digest = digest or short_digest(repr([list(files), whole_digests(list(files.values()))]))
            self._declared.append(Read(DECLARED, name, "", digest, stamp))
            if all(name != each for each, _ in known) and any(file.modified > begun for file in files.values()):
                changed.append(name)
        now = {read.name: read.digest for read in self._declared}
        return list(dict.fromkeys(changed + [name for (name, _), digest in known.items() if now.get(name) != digest]))

    def note_run(self) -> None:
        """Remember what the code has done to its own values by running in this process."""
        for version, digests in self._by_version.items():
            _before_running[str(self._digests(version))] = digests

    def _digests(self, version: str) -> Mapping[str, str]:
        return first_fingerprints(self._roots) if version == "1" else _walk(self._roots, version).digests

    @cached_property
    def _declared_files(self) -> dict[str, dict[tuple[int, str], StoredFile]]:
        """Return each group's files, by names that do not depend on where the group lies."""
        groups = defaultdict[str, list[tuple[str, StoredFile]]](list)
        for listing in self._depends_on:
            name = posixpath.basename(listing.files[0].path if listing.named else listing.root)
            files = (file for file in listing.files if not self.places.is_output(file.path))
            groups[f"{name} of depends_on"] += [(file.path.removeprefix(listing.root), file) for file in files]
        for part, held in self._walk.held.files.items():
            groups[f"the data of {part}"] += [("", file) for file in held]
        return {
            name: {(place, path): file for place, (path, file) in enumerate(files)} for name, files in groups.items()
        }


def _walk(roots: Mapping[str, Any], version: str) -> CodeWalk:
    """Digest each part. Where it has two digests, parted by a slash, it is unchanged if either is."""
    walk = CodeWalk(roots, is_thorough=version != "2")
    # A path beside the script is the same if it moved with the script, and also if it stayed when that moved.
    whole = CodeWalk(roots, is_thorough=version != "2", whole_paths=True).digests if walk.has_local_paths else {}
    for name, digest in whole.items():
        if walk.digests.get(name, digest) != digest:
            walk.digests[name] += f"/{digest}"
    return walk


def _as_before_running(digests: Mapping[str, str]) -> Mapping[str, str]:
    return _before_running.get(str(digests), digests)
