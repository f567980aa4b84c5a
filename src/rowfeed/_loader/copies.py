"""Decides when a step is copied to its device, so that the steps ahead take a bounded share of its memory.

Every thread works on a step of its own, and a transform may make it far larger than its rows. To make fewer steps at
once would slow the transform, and a worker must not wait for the consumer. So a worker copies its step while there is
room, and otherwise leaves it on the host. The consumer starts that copy as it takes the step before.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from rowfeed._loader.devices import Device


@dataclass
class Transfer:
    """A step on its way to the device."""

    number: int  # of the step, in its epoch
    source: Any  # kept until the copy has ended, so that its buffers are not used again
    size: int = 0  # what it takes of the room
    moved: Any = None
    wait: Callable[[], None] | None = None  # set once the copy has begun


class Copies:
    """Keeps at most `room` bytes, and one more step, ahead of the consumer on the device."""

    def __init__(self, device: Device, room: int) -> None:
        self._device, self._room, self._lock = device, room, threading.Lock()
        self._on_host = WeakValueDictionary[int, Transfer]()

    def add(self, number: int, step: Any, size: int) -> Transfer:
        """Take a finished step, of which `size` bytes are still to be copied. This runs on a worker thread."""
        copy = Transfer(number, self._device.prepare(step))
        with self._lock:
            if size > self._room:
                self._on_host[number] = copy
                return copy
            self._room, copy.size = self._room - size, size
        self._finish(copy)
        return copy

    def hand_over(self, copy: Transfer) -> Any:
        """Return the step on its device. This runs on the consumer's thread."""
        self._finish(copy)
        with self._lock:
            self._room += copy.size
            following = self._on_host.pop(copy.number + 1, None)
        if following:
            with suppress(Exception):  # it is tried again, and raised, at its own place in the order
                self._start(following)
        return self._device.claim(copy.moved)

    def _start(self, copy: Transfer) -> Callable[[], None]:
        copy.moved = self._device.move(copy.source)
        copy.wait = wait = self._device.fence()
        return wait

    def _finish(self, copy: Transfer) -> None:
        if copy.source is not None:
            (copy.wait or self._start(copy))()
            copy.source = None
