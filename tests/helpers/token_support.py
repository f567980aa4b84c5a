"""Token files for tests, and a plain model of packing."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import write

from rowfeed._text.megatron import write_index

KEYS = ("input_ids", "labels", "position_ids")


def write_megatron(prefix, documents, dtype="uint16"):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    np.array([token for document in documents for token in document], dtype).tofile(f"{prefix}.bin")
    with Path(f"{prefix}.idx").open("wb") as file:
        write_index(file, list(map(len, documents)), dtype)
    return prefix


def write_lists(path, documents, labels=None, dtype="int32", **options):
    columns = {"input_ids": pa.array(documents, pa.list_(pa.from_numpy_dtype(np.dtype(dtype))))}
    if labels is not None:
        columns["labels"] = pa.array(labels, pa.list_(pa.int64()))
    return write(path, columns, **options)


def packed(documents, seq_len, shift=False, labels=None):
    """The rows that packing must give, each a dict of lists."""
    stream = [
        (number, token, label)
        for number, (tokens, its_labels) in enumerate(zip(documents, labels or documents, strict=True))
        for token, label in zip(tokens, its_labels, strict=True)
    ]

    def label(place):
        follows_its_own = 0 < place < len(stream) and stream[place - 1][0] == stream[place][0]
        return stream[place][2] if follows_its_own else -100

    # The padding counts as a document without labels.
    stream += [(None, 0, -100)] * (-len(stream) % seq_len)
    rows = []
    for first in range(0, len(stream), seq_len):
        places, positions = range(first, first + seq_len), []
        for place in places:
            goes_on = place > first and stream[place - 1][0] == stream[place][0]
            positions.append(positions[-1] + 1 if goes_on else 0)
        ids = [stream[place][1] for place in places]
        rows.append({"input_ids": ids, "labels": [label(place + shift) for place in places], "position_ids": positions})
    return rows


def rows_in(batches, keys=KEYS):
    return [
        dict(zip(keys, row, strict=True))
        for batch in batches
        for row in zip(*(np.asarray(batch[key]).tolist() for key in keys), strict=True)
    ]


def numbered(lengths):
    """Documents of these lengths, whose tokens count up from 1 through all of them."""
    ends = np.cumsum(lengths).tolist()
    return [list(range(end - length + 1, end + 1)) for end, length in zip(ends, lengths, strict=True)]


def passages_in(row):
    """A packed row's tokens, cut where its positions restart, without its padding."""
    starts = [place for place, position in enumerate(row["position_ids"]) if not position]
    found = [row["input_ids"][start:stop] for start, stop in pairwise([*starts, None])]
    return [passage for passage in found if passage[0]]
