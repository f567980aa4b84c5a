"""Peak memory on layouts that break other loaders, and how time and memory grow with the data. Linux only.

Each case runs in a new process, whose writable memory is capped.
"""

import resource
import shutil
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from measuring import apart, report, resident

import rowfeed as rf

MIB = 1 << 20
# Beside the buffers: compiled code, the index, and the allocator's slack.
OVERHEAD_MIB = 150
# The cap also counts what is mapped and never touched: threads' stacks, the room left in a window, and the 1 GiB that
# PyArrow's allocator reserves.
UNTOUCHED_MIB = 1280


def made(name: str, write: Callable[[Path], None]) -> Path:
    path = workloads.ROOT / name
    if not path.exists():
        draft = path.with_name("unfinished")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft)
        draft.rename(path)
    return path


def giant_row_group(folder: Path) -> None:
    rows, values = 64 << 20, np.random.default_rng(0).random((64 << 20) + 14, np.float32)
    columns = {f"x{number}": values[number : number + rows] for number in range(14)} | {"id": np.arange(rows)}
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=rows, use_dictionary=False)


def many_columns(folder: Path) -> None:
    rows, values = 160_000, np.random.default_rng(0).random(162_000, np.float32)
    columns = {f"x{number}": values[number : number + rows] for number in range(1999)} | {"id": np.arange(rows)}
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=20_000, use_dictionary=False)


def expanding_strings(folder: Path) -> None:
    """One row group of 3 GB of text, from a dictionary of a hundred strings."""
    rows, words = 600_000, pa.array([f"{number:05}" * 1000 for number in range(100)])
    text = pa.DictionaryArray.from_arrays(np.random.default_rng(0).integers(100, size=rows, dtype=np.int32), words)
    pq.write_table(pa.table({"text": text, "id": np.arange(rows)}), folder / "a.parquet", store_schema=False)


def a_run_of_long_rows(folder: Path, nested: bool = False) -> None:
    """200,000 short rows, among which 600 in a row have 2 MB each."""
    short, long = [f"row {row}" for row in range(100_000)], np.random.default_rng(0).bytes(1_000_000).hex()
    text = pa.array([*short, *(f"{row}{long}" for row in range(600)), *short])
    if nested:
        text = pa.ListArray.from_arrays(np.arange(len(text) + 1), pa.StructArray.from_arrays([text], ["content"]))
    pq.write_table(pa.table({"text": text}), folder / "a.parquet")


def narrow_rows(folder: Path) -> None:
    pq.write_table(pa.table({"id": np.arange(60_000_000)}), folder / "a.parquet", use_dictionary=False)


def small_files(folder: Path) -> None:
    for number in range(10_000):
        ids = np.arange(100) + 100 * number
        pq.write_table(pa.table({"id": ids} | {f"x{n}": ids / 2 for n in range(9)}), folder / f"{number}.parquet")


def one_epoch(paths: Any, batch_size: int, memory_mib: int, options: dict[str, Any]) -> dict[str, Any]:
    """`options` are the loader's, but for a `pause` after each batch, and `sources`, which makes a Mix of so many."""
    open_loader, before, pause, sources = rf.Loader, resident(), options.pop("pause", 0), options.pop("sources", 0)
    cap = resident("VmData") + (memory_mib + OVERHEAD_MIB + UNTOUCHED_MIB) * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    dataset = rf.ParquetDataset(paths)
    columns = {name: name for name in dataset.schema.names if not name.startswith("x")} | {"row": rf.RowIndex()}
    columns |= {"x": rf.Stack("x*")} if "x0" in dataset.schema.names else {}
    source = rf.Mix([(dataset, 1)] * sources, rows=len(dataset)) if sources else dataset
    options = {"columns": columns, "shuffle": True, "memory": memory_mib * MIB, "output": "numpy"} | options
    total, start = 0, time.perf_counter()
    with warnings.catch_warnings(record=True, action="always", category=rf.RowfeedWarning) as warned:
        for batch in (loader := open_loader(source, batch_size, **options)):
            total += int(batch["row"].sum(where=batch.get("valid", True)))
            time.sleep(pause)
    assert sources or total == len(dataset) * (len(dataset) - 1) // 2, "rows are lost or repeated"
    growth, buffers = resident("VmHWM") - before, loader.stats()["peak_buffer_bytes"]
    seconds, said = time.perf_counter() - start, [str(each.message) for each in warned]
    return {"seconds": seconds, "growth": growth / MIB, "buffers": buffers / MIB, "warnings": said}


def seconds_to_open(folder: str) -> float:
    open_loader, start = rf.Loader, time.perf_counter()
    assert len(open_loader(folder, 1000, output="numpy")) == 1000
    return time.perf_counter() - start


def case(what: str, paths: Any, batch_size: int, memory_mib: int, **options: Any) -> None:
    """The budget is the target, unless a warning names a floor above it."""
    result = apart(one_epoch, paths, batch_size, memory_mib, options)
    print(f"{what}, in {result['seconds']:.1f} s", *(f"  Warned: {each}" for each in result["warnings"]), sep="\n")
    has_floor = any("The floor is" in each for each in result["warnings"])
    limit = round(result["buffers"]) if has_floor else memory_mib
    report("  Buffers", result["buffers"], "MiB", most=None if has_floor else limit)
    report("  Peak memory above the imports", result["growth"], "MiB", most=limit + OVERHEAD_MIB)


def main() -> None:
    giant, vectors = made("giant", giant_row_group), workloads.folder("vectors")
    case("One row group of 4 GiB, shuffled", giant, 4096, 512)
    case("One row group of 4 GiB, in order", giant, 4096, 512, shuffle=False)
    case("2,000 columns", made("wide", many_columns), 256, 512)
    case("Dictionary strings that expand to 3 GB", made("strings", expanding_strings), 256, 512)
    case("A slow consumer, on ten times the budget", vectors, 256, 96, pause=0.004)
    chats = workloads.folder("chat")
    case("A Mix of 40 sources of chats", chats, 64, 256, sources=40)
    case("Chats in 256 lanes", chats, 256, 256, lanes=256, tail="pad")
    case("A run of 600 texts of 2 MB among short ones", made("long-texts", a_run_of_long_rows), 64, 256)
    case("The same in lists of structs", made("long-chats", partial(a_run_of_long_rows, nested=True)), 64, 256)
    case("60 million rows shuffled together", made("narrow", narrow_rows), 4096, 256, window_rows=60_000_000)
    report("Opening 10,000 files", apart(seconds_to_open, made("small", small_files)), "s", most=3)
    once, often = (apart(one_epoch, [vectors] * copies, 2048, 512, {}) for copies in (2, 20))
    report("Ten times the data: time", often["seconds"] / once["seconds"], "times", most=11)
    report("Ten times the data: peak memory", often["growth"] / once["growth"], "times")


if __name__ == "__main__":
    main()
