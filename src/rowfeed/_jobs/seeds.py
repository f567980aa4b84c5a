"""Seeds the global generators for each task, so that random augmentation is the same in any worker."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from rowfeed._order import hashing


@contextmanager
def seeded(*parts: int) -> Iterator[None]:
    """The generators are put back afterwards, since the task may run in the user's own process."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(hashing.key(*parts, 0))
        np.random.seed(divmod(hashing.key(*parts, 1), 1 << 32))
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(hashing.key(*parts, 2))
        yield
