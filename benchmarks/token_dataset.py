"""Shuffled epochs of a TokenDataset, beside a plain loop that copies rows out of a memory map.

The loop writes only `input_ids`, and rowfeed also `labels` and `position_ids`. Files are in the page cache.
Each epoch is the first of a new loader, so it pays for its buffers and its first window.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workloads import token_lists

import rowfeed as rf
from rowfeed._text.megatron import write_index

FILES = 4
SHAPES = [(1024, 8), (2048, 32), (128, 64)]  # seq_len and batch_size
TARGET = 200e6


def write_files(folder, documents):
    """The same documents in both formats. Returns all their tokens as one memory map."""
    lists = token_lists(np.random.default_rng(0), documents)["input_ids"].cast(pa.list_(pa.uint16()))
    for name in "megatron", "parquet":
        (folder / name).mkdir()
    with (folder / "all.bin").open("wb") as everything:
        for number in range(FILES):
            lists.values.to_numpy().tofile(folder / f"megatron/{number}.bin")
            lists.values.to_numpy().tofile(everything)
            with (folder / f"megatron/{number}.idx").open("wb") as index:
                write_index(index, lists.value_lengths().to_numpy(), np.uint16)
            pq.write_table(pa.table({"input_ids": lists}), folder / f"parquet/{number}.parquet", row_group_size=5000)
    return np.asarray(np.memmap(folder / "all.bin", np.uint16, "r"))


def copy_loop(rows, batch_size):
    order = np.random.default_rng(0).permutation(len(rows))
    for start in range(0, len(order), batch_size):
        yield rows[order[start : start + batch_size]].astype(np.int64)


def speed(make_batches, tokens, repeats):
    """Tokens per second, in the fastest of a few epochs."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        for _ in make_batches():
            pass
        seconds.append(time.perf_counter() - started)
    return tokens / min(seconds)


def check(dataset, rows, batch_size):
    columns = {"ids": "input_ids", "labels": "labels", "positions": "position_ids", "row": rf.RowIndex()}
    seen = np.zeros(len(rows), int)
    for batch in rf.Loader(dataset, batch_size * 8, shuffle=True, output="numpy", columns=columns):
        np.add.at(seen, batch["row"], 1)
        assert np.array_equal(batch["ids"], rows[batch["row"]])
        labels, is_full = np.where(batch["positions"] > 0, batch["ids"], -100), batch["row"] < len(rows) - 1
        assert np.array_equal(batch["labels"][is_full, 1:], labels[is_full, 1:])
    assert (seen == 1).all()


def compare(folder, tokens, seq_len, batch_size, repeats):
    rows = np.pad(tokens, (0, -len(tokens) % seq_len)).reshape(-1, seq_len)
    plain = speed(lambda: copy_loop(rows, batch_size), rows.size, repeats)
    target = min(TARGET, plain / 2)
    print(f"seq_len={seq_len}, batch_size={batch_size}: the copy loop gives {plain / 1e6:,.0f} M tokens/s")
    for name in "megatron", "parquet":
        dataset = rf.TokenDataset(folder / name, seq_len)
        check(dataset, rows, batch_size)
        ours = speed(lambda dataset=dataset: rf.Loader(dataset, batch_size, shuffle=True), rows.size, repeats)
        verdict = f"target {target / 1e6:,.0f}{'' if ours >= target else '   MISSED'}" if name == "megatron" else ""
        print(f"  {name:<9}{ours / 1e6:>7,.0f} M tokens/s   {verdict}".rstrip())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on few tokens")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        tokens = write_files(Path(scratch), 2_000 if quick else 100_000)
        print(f"{len(tokens) / 1e6:.0f} M tokens, as torch tensors")
        for seq_len, batch_size in SHAPES:
            compare(Path(scratch), tokens, seq_len, batch_size, repeats=2 if quick else 3)


if __name__ == "__main__":
    main()
