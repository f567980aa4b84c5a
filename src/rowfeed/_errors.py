"""rowfeed's exceptions and its one kind of warning."""

import os
import sys
import warnings


class Error(Exception):
    """This is the base of rowfeed's own exceptions. It is raised itself when a worker process dies."""


class DataError(Error):
    """The data is damaged, or cannot become the batches that were asked for."""


class StateError(Error):
    """A saved state is damaged, too new, or belongs to another loader."""


class JobError(Error):
    """A job failed, or its output belongs to other inputs or settings."""


class RowfeedWarning(UserWarning):
    """The result is slower, larger or less well mixed than was asked for, or something was left out."""


for _public in (Error, DataError, StateError, JobError, RowfeedWarning):
    _public.__module__ = "rowfeed"


def warn(message: str) -> None:
    """Warn, and point at the nearest caller outside rowfeed."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RowfeedWarning, stacklevel=level)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
