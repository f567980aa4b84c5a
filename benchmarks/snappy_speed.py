"""rowfeed's snappy kernel beside the libraries', on the column chunks of each workload's first row group."""

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from measuring import report, seconds
from rowfeed._kernels import snappy
from rowfeed._kernels.compiler import routine
from rowfeed._kernels.memory import SLACK

PAGE_BYTES = 1 << 20


def encoded_pages(name: str) -> list[bytes]:
    """What a writer would compress."""
    sink, table = pa.BufferOutputStream(), pq.ParquetFile(workloads.folder(name) / "part-0.parquet").read_row_group(0)
    pq.write_table(table, sink, compression="none")
    data = sink.getvalue().to_pybytes()
    return [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]


def compare(name: str) -> None:
    codec, pages, target = pa.Codec("snappy"), encoded_pages(name), np.empty(PAGE_BYTES + SLACK, np.uint8)
    stored = [np.frombuffer(codec.compress(page, asbytes=True) + bytes(SLACK), np.uint8)[:-SLACK] for page in pages]
    kernel, sizes = routine(snappy.decompress).ctypes, list(map(len, pages))
    ways = {
        "rowfeed": lambda data, size: kernel(target.ctypes.data, size, data.ctypes.data, len(data)),
        "cramjam": lambda data, size: cramjam.snappy.decompress_raw_into(data, target),
        "PyArrow": lambda data, size: len(codec.decompress(data, size)),
    }
    for page, data in zip(pages, stored, strict=True):
        assert target[: ways["rowfeed"](data, len(page))].tobytes() == page
    for way, decompress in ways.items():
        best = min(seconds(lambda decompress=decompress: list(map(decompress, stored, sizes))) for _ in range(30))
        report(f"{name}, by {way}", sum(sizes) / best / 1e9, "GB/s")


if __name__ == "__main__":
    for workload in workloads.WORKLOADS:
        compare(workload)
