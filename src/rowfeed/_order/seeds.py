"""Seeds the global generators of `random`, NumPy and torch, so that users' code draws the same in any worker."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rowfeed._order import hashing


def seed_all(*parts: int) -> None:
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    random.seed(hashing.key(*parts, 0))
    np.random.seed(divmod(hashing.key(*parts, 1), 1 << 32))
    seed_torch(*parts)


def seed_torch(*parts: int) -> None:
    # torch.manual_seed is far slower, since it also queues a call for each kind of accelerator.
    if generator := _torch_generator():
        generator.manual_seed(hashing.key(*parts, 2))


@contextmanager
def seeded(*parts: int) -> Iterator[None]:
    """The generators are put back afterwards, since the code may run in the user's own process."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if generator := _torch_generator():
            restore.callback(generator.set_state, generator.get_state())
        seed_all(*parts)
        yield


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
