"""Compares a job's code with the fingerprints in its record."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from rowfeed._errors import printable, warn
from rowfeed._jobs.changes import listed
from rowfeed._jobs.user_code.version_1 import first_fingerprints
from rowfeed._jobs.user_code.walk import CodeWalk

# No part can have this name. Fingerprints of the first version have no such entry.
_VERSION_KEY, _VERSION = "<version>", "2"

# Code that runs in this process may change its own counters and caches, which does not make it another job.
# For the fingerprints that such a run left behind, these are the ones that it started with.
_before_running: dict[str, Mapping[str, str]] = {}


class UserCode:
    """The code and values that a job's `fn`, `setup` or dataset can reach, as they are before it runs."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._walk = _walk(roots)
        self._digests = _as_before_running(self._walk.digests)
        self._had_first_version = self._has_warned = False

    @property
    def fingerprints(self) -> dict[str, str]:
        return {_VERSION_KEY: _VERSION, **self._digests}

    def changes(self, recorded: Mapping[str, Any]) -> list[str]:
        """Name the parts that differ from a record's."""
        if _VERSION_KEY not in recorded:
            self._had_first_version = True
            return [name for name in {**recorded, **self._first} if recorded.get(name) != self._first.get(name)]
        if recorded[_VERSION_KEY] != _VERSION:
            return ["the version of rowfeed's fingerprints"]
        # A part that only one side has was added or removed by a change in a part that both have.
        changed = [
            self._walk.labels.get(name, name)
            for name, digest in self._digests.items()
            if name in recorded and set(digest.split("/")).isdisjoint(str(recorded[name]).split("/"))
        ]
        return list(dict.fromkeys(name.removesuffix("()") for name in changed))

    def warn_if_unchecked(self, folder: str) -> None:
        """Say, as finished work is reused, in which ways the code could have changed unnoticed."""
        problems = list(self._walk.problems)
        if self._had_first_version:
            problems = [f"the earlier rowfeed that began the job noted only some of what {min(self._roots)} uses"]
        if problems and not self._has_warned:
            self._has_warned = True
            warn(
                f"The finished work in {folder} is kept, but not all of the job could be checked for changes: "
                f"{printable(listed(problems, '; '))}. If that has changed, pass overwrite=True (--overwrite). "
                "allow_changes=True turns off the check and this warning."
            )

    def note_run(self) -> None:
        """Remember what the code has done to its own values by running in this process."""
        _before_running[str(_walk(self._roots).digests)] = self._digests
        if self._had_first_version:
            _before_running[str(first_fingerprints(self._roots))] = self._first

    @cached_property
    def _first(self) -> Mapping[str, str]:
        return _as_before_running(first_fingerprints(self._roots))


def _walk(roots: Mapping[str, Any]) -> CodeWalk:
    """Digest each part. Where it has two digests, parted by a slash, it is unchanged if either is."""
    walk = CodeWalk(roots)
    # A path beside the script is the same if it moved with the script, and also if it stayed when that moved.
    for name, digest in CodeWalk(roots, whole_paths=True).digests.items() if walk.has_local_paths else ():
        if walk.digests.get(name, digest) != digest:
            walk.digests[name] += f"/{digest}"
    return walk


def _as_before_running(digests: Mapping[str, str]) -> Mapping[str, str]:
    return _before_running.get(str(digests), digests)
