"""`rowfeed preprocess`: runs every dataset of an options file."""

import argparse
import copy
import inspect
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rowfeed._cli.job_flags import add_job_flags, job_arguments
from rowfeed._errors import Error, JobError, printable
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.preprocess.job import preprocess
from rowfeed._jobs.preprocess.options_file import Entry, read_options_file
from rowfeed._jobs.preprocess.registry import find_dataset_type, import_module

_FOLDER_KEYS = ("output", "checkpoint")
_JOB_KEYS = (*_FOLDER_KEYS, "depends_on")
_SHOWN_FAILURES = 10
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxother, _brief.maxlist, _brief.maxdict, _brief.maxlevel = 200, 200, 16, 16, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--opt", "-opt", required=True, metavar="FILE", help="a YAML file with a section 'datasets'")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="receipts of datasets with no output go here, by key")
    parser.add_argument("--task-size", type=int, metavar="N", help="items in a task")
    parser.add_argument("--on-error", choices=("raise", "skip"), default="raise", help="for an item that fails")
    parser.add_argument(
        "--depends-on", nargs="+", action="extend", default=[], metavar="PATH", help="files that are read unseen"
    )
    parser.add_argument("--allow-changes", action="store_true", help="keep finished work although code has changed")
    parser.add_argument("--devices", nargs="+", metavar="DEVICE", help="one worker for each, such as cuda:0,cuda:1")
    add_job_flags(parser)


def run(options: argparse.Namespace) -> int:
    arguments = job_arguments(options)
    if options.devices:
        arguments["devices"] = " ".join(options.devices).replace(",", " ").split()
    JobOptions(**arguments)  # a wrong flag should not wait for a slow import
    file = read_options_file(options.opt)
    folders = [os.path.dirname(os.path.abspath(options.opt)), os.getcwd()]
    sys.path[:0] = folders
    before = set(sys.modules)
    for name in file.imports:
        with _blamed_on(file.imports_place):
            import_module(name)
    # Every entry is checked before the first one runs for hours.
    calls = [_constructor_call(entry) for entry in file.datasets]
    targets = _targets(file.datasets, options.checkpoint)
    for entry, target in zip(file.datasets, targets, strict=True):
        target["depends_on"] = _depends_on(entry) + options.depends_on
    if options.engine == "ray":
        _send_by_value(sys.modules.keys() - before, folders)
    for entry, call, target in zip(file.datasets, calls, targets, strict=True):
        with _blamed_on(entry.place, users_code=True):
            dataset = call()
            size = len(dataset)
        if arguments["worker_id"] == 0:
            _print_settings(entry, size)
        with _blamed_on(entry.place):
            summary = preprocess(
                dataset,
                **target,
                task_size=options.task_size,
                on_error=options.on_error,
                allow_changes=options.allow_changes,
                **arguments,
            )
        print(printable(f"{entry.key}: {summary}"), flush=True)
        for index, error in list(summary.failed.items())[:_SHOWN_FAILURES]:
            print(printable(f"  item {index} was skipped: {error}"))
    return 0


def _constructor_call(entry: Entry) -> Callable[[], Any]:
    if entry.builder:
        with _blamed_on(f"{entry.place}: builder"):
            builder = find_dataset_type(entry.builder)
        settings = {key: value for key, value in entry.settings.items() if key not in _JOB_KEYS}
        # Such factories often pop keys, and YAML's anchors share values among the entries.
        return lambda: builder(copy.deepcopy(settings))
    with _blamed_on(entry.place):
        factory = find_dataset_type(entry.settings["type"])
        keywords = {str(key): value for key, value in entry.settings.items() if key not in ("type", *_JOB_KEYS)}
        try:
            signature = inspect.signature(factory)
        except ValueError:  # compiled code may have none
            signature = inspect.signature(lambda **_: None)
        if "name" not in signature.parameters:  # then it is only a label
            keywords.pop("name", None)
        try:
            signature.bind_partial(**keywords)  # first, since a misspelt key also leaves one missing
            signature.bind(**keywords)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            raise ValueError(f"{entry.settings['type']}: {error}. It takes {takes}.") from None
    return lambda: factory(**keywords)


def _targets(entries: list[Entry], checkpoints: str | None) -> list[dict[str, Any]]:
    """Return each dataset's `output` and `checkpoint`."""
    targets, users = [], dict[str, Entry]()
    for entry in entries:
        target = {key: entry.settings[key] for key in _FOLDER_KEYS if entry.settings.get(key) is not None}
        if checkpoints and not target:
            target["checkpoint"] = f"{checkpoints}/{''.join(c if c.isalnum() or c in '-_' else '_' for c in entry.key)}"
        for key, folder in target.items():
            if not isinstance(folder, str):
                raise ValueError(f"{entry.place}: {key} must be a path, not {_brief.repr(folder)}. Put it in quotes.")
            if (other := users.setdefault(os.path.abspath(folder), entry)) is not entry:
                raise ValueError(f"{entry.place}: {other.key} writes to {folder} too. Give each a folder of its own.")
        targets.append(target)
    return targets


def _depends_on(entry: Entry) -> list[str]:
    paths = entry.settings.get("depends_on") or []
    paths = [paths] if isinstance(paths, str) else paths
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise ValueError(f"{entry.place}: depends_on must be a path or a list of paths, not {_brief.repr(paths)}.")
    return list(paths)


def _print_settings(entry: Entry, size: int) -> None:
    print(printable(f"{entry.key}: {size} items"))
    for key, value in entry.settings.items():
        print(printable(f"  {key}: {value if isinstance(value, str) else _brief.repr(value)}"))
    sys.stdout.flush()


def _send_by_value(names: set[str], folders: list[str]) -> None:
    """Send along the modules that lie beside the options file, since a cluster's other machines lack them."""
    from rowfeed._jobs.ray_engine import send_by_value

    for name in names:
        path = getattr(sys.modules[name], "__file__", None) or ""
        if any(path.startswith(os.path.join(folder, name.partition(".")[0])) for folder in folders):
            send_by_value(sys.modules[name])


@contextmanager
def _blamed_on(place: str, users_code: bool = False) -> Iterator[None]:
    """Say where in the options file an error belongs. One from the user's own code keeps its traceback."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, Error | OSError | ValueError | TypeError) and not users_code
        blamed = JobError(f"{place}: {error}" if is_ours else f"{place}: {type(error).__name__}: {error}")
        shown: BaseException | None = error
        if is_ours:
            shown = error.__cause__ if isinstance(error, JobError) else None
        for note in traceback.format_exception(shown) if shown else getattr(error, "__notes__", ()):
            blamed.add_note(note)
        raise blamed from None
