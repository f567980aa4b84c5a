"""Sizes that a file only claims take no memory, and end in a DataError."""

import itertools
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loader, run_python, write

import rowfeed as rf
from rowfeed._core import PageHeader

GIB = (1 << 30) - 1


def thrift_integer(number):
    coded = [2 * number >> shift & 0x7F for shift in range(0, max((2 * number).bit_length(), 1), 7)]
    return bytes([*(byte | 0x80 for byte in coded[:-1]), coded[-1]])


def with_footer(data, change):
    size = int.from_bytes(data[-8:-4], "little")
    footer = change(data[-8 - size : -8])
    assert footer != data[-8 - size : -8]
    return data[: -8 - size] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def claim_a_gibibyte(path, footer_agrees):
    """Makes the first page of the file claim that size once it is decompressed."""
    chunk, data = pq.read_metadata(path).row_group(0).column(0), path.read_bytes()
    old, new = thrift_integer(PageHeader(data[4:]).raw_size), thrift_integer(GIB)
    grown = len(new) - len(old)
    data = data[:7] + new + data[7 + len(old) :]
    assert PageHeader(data[4:]).raw_size == GIB

    def numbers(raw_size, size, data_start):
        return b"\x16%b\x16%b\x26%b" % tuple(map(thrift_integer, (raw_size, size, data_start)))

    raw_size, size, start = chunk.total_uncompressed_size, chunk.total_compressed_size, chunk.data_page_offset
    after = numbers(raw_size + GIB * footer_agrees, size + grown, start + grown if chunk.has_dictionary_page else start)
    path.write_bytes(with_footer(data, lambda footer: footer.replace(numbers(raw_size, size, start), after)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_page_that_claims_a_gibibyte(tmp_path):
    rng = np.random.default_rng(0)
    # The core decodes the first two, and PyArrow the third. It also decodes all of brotli, and for filters and jobs.
    columns = {
        "numbers": pa.array(rng.integers(1 << 62, size=600)),
        "text": pa.array([rng.bytes(8) for _ in range(600)]),
        "fixed": pa.array([rng.bytes(8) for _ in range(600)], pa.binary(8)),
    }
    codecs = ["none", "snappy", "gzip", "zstd", "lz4", "brotli"]
    for name, codec, page, footer_agrees in itertools.product(columns, codecs, ["dictionary", "1.0", "2.0"], [0, 1]):
        options = {"use_dictionary": page == "dictionary", "data_page_version": "2.0" if page == "2.0" else "1.0"}
        path = tmp_path / f"{name}-{codec}-{page}-{footer_agrees}.parquet"
        claim_a_gibibyte(write(path, {"x": columns[name]}, compression=codec, **options), footer_agrees)
    script = """
        import pathlib, sys, warnings, pyarrow.compute as pc, rowfeed as rf
        warnings.simplefilter("ignore")
        peak = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
        ways = {
            "whole": lambda path: list(rf.Loader(path, 100, output="arrow")),
            "slices": lambda path: list(rf.Loader(path, 100, output="arrow", shuffle=True, rank=1, world_size=2)),
            "filter": lambda path: len(rf.ParquetDataset(path, where=pc.field("x") == pc.field("x"))),
        }
        before = peak()
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            for name, way in ways.items():
                try:
                    way(path)
                    # The size of a page that is stored as it is goes unused.
                    assert "none" in path.name or "2.0" in path.name, (path.name, name)
                except rf.DataError:
                    pass
                assert peak() - before < 150, (path.name, name, peak() - before)
    """
    result = run_python(script, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("output", ["numpy", "torch", "arrow", "pandas"])
@pytest.mark.parametrize("codec", ["snappy", "brotli"])
@pytest.mark.parametrize("form", ["numbers", "text", "in a struct", "in a list", "of lists"])
@pytest.mark.parametrize("lengths", [[2, 0, 2], [1, 3, 2]])
def test_a_fixed_size_list_with_rows_of_other_lengths(tmp_path, output, codec, form, lengths):
    pytest.importorskip("pyarrow" if output == "arrow" else output)
    element = {"text": "a", "of lists": [1.5]}.get(form, 1.5)
    rows, kind = [[element] * length for length in lengths], pa.list_(pa.scalar(element).type, 2)
    if form == "in a struct":
        rows, kind = [{"inner": row} for row in rows], pa.struct({"inner": kind})
    if form == "in a list":
        rows, kind = [[row] for row in rows], pa.list_(kind)
    honest = write(tmp_path / "honest.parquet", pa.schema({"x": kind}).empty_table())
    table, path = pa.table({"x": rows}), tmp_path / "a.parquet"
    with pq.ParquetWriter(path, table.schema, compression=codec, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(pq.read_metadata(honest).metadata)
    assert pq.read_schema(path).types == [kind]
    with pytest.raises(rf.DataError, match=r"a\.parquet.*'x"):
        list(loader(path, 3, output=output))
