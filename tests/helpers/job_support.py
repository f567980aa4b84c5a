"""Datasets and helpers for the tests of jobs. Workers can import this module."""

import logging
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import rowfeed as rf


class Squares:
    """Each fetch is logged to a file. A file `fail-7` beside it makes item 7 raise, and `kill-7` kills, once."""

    def __init__(self, size, folder=None, scale=1):
        self.size, self.scale = size, scale
        # Loggers are no part of a job, so a rerun may log to another folder.
        self._logger = logging.LoggerAdapter(logging.getLogger(), {"folder": folder})

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if folder := self._logger.extra["folder"]:
            obey_markers(folder, index)
            with open(folder / "log", "a") as log:
                print(index, file=log)
        return {"id": index, "square": np.full(3, self.scale * index**2, np.int32)}


def obey_markers(folder, index):
    if (folder / f"fail-{index}").exists():
        raise ValueError(f"no square of {index}")
    if (folder / f"kill-{index}").exists():
        (folder / f"kill-{index}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if (folder / f"always-kill-{index}").exists():
        os.kill(os.getpid(), signal.SIGKILL)


def take_log(folder):
    log = folder / "log"
    fetched = sorted(map(int, log.read_text().split())) if log.exists() else []
    log.unlink(missing_ok=True)
    return fetched


def preprocess(dataset, output=None, **options):
    """In this process, unless `processes` is given."""
    return rf.preprocess(dataset, output, **{"processes": 0, "progress": False, **options})


def reshard(source, output, **options):
    return rf.reshard(source, output, **{"progress": False, **options})


def contents(folder):
    """Every file's bytes, hidden ones included."""
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


def column(folder, name="id"):
    """As another reader sees the folder."""
    return pq.read_table(folder)[name].to_pylist()


@contextmanager
def snapshots(folder, into):
    """Copies the folder as a kill would leave it before each file appears or goes. The job must use no threads."""
    copies = []

    def watched(change):
        def call(path, *arguments, **options):
            if str(path).startswith(str(folder)):
                copies.append(Path(shutil.copytree(folder, into / str(len(copies)))))
            return change(path, *arguments, **options)

        return call

    with mock.patch("os.replace", watched(os.replace)), mock.patch("os.unlink", watched(os.unlink)):
        yield copies
