"""How long `Features` takes for one request of 40 features, and for larger ones."""

import functools
import statistics
import time
import timeit

import numpy as np
from measuring import report

import rowfeed as rf

NUMBERS, WORDS = [f"n{place}" for place in range(26)], [f"w{place}" for place in range(13)]


def main() -> None:
    rng, rows = np.random.default_rng(0), 10_000
    table = {name: rng.normal(size=rows) for name in NUMBERS}
    table |= {name: rng.integers(5000, size=rows).astype(str) for name in WORDS}
    training = rf.ParquetDataset(table | {"history": rng.integers(10**9, size=(rows, 20)).tolist()})
    stats = training.describe(NUMBERS)
    words = [rf.Category(name, vocabulary=training.vocabulary(name)) for name in WORDS]
    history = rf.Padded(rf.Category("history", buckets=1 << 20), length=16)
    numbers = rf.Stack(NUMBERS, dtype="float32", fill=stats.mean, mean=stats.mean, std=stats.std)
    layouts = {
        "in 3 keys": {"numbers": numbers, "words": rf.Stack(words), "history": history},
        "in 40 keys": [*(rf.Column(name, dtype="float32") for name in NUMBERS), *words, history],
    }
    for layout, columns in layouts.items():
        features = rf.Features(training, columns)
        for count in (1, 100):
            request = functools.partial(features, training.head(count).to_pylist())
            seconds = statistics.median(timeit.repeat(request, timer=time.process_time, number=100, repeat=21)) / 100
            what = f"A request of {count} row(s) of 40 features {layout}, CPU time"
            report(what, seconds * 1e6, "µs", most=100 if count == 1 else None)


if __name__ == "__main__":
    main()
