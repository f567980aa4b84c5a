"""Notes which files, listings and variables a job's code reads while it runs, in the process that runs it.

Python's audit events report files and listings. There is none for variables, so `os.environ`'s lookup is wrapped.
Neither hook can be taken away safely, and both do nothing outside a call of the job's code.

Whatever the job writes itself is left out: its logs, caches and temporary files are results, and no inputs.
"""

import functools
import glob
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from rowfeed._jobs.fingerprints import stamp_of
from rowfeed._jobs.user_code.held_paths import data_files, held_paths, named_in_settings
from rowfeed._jobs.user_code.ownership import is_own_file
from rowfeed._jobs.user_code.reads import (
    ABSENT,
    FILE,
    LISTING,
    VARIABLE,
    WRITTEN,
    Places,
    Read,
    local_file,
    variable_digest,
    with_digest,
)

# These say where and by whom a job is run, and differ from worker to worker.
_OF_THE_MACHINE = re.compile(
    r"((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE)|WORKER_ID|NUM_WORKERS|JOB_COMPLETION_INDEX|MASTER_(ADDR|PORT)"
    r"|(SLURM|OMPI|PMIX?|PBS|LSB|TORCHELASTIC|RAY|KUBERNETES|AWS|AZURE|XDG)_.*|.*_(VISIBLE_DEVICES|THREADS)"
    r"|TMPDIR|TE?MP|HOME|USER|LOGNAME|HOSTNAME|PWD|(LD_LIBRARY_|PYTHON)?PATH|PYTHONHASHSEED|HF_TOKEN"
)
_NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm))/|.*/__pycache__/")
# Where libraries keep their settings, credentials and downloads, which differ from machine to machine.
_OF_LIBRARIES = re.compile(
    r"/(etc|run|var/run|usr/lib|usr/share)/|.*/(\.cache/|\.config/|models--|token$)|"
    + re.escape(os.path.expanduser("~/."))
)
# These read code, which is compared in another way.
_CODE_READERS = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "linecache", "inspect")
_ENVIRON_HELPERS = ("os", "collections.abc", "_collections_abc", "posixpath", "ntpath", __name__)
# A task digests this much of what it has read. The job's own process does the rest, once for all its workers.
_DIGESTED_BYTES = 256 << 20
_VERSIONS_OF_SCRATCH = 3  # a file that one task finds in this many versions is one that it writes itself

_calls: dict[int, "Watch"] = {}  # by the thread that is in the job's code


class Scope(NamedTuple):
    """What a worker needs to know to watch a job's code."""

    places: Places
    inputs: Sequence[str]  # paths of some input files
    strings: Collection[str]  # those that the code holds
    optional: Collection[str]  # paths that it reads if they exist
    declared: Sequence[Read]


class _Sight(NamedTuple):
    kind: str
    name: str
    path: str
    state: str  # a file's stamp, or a listing's digest


class Watch:
    """Collects what one worker's calls of a job's code read. It is the context of each such call.

    What a failed call has read counts only with `keeps_failures`, when the failure becomes part of the output.
    """

    def __init__(self, scope: Scope, keeps_failures: bool) -> None:
        _install_hooks()
        self._keeps_failures = keeps_failures
        self._scope, self._places = scope, scope.places
        self._other_threads = {thread.ident for thread in threading.enumerate()}
        self._new = list(scope.declared)
        # Since the last `take`, each with whether a change of it would be the job's own doing.
        self._sights: dict[_Sight, bool] = {}
        self._taken: set[_Sight] = set()
        self._counted: set[str] = set()  # the paths that a `take` has reported, or would have
        self._written: set[str] = set()
        self._opened_kinds: set[tuple[str, str]] = set()
        self._held: list[_Sight] = []
        self._variables: dict[str, str] = {}
        self._copying: tuple[Any, int] | None = None  # the instruction that goes through all variables
        self._hold(scope.strings)
        self._held += filter(None, (self._sight(FILE, path) for path in scope.optional if not os.path.exists(path)))

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._before = _calls.get(thread), len(self._sights), len(self._new)
        _calls[thread] = self

    def __exit__(self, failure: object, *_: object) -> None:
        outer, sights, new = self._before
        if outer:  # that job's code runs this job
            _calls[threading.get_ident()] = outer
        else:
            del _calls[threading.get_ident()]
        if failure and not self._keeps_failures:
            self._sights = dict(list(self._sights.items())[:sights])
            for read in self._new[new:]:
                self._variables.pop(read.name, None)
            del self._new[new:]

    def take(self) -> list[Read]:
        """Return what has been read since the last time, and was not reported before."""
        # Each of a list of files that Python is seen to open counts only once a finished task has read it.
        seen = {each for each in _in_lists(self._held) if _kind_of_file(each.path) in self._opened_kinds}
        held = [sight for sight in self._held if sight not in seen]
        sights, reads = {**dict.fromkeys(held, True), **self._sights}, self._new
        self._sights, self._new = {}, []
        self._held = [sight for sight in self._held if sight.kind == LISTING]
        versions, room = Counter(path for path, _ in {(each.path, each.state) for each in sights}), _DIGESTED_BYTES
        for sight, may_write in sights.items():
            now = self._state(sight.kind, sight.path)
            is_own = may_write or ABSENT in (sight.state, now) or versions[sight.path] >= _VERSIONS_OF_SCRATCH
            if self._is_written(sight.path) or (now != sight.state and is_own):
                self._written.add(sight.path)
        # A library that has replaced one of a list of files is writing the job's results there.
        replaced = {_kind_of_file(each.path) for each in held if each.kind == FILE and each.path in self._written}
        self._written.update(each.path for each in _in_lists(held) if _kind_of_file(each.path) in replaced)
        for sight in sights.keys() - self._taken:
            kind, name, path, state = sight
            self._counted.add(path)
            if path in self._written:
                continue
            self._taken.add(sight)
            if kind == LISTING or state == ABSENT:
                reads.append(Read(kind, name, path, state))
                continue
            if file := local_file(path):
                room -= file.size
            read = Read(kind, name, path, "", state)
            reads.append(with_digest(read) if room >= 0 else read)
        # Other workers may have read them, and not know. Temporary files are gone, and need no word.
        own = self._counted & self._written
        self._counted -= own
        return reads + [Read(WRITTEN, "", path) for path in own if os.path.exists(path) or glob.has_magic(path)]

    def on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL):
            self._written.add(os.path.abspath(os.fsdecode(path)))
        elif mode or os.path.isfile(path):  # `os.open` also takes names within folders that are open
            self._read(FILE, os.fsdecode(path), may_write=bool(flags & os.O_RDWR))

    def on_new_folder(self, path: Any, *_: Any) -> None:
        if not os.path.exists(path):
            self._written.add(os.path.abspath(os.fsdecode(path)))

    def on_rename(self, source: Any, target: Any, *_: Any) -> None:
        self._written.add(os.path.abspath(os.fsdecode(target)))

    def on_database(self, path: Any) -> None:
        if os.path.isfile(path := os.fsdecode(path).removeprefix("file:").partition("?")[0]):
            self._read(FILE, path, may_write=True)

    def on_listing(self, path: Any) -> None:
        # A glob reports its pattern, which is less than the whole of each folder that it looks through.
        if not any(_module(frame) == "glob" or frame.f_code.co_name in ("glob", "rglob") for frame in _library_calls()):
            self.on_path_glob(os.fsdecode(path or "."), "*")

    def on_glob(self, pattern: Any, recursive: bool, folder: Any, descriptor: int | None) -> None:
        self.on_path_glob(os.fsdecode(folder or ""), os.fsdecode(pattern))

    def on_path_glob(self, folder: Any, pattern: Any) -> None:
        self._read(LISTING, os.path.join(glob.escape(os.fspath(folder)), pattern), may_write=True)

    def on_path_rglob(self, folder: Any, pattern: Any) -> None:
        self.on_path_glob(folder, os.path.join("**", pattern))

    def on_run(self, code: Any) -> None:
        """Note a module that is imported by a computed name, which the walk over the code cannot follow."""
        if any(frame.f_code.co_name == "import_module" for frame in _library_calls()):
            self._sights.update(dict.fromkeys(filter(None, [self._sight(FILE, code.co_filename)]), False))

    def on_command(self, program: Any, arguments: Any, *_: Any) -> None:
        if not isinstance(arguments, str | bytes):
            self._hold_files([os.fsdecode(argument) for argument in arguments[1:]])

    def on_set_variable(self, name: Any, value: Any) -> None:
        """In the job's own process, the value that it sets will still be there for a rerun."""
        name = os.fsdecode(name)
        self._variables.setdefault(name, "")
        for place, read in enumerate(self._new):
            if (read.kind, read.name) == (VARIABLE, name):
                digest = variable_digest(name, os.fsdecode(value))
                self._new[place] = read._replace(digest=f"{self._variables[name]}/{digest}")

    def on_variable(self, name: str) -> None:
        caller = _environ_caller()
        if name in self._variables or (caller.f_code, caller.f_lasti) == self._copying:
            return
        if is_own_file(caller.f_code.co_filename) or name in self._scope.strings:
            self._note_variable(name)

    def on_all_variables(self) -> None:
        """Of a copy, as for a subprocess, only the variables that the code names count."""
        caller = _environ_caller()
        self._copying = caller.f_code, caller.f_lasti
        for name in self._scope.strings if is_own_file(caller.f_code.co_filename) else ():
            if name.isupper() and name.isidentifier() and name not in self._variables:
                self._note_variable(name)

    def _note_variable(self, name: str) -> None:
        self._variables[name] = ""
        if not _OF_THE_MACHINE.fullmatch(name):
            value = os.environ.get(name)
            self._variables[name] = variable_digest(name, value)
            self._new.append(Read(VARIABLE, name, digest=self._variables[name]))
            self._hold([value or "", *self._scope.strings] if os.path.exists(value or "") else [])

    def _read(self, kind: str, path: str, may_write: bool) -> None:
        modules = [_module(frame) for frame in _library_calls()]
        if any(module.startswith(_CODE_READERS) for module in modules):
            return
        is_by_library = any(module.partition(".")[0] not in sys.stdlib_module_names for module in modules)
        if not (is_by_library and _OF_LIBRARIES.match(path)) and (sight := self._sight(kind, path)):
            if sight not in self._sights and sight not in self._taken:
                self._hold_files(data_files(path) if kind == LISTING else named_in_settings(path))
            self._sights[sight] = may_write or self._sights.get(sight, False)
            self._opened_kinds.add(_kind_of_file(sight.path))

    def _hold(self, strings: Collection[str]) -> None:
        files, patterns = held_paths(strings, self._places, self._scope.inputs)
        self._hold_files(files)
        self._held += filter(None, (self._sight(LISTING, pattern) for pattern in patterns))

    def _hold_files(self, paths: Sequence[str]) -> None:
        """Note files that compiled code or another program may read."""
        self._held += filter(None, (self._sight(FILE, path) for path in paths if os.path.isfile(path)))

    def _sight(self, kind: str, path: str) -> _Sight | None:
        whole = os.path.abspath(path)
        if _NO_DATA.match(whole) or self._places.is_output(whole) or not is_own_file(whole) or path.startswith("<"):
            return None
        name = self._places.name_of(whole) if os.path.isabs(path) else os.path.normpath(path)
        return _Sight(kind, name, whole, self._state(kind, whole))

    def _state(self, kind: str, path: str) -> str:
        if kind == LISTING:
            return self._places.listing_digest(path)
        file = local_file(path)
        return stamp_of(file) if file else ABSENT

    def _is_written(self, path: str) -> bool:
        while path not in self._written and path != (parent := os.path.dirname(path)):
            path = parent
        return path in self._written


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Watch.on_open,
    "os.mkdir": Watch.on_new_folder,
    "os.rename": Watch.on_rename,
    "sqlite3.connect": Watch.on_database,
    "os.listdir": Watch.on_listing,
    "os.scandir": Watch.on_listing,
    "glob.glob/2": Watch.on_glob,
    "pathlib.Path.glob": Watch.on_path_glob,
    "pathlib.Path.rglob": Watch.on_path_rglob,
    "exec": Watch.on_run,
    "subprocess.Popen": Watch.on_command,
    "os.putenv": Watch.on_set_variable,
}
_handling = threading.local()


def _tell(handler: Callable[..., None], *arguments: Any) -> None:
    """Pass an event to the watch of this thread's call, or else of the calls that may have started this thread."""
    if getattr(_handling, "is_busy", False):
        return  # the watch's own read
    thread, calls = threading.get_ident(), _calls.copy()
    watches = (
        [calls[thread]] if thread in calls else [each for each in calls.values() if thread not in each._other_threads]
    )
    _handling.is_busy = True
    try:
        for watch in watches:
            # Such as a descriptor in place of a path. If it is a mistake, the call itself will say so.
            with suppress(TypeError, ValueError, AttributeError, OSError):
                handler(watch, *arguments)
    finally:
        _handling.is_busy = False


@functools.cache
def _install_hooks() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _calls and event in _HANDLERS:
            _tell(_HANDLERS[event], *arguments)

    def watched_lookup(environ: Any, name: Any) -> Any:
        if _calls and isinstance(name, str | bytes):
            _tell(Watch.on_variable, os.fsdecode(name))
        return lookup(environ, name)

    def watched_iteration(environ: Any) -> Any:
        if _calls:
            _tell(Watch.on_all_variables)
        return iteration(environ)

    kind: Any = type(os.environ)
    lookup, iteration = kind.__getitem__, kind.__iter__
    kind.__getitem__, kind.__iter__ = watched_lookup, watched_iteration
    sys.addaudithook(audit)


def _library_calls() -> Iterator[FrameType]:
    """Yield the installed code between the event and the user's code that caused it, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame) == __name__:
        frame = frame.f_back
    while frame and not is_own_file(frame.f_code.co_filename) and not _module(frame).startswith("rowfeed._jobs"):
        yield frame
        frame = frame.f_back


def _environ_caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and _module(frame) in _ENVIRON_HELPERS:
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _kind_of_file(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _in_lists(sights: Sequence[_Sight]) -> list[_Sight]:
    """Return those files of which there are several of one kind."""
    kinds = Counter(_kind_of_file(path) for path in {sight.path for sight in sights})
    return [sight for sight in sights if kinds[_kind_of_file(sight.path)] > 2]
