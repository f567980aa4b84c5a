"""How long opening a dataset with `where` takes on many small row groups, beside PyArrow's own filter."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from measuring import paired, report

import rowfeed as rf

GROUP_ROWS = 200
FILTERS = {"numbers": ("x", pc.field("x") > 0.5), "strings": ("lang", pc.field("lang") == "en")}


def write(folder: Path, groups: int, files: int) -> None:
    rng, rows = np.random.default_rng(0), groups // files * GROUP_ROWS
    for number in range(files):
        columns = {"id": np.arange(rows), "x": rng.random(rows), "lang": rng.choice(["en", "de", "fr"], rows)}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=GROUP_ROWS)


def compare(folder: Path, column: str, where: pc.Expression) -> float:
    def ours() -> int:
        return len(rf.ParquetDataset(folder, where=where))

    def theirs() -> int:
        return sum(len(pq.ParquetFile(path).read([column]).filter(where)) for path in folder.iterdir())

    assert ours() == theirs()
    return paired(ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=5000)
    groups = parser.parse_args().groups
    for files in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), groups, files)
            for kind, (column, where) in FILTERS.items():
                what = f"where on {kind}, {groups:,} row groups in {files} file(s), over PyArrow's time"
                report(what, compare(Path(name), column, where), "times", most=3)


if __name__ == "__main__":
    main()
