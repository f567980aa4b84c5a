"""`rowfeed.tokenize` with GPT-2 on the corpus's books, beside the libraries that it is built on.

Each figure comes from a new process, so no word cache is warm. NumPy, PyArrow and rowfeed's own
modules are imported before the clock starts. rowfeed's time is the whole call: importing and loading the tokenizer
libraries, probing, reading Parquet, sampling, and writing to disk durably.
"""

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

TOKENIZER = "openai-community/gpt2"
COLUMN = "book_text"
EOS = 50256
PASSAGE = 4096
BARE = ("gigatoken", "tokie", "fastokens")
# The `encode_batch` of tokenizers also computes offsets, which takes as long again.
FASTEST_CALL = {
    "tokenizers": "encode_batch_fast",
    "gigatoken": "encode_batch",
    "tokie": "encode_batch_flat",
    "fastokens": "encode_batch_flat",
}


def run_rowfeed(books):
    import rowfeed._jobs.tokenize.parquet  # noqa: F401  (the call itself would import it)
    from rowfeed import tokenize

    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        summary = tokenize(books, output, TOKENIZER, column=COLUMN, progress=False)
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        digest = hashlib.sha256()
        for path in sorted(Path(output).glob("*.bin")):
            ids = np.fromfile(path, "<u2")
            digest.update(ids[ids != EOS])
    return {"whole": seconds, "peak": peak, "ids": digest.hexdigest(), **summary.totals, **summary.details}


def run_bare(name, books):
    """One batch call on all the books. "call" is its time alone, and "whole" adds loading and reading."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(TOKENIZER, "tokenizer.json")
    started = time.perf_counter()
    library = __import__(name)
    kind = library.Tokenizer
    tokenizer = kind(path) if name == "gigatoken" else kind.from_json(path) if name == "tokie" else kind.from_file(path)
    encode = getattr(tokenizer, FASTEST_CALL[name])
    encode(["warm"])
    texts = [text for file in sorted(books.iterdir()) for text in pq.ParquetFile(file).read([COLUMN])[0].to_pylist()]
    called = time.perf_counter()
    result = encode(texts)
    ended = time.perf_counter()
    if name == "tokenizers":
        ids = np.concatenate([np.array(encoding.ids, "<u2") for encoding in result])
    else:
        ids = result.layout.content.data if name == "gigatoken" else np.frombuffer(result[0], "<u4")
    return {"call": ended - called, "whole": ended - started, "ids": hashlib.sha256(ids.astype("<u2")).hexdigest()}


def measure(name, books, repeats):
    """The median of a few runs."""
    command = [sys.executable, __file__, "--one", name, str(books)]
    runs = [json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) for _ in range(repeats)]
    return {**runs[0], **{key: median(run[key] for run in runs) for key in ("call", "whole") if key in runs[0]}}


def copies(files, count, folder):
    folder.mkdir()
    for number, file in enumerate(files * count):
        shutil.copy(file, folder / f"{number:03}.parquet")
    return folder


def report(label, value, target, met):
    print(f"  {label:<58}{value:>10}   target {target}{'' if met else '   MISSED'}")


def in_passages(files, folder):
    folder.mkdir()
    for file in files:
        books = pq.read_table(file)[COLUMN].to_pylist()
        passages = [book[start : start + PASSAGE] for book in books for start in range(0, len(book), PASSAGE)]
        pq.write_table(pa.table({COLUMN: passages}), folder / file.name, row_group_size=1000)
    return folder


def beside_tokenizers(name, folder, repeats):
    """Returns the text's size in MB."""
    ours, theirs = measure("rowfeed", folder, repeats), measure("tokenizers", folder, repeats)
    assert ours["ids"] == theirs["ids"], "rowfeed's ids are not the reference's"
    size = ours["text_bytes"] / 1e6
    print(f"{size:.0f} MB as {name}: rowfeed {size / ours['whole']:.1f} MB/s by {ours['backend']}")
    print(f"  tokenizers' encode_batch_fast alone: {size / theirs['call']:.1f} MB/s")
    ratio = theirs["call"] / ours["whole"]
    report("rowfeed end to end, over that", f"{ratio:.1f} times", "10", ratio >= 10)
    return size


def compare(files, scratch, repeats, times):
    size = beside_tokenizers("whole books", copies(files, 1, scratch / "once"), repeats)
    # tokenizers is much faster on short documents.
    beside_tokenizers("passages", in_passages(files, scratch / "passages"), repeats)

    books = copies(files, times, scratch / "often")
    ours, size = measure("rowfeed", books, repeats), size * times
    bare = {name: measure(name, books, 1) for name in BARE}
    assert ours["ids"] in {run["ids"] for run in bare.values()}, "rowfeed's ids are not those of any back end"
    print(f"{size:.0f} MB: rowfeed {size / ours['whole']:.1f} MB/s")
    for name, run in bare.items():
        print(f"  {name}: {size / run['call']:.1f} MB/s in its call, {size / run['whole']:.1f} from the files")
    for key, label in (("call", "batch call, on text in memory"), ("whole", "run, from the same files")):
        share = min(run[key] for run in bare.values()) / ours["whole"]
        report(f"share of the fastest bare {label}", f"{share:.0%}", "70%", share >= 0.7)
    report("peak memory", f"{ours['peak'] / 1e6:.0f} MB", "under 1000 MB", ours["peak"] < 1e9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on one book")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, books = options.one[0], Path(options.one[1])
        print(json.dumps(run_rowfeed(books) if name == "rowfeed" else run_bare(name, books)))
        return
    if not os.environ.get("ROWFEED_CORPUS"):
        sys.exit("Set ROWFEED_CORPUS to the folder that holds books/, and run tests/helpers/fetch_tokenizers.py first.")
    files = sorted(Path(os.environ["ROWFEED_CORPUS"], "books").glob("*.parquet"))
    with tempfile.TemporaryDirectory() as scratch:
        if options.quick:
            one = Path(scratch, "one.parquet")
            pq.write_table(pq.ParquetFile(files[0]).read_row_group(0)[:1], one)
            files = [one]
        compare(files, Path(scratch), *((1, 2) if options.quick else (3, 10)))


if __name__ == "__main__":
    main()
