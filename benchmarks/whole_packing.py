"""`pack="whole"`: how full its rows are beside TRL's best fit, its speed beside the stream's, and what planning costs.

Documents have log-normal lengths. TRL packs them as `SFTTrainer` does, 1,000 at a time, and also all at once.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import apart, paired, report, resident, seconds

import rowfeed as rf
from rowfeed._text.megatron import write_index

SEQ_LEN = 2048


def some_lengths(count, median):
    return np.random.default_rng(0).lognormal(np.log(median), 0.7, count).astype(np.int64).clip(2, SEQ_LEN)


def as_table(lengths):
    tokens = np.random.default_rng(1).integers(0, 49_152, lengths.sum(), np.uint16)
    return pa.table({"input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), tokens)})


def write_megatron(prefix, lengths, tokens=None):
    """Without tokens, the file of tokens is one hole, which planning never reads."""
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as data:
        write_index(index, lengths, np.uint16)
        data.truncate(2 * lengths.sum()) if tokens is None else tokens.tofile(data)


def compare_fill(count, median):
    import datasets
    from trl.data_utils import pack_dataset

    table = as_table(lengths := some_lengths(count, median))
    rows = {"rowfeed": len(rf.TokenDataset(table, SEQ_LEN, pack="whole"))}
    for name, size in ("TRL", 1000), ("TRL, all at once", count):
        rows[name] = len(pack_dataset(datasets.Dataset(table), SEQ_LEN, "bfd", {"batch_size": size}))
    for name, its_rows in rows.items():
        least = 99 if name == "rowfeed" else None
        report(
            f"filled, median of {median} tokens: {name}", 100 * lengths.sum() / (its_rows * SEQ_LEN), "%", least=least
        )


def epoch(loader):
    for _ in loader:
        pass


def compare_speed(folder, count):
    table = as_table(lengths := some_lengths(count, 300))
    ids = table["input_ids"].cast(pa.list_(pa.int32()))
    pq.write_table(pa.table({"input_ids": ids, "labels": ids}), folder / "chats.parquet", row_group_size=5000)
    write_megatron(folder / "chats", lengths, table["input_ids"].chunk(0).values.to_numpy())
    for name, path in ("Megatron", folder / "chats"), ("Parquet with labels", folder / "chats.parquet"):
        datasets = [rf.TokenDataset(path, SEQ_LEN, pack=pack) for pack in ("stream", "whole")]
        stream, whole = (partial(epoch, rf.Loader(dataset, 8, shuffle=True)) for dataset in datasets)
        stream(), whole()
        report(f"{name}: whole packing's speed, of the stream's", 100 * paired(stream, whole, 9), "%", least=80)
        report(f"{name}: whole packing", lengths.sum() / seconds(whole) / 1e6, "M tokens/s")
        report(
            f"{name}: planning {count:,} documents", seconds(partial(rf.TokenDataset, path, SEQ_LEN, pack="whole")), "s"
        )


def plan(path):
    rf.TokenDataset(as_table(some_lengths(9, 300)), SEQ_LEN, pack="whole")  # imports all that it needs
    before = resident()
    return seconds(partial(rf.TokenDataset, path, SEQ_LEN, pack="whole")), resident("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on few documents")
    scale = 50 if parser.parse_args().quick else 1
    for median in 100, 300, 600:
        compare_fill(50_000 // scale, median)
    with tempfile.TemporaryDirectory() as scratch:
        compare_speed(Path(scratch), 400_000 // scale)
        write_megatron(path := Path(scratch, "many"), some_lengths(count := 10_000_000 // scale, 300))
        took, peak = apart(plan, path)
    report(f"Megatron: planning {count:,} documents", took, "s")
    report("its peak memory", peak / 2**20, "MiB")


if __name__ == "__main__":
    main()
