"""Holds an installed rowfeed to PyArrow with each codec. It needs nothing but rowfeed's own dependencies."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowfeed as rf

ids = np.arange(20_000)
lists = [list(range(row % 5)) for row in ids]
table = pa.table({"id": ids, "x": pa.array(ids / 7, mask=ids % 9 == 0), "text": ids.astype(str), "list": lists})
with tempfile.TemporaryDirectory() as folder:
    for codec in ("none", "snappy", "gzip", "zstd", "lz4"):
        path = Path(folder, f"{codec}.parquet")
        pq.write_table(table, path, compression=codec, row_group_size=3000, write_page_checksum=True)
        with rf.Loader(path, 512, shuffle=True, output="arrow") as loader:
            rows = [row for batch in loader for row in batch.to_pylist()]
            assert not any(counts["pyarrow"] for counts in loader.stats()["decoders"].values()), codec
        assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist(), codec
print(rf.__file__)
