"""Seeded Parquet files over types, null patterns, encodings, codecs and page sizes."""

import numpy as np
import pyarrow as pa
from support import IS_OLD_PYARROW, write

NUMBERS = [
    *(pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()),
    *(pa.float16(), pa.float32(), pa.float64(), pa.date32(), pa.timestamp("us"), pa.time32("ms"), pa.duration("ns")),
]
CODECS = ["none", "snappy", "zstd", "gzip", "lz4"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def null_pattern(rng, size):
    return pick(
        rng,
        [
            np.zeros(size, bool),
            np.zeros(size, bool),
            np.ones(size, bool),
            rng.random(size) < 0.02,
            rng.random(size) < 0.5,
            np.arange(size) // 37 % 2 == 0,
            np.arange(size) == size - 1,
        ],
    )


def values(rng, kind, size, nullable):
    distinct = pick(rng, [1, 2, 40, 3000])
    choice = np.repeat(rng.integers(distinct, size=size), pick(rng, [1, 1, 20]))[:size]
    mask = null_pattern(rng, size) if nullable else None
    if kind in (pa.string(), pa.binary()):
        words = [f"{number}é" * int(rng.integers(6)) for number in range(distinct)]
        return pa.array(np.array(words, object)[choice], pa.string(), mask=mask).cast(kind)
    if kind == pa.bool_():
        return pa.array(choice % 2 == 0, mask=mask)
    # Any bits at all, so also extreme integers, NaN and subnormal floats.
    bits = np.frombuffer(rng.bytes(distinct * kind.bit_width // 8), f"u{kind.bit_width // 8}")
    return pa.array(bits[choice], mask=mask).view(kind)


def column(rng, rows):
    """A field and its values."""
    nullable, form = rng.random() < 0.8, pick(rng, ["scalar", "scalar", "ragged", "equal", "text"])
    if form in ("scalar", "text"):
        array = values(rng, pick(rng, NUMBERS if form == "scalar" else [pa.string(), pa.binary()]), rows, nullable)
        return array, nullable
    element = pa.field("element", pick(rng, NUMBERS), rng.random() < 0.7)
    absent = null_pattern(rng, rows) if nullable else np.zeros(rows, bool)
    longest = pick(rng, [2, 9, 70])
    lengths = np.where(absent, 0, rng.integers(longest, size=rows) if form == "ragged" else longest - 1)
    elements = values(rng, element.type, int(lengths.sum()), element.nullable)
    offsets = np.r_[0, lengths.cumsum()].astype("int32")
    return pa.ListArray.from_arrays(offsets, elements, pa.list_(element), mask=pa.array(absent)), nullable


def encoding(rng, field):
    """The field's path in the file, and an encoding that suits it."""
    is_list = pa.types.is_list(field.type)
    kind, choices = field.type.value_type if is_list else field.type, ["PLAIN"]
    if kind in NUMBERS[1:]:
        choices += ["BYTE_STREAM_SPLIT"] + ["DELTA_BINARY_PACKED"] * (not pa.types.is_floating(kind))
    if kind in (pa.string(), pa.binary()):
        choices += ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]
    return field.name + ".list.element" * is_list, pick(rng, choices)


def writer_options(rng, rows):
    return {
        "compression": pick(rng, CODECS),
        "data_page_version": pick(rng, ["1.0", "2.0"]),
        "use_dictionary": bool(rng.random() < 0.7),
        # A small limit makes a chunk change from its dictionary to plain values.
        "dictionary_pagesize_limit": pick(rng, [100, 1 << 20]),
        "data_page_size": pick(rng, [40, 300, 1 << 20]),
        "write_batch_size": pick(rng, [5, 64, 1024]),
        "row_group_size": pick(rng, [rows, rows // 3 + 1, rows // 11 + 1]),
        "write_statistics": bool(rng.random() < 0.8),
        "write_page_checksum": bool(rng.random() < 0.3),
        "write_page_index": bool(rng.random() < 0.3),
    }


def random_file(path, seed, columns=6, **options):
    rng = np.random.default_rng(seed)
    rows = pick(rng, [1, 7, 64, 300, 1100])
    made = [column(rng, rows) for _ in range(columns)]
    schema = pa.schema(pa.field(f"c{at}", array.type, nullable) for at, (array, nullable) in enumerate(made))
    chosen = writer_options(rng, rows)
    if not chosen["use_dictionary"]:
        chosen["column_encoding"] = dict(encoding(rng, field) for field in schema)
    return write(path, pa.table([array for array, _ in made], schema=schema), **chosen | options)


def nested(rng, size, depth, nullable, forms=("list", "list", "struct", "leaf")):
    """Lists and structs of numbers and text, with nulls at every level that may have them."""
    form = pick(rng, forms) if depth else "leaf"
    if form == "leaf":
        kinds = [pa.string(), pa.string(), pa.binary(), pa.bool_(), pa.int8(), pa.uint64(), pa.float32(), pa.int64()]
        return values(rng, pick(rng, kinds), size, nullable)
    absent = null_pattern(rng, size) if nullable and size else np.zeros(size, bool)
    if form == "struct":
        may_be_null = (rng.random(rng.integers(1, 4)) < 0.7).tolist()
        children = [nested(rng, size, depth - 1, each) for each in may_be_null]
        fields = [pa.field(f"f{at}", child.type, may_be_null[at]) for at, child in enumerate(children)]
        return pa.StructArray.from_arrays(children, fields=fields, mask=pa.array(absent))
    lengths, may_be_null = np.where(absent, 0, rng.integers(pick(rng, [2, 4, 12]), size=size)), rng.random() < 0.7
    elements = nested(rng, int(lengths.sum()), depth - 1, may_be_null)
    offsets, kind = (
        np.r_[0, lengths.cumsum()].astype("int32"),
        pa.list_(pa.field("element", elements.type, may_be_null)),
    )
    return pa.ListArray.from_arrays(offsets, elements, kind, mask=pa.array(absent))


def random_nested_file(path, seed, **options):
    rng = np.random.default_rng(seed)
    rows, nullable = pick(rng, [1, 7, 64, 300]), rng.random() < 0.8
    inner = nested(rng, 0, 0, False)
    while not pa.types.is_nested(inner.type) or pa.types.is_primitive(getattr(inner.type, "value_type", inner.type)):
        inner = nested(rng, rows, pick(rng, [1, 2, 3]), nullable)
    if IS_OLD_PYARROW:
        # It cannot write elements that lie under a null struct.
        inner = pa.array(inner.to_pylist(), inner.type)
    table = pa.table([inner], schema=pa.schema([pa.field("c0", inner.type, nullable)]))
    # With smaller pages, PyArrow writes empty ones, at which its own reader stops.
    return write(path, table, **writer_options(rng, rows) | {"data_page_size": pick(rng, [120, 1 << 20])} | options)


def random_shaped_file(path, seed, **options):
    """Writes lists of lists that all have one shape, and returns them as an array."""
    rng = np.random.default_rng(seed)
    shape = (pick(rng, [1, 7, 300]), *(pick(rng, [1, 2, 3, 11, 32]) for _ in range(pick(rng, [2, 2, 3]))))
    dense = rng.integers(pick(rng, [3, 10**6]), size=shape).astype(pick(rng, ["float32", "int64"]))
    array = pa.array(dense.ravel())
    for size in reversed(shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype="int32"), array)
    write(path, {"c0": array}, **writer_options(rng, shape[0]) | {"write_batch_size": 100} | options)
    return dense
