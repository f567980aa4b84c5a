"""Gives workers their turn at the GIL beside a trainer that runs Python all the time.

A thread that waits for the GIL asks for it only after 5 ms, and starts counting anew whenever the
holder lets go for an instant, as torch does to free a tensor. With steps shorter than that, a worker
never gets it. So a kernel raises its thread's flag as it ends, and the consumer, between two steps,
stands aside until the worker is back in a kernel or idle.
"""

import ctypes
import threading
import time

_LONGEST_TURN_SECONDS = 0.002
_NAP_SECONDS = 0.00002
_nobodys = ctypes.c_uint8()


class _Own(threading.local):
    address = ctypes.addressof(_nobodys)


_own = _Own()


def own_flag() -> int:
    """The address of a byte, which a kernel sets to 0 as it starts and to 1 as it ends."""
    return _own.address


def end_turn() -> None:
    """On a worker, before work that may take long and is no kernel."""
    ctypes.c_uint8.from_address(_own.address).value = 0


class Turns:
    def __init__(self, threads: int) -> None:
        # The last is raised for whichever idle worker is woken.
        self.flags = bytearray(threads + 1)
        self._busy_from = 0.0

    def note_pause(self) -> None:
        """The consumer has waited for the workers. One that keeps doing so leaves them the GIL anyway."""
        self._busy_from = time.perf_counter() + _LONGEST_TURN_SECONDS

    def join(self, number: int) -> None:
        """On a new worker. It keeps the flags alive."""
        _own.__dict__["flag"] = flag = ctypes.c_uint8.from_buffer(self.flags, number)
        _own.address = ctypes.addressof(flag)

    def give(self) -> None:
        start = time.perf_counter()
        while 1 in self.flags and start > self._busy_from:
            time.sleep(_NAP_SECONDS)
            if time.perf_counter() > start + _LONGEST_TURN_SECONDS:
                self.flags[:] = bytes(len(self.flags))
