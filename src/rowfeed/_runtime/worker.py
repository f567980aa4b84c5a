"""What runs in a worker process. It imports little, so that it starts quickly."""

import faulthandler
import fcntl
import io
import itertools
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rowfeed._core import BufferPool
from rowfeed._runtime.mailbox import NOTICE, Mailbox
from rowfeed._runtime.pickling import Codec, load_setup

# The whole program of a worker. Unlike multiprocessing's, it never imports the parent's script.
PROGRAM = (
    "import pickle, sys; sys.path[:], sys.argv[:], descriptors, number = pickle.load(sys.stdin.buffer); "
    "from rowfeed._runtime.worker import main; main(descriptors, number)"
)
# Makes a worker print its stack. Until the worker is ready for it, this signal is ignored.
STACK_SIGNAL = signal.SIGURG
IDLE_BUFFER_BYTES = 64 << 20


def main(descriptors: list[int], number: int) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with suppress(RuntimeError):  # there may be no stderr
            faulthandler.enable()
            faulthandler.register(STACK_SIGNAL, all_threads=False)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _serve(number, *descriptors)
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
    except (EOFError, BrokenPipeError):
        pass  # the parent is gone
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        # An orderly exit can take a second once a framework is loaded, or wait for ever on a thread.
        os._exit(status)


def _serve(number: int, requests: int, replies: int, *files: int) -> None:
    pickled_setup = pickle.load(sys.stdin.buffer)
    _end_with_parent()
    # The parent learns of this process's end when the pipe closes, so no child may hold it open.
    spare = io.FileIO(os.devnull, "w")
    os.register_at_fork(after_in_child=lambda: os.dup2(spare.fileno(), replies, inheritable=False))
    buffers = BufferPool(IDLE_BUFFER_BYTES)
    mailboxes = [Mailbox(file, buffers) for file in files]
    codec, function = Codec(), None
    try:
        setups, codec = load_setup(pickled_setup)
        del pickled_setup
        function = setups[number]()
    except Exception as error:
        failed_setup = _failure(codec, error)
    for mailbox in itertools.cycle(mailboxes):
        if not (notice := os.read(requests, NOTICE.size)):
            return
        notice = _answer(function, codec, mailbox, notice) if function is not None else mailbox.write(failed_setup)
        _flush()
        os.write(replies, notice)


def _answer(function: Callable[..., Any], codec: Codec, mailbox: Mailbox, notice: bytes) -> bytes:
    """Run one task, and write the reply: the result and None, or an exception and its traceback."""
    try:
        result = function(*codec.decode(mailbox.read(notice)))
        try:
            return mailbox.write(codec.encode((result, None)))
        except Exception as error:
            error.add_note("rowfeed: a worker process could not send its result back. Results must be picklable.")
            raise
    except (Exception, KeyboardInterrupt) as error:
        return mailbox.write(_failure(codec, error))


def _failure(codec: Codec, error: BaseException) -> list[memoryview]:
    return codec.encode((codec.portable(error), "".join(traceback.format_exception(error))))


def _end_with_parent() -> None:
    """Exit when stdin closes. Only the parent holds its other end, so that happens however the parent ends."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if sys.platform == "linux":
        # The kernel then kills this process and its children, even in a call that holds the GIL.
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, name="rowfeed-lifeline", daemon=True).start()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
