"""`tokenize_dataset` with GPT-2 on the corpus's books, beside processes that call `tokenizers`' `encode_batch_fast`.

Both turn one tf.data.Dataset into another, which Python then reads to its end. The queue's processes are
running before its clock starts. rowfeed's time includes loading and probing a new tokenizer, so no word
cache is warm. In passages, most of rowfeed's time is what TensorFlow takes to hand Python an element.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

import rowfeed as rf
from rowfeed._runtime.cores import share_of_cores

TOKENIZER = "openai-community/gpt2"
PASSAGE = 4096
TARGET = 8


@functools.cache
def reference():
    return Tokenizer.from_file(try_to_load_from_cache(TOKENIZER, "tokenizer.json"))


def with_ids(book):
    # Unlike `encode`, this computes no offsets.
    (encoding,) = reference().encode_batch_fast([book["book_text"].decode()])
    return book | {"input_ids": np.array(encoding.ids, np.int64)}


def start_worker():
    # There is a process for each core already.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    reference()


def through_processes(source, pool, chunk):
    import tensorflow as tf  # here, so that the pool's processes need not import it

    signature = source.element_spec | {"input_ids": tf.TensorSpec([None], tf.int64)}
    return tf.data.Dataset.from_generator(
        lambda: pool.imap(with_ids, source.as_numpy_iterator(), chunk), output_signature=signature
    )


def timed(make_dataset):
    started = time.perf_counter()
    ids = [element["input_ids"] for element in make_dataset()]
    seconds = time.perf_counter() - started
    return seconds, [hashlib.sha256(document.numpy()).digest() for document in ids]


def compare(name, texts, pool, target=None):
    import tensorflow as tf

    source = tf.data.Dataset.from_tensor_slices({"book_text": texts, "book_id": np.arange(len(texts))})
    # Short texts cross to the processes in chunks, which saves a round trip for each.
    chunk = 64 if len(texts[0]) <= PASSAGE else 1
    theirs, expected = min(timed(lambda: through_processes(source, pool, chunk)) for _ in range(2))
    ours, found = min(timed(lambda: rf.tensorflow.tokenize_dataset(source, TOKENIZER)) for _ in range(3))
    assert found == expected, "rowfeed's ids are not the reference's"
    size, ratio = sum(len(text.encode()) for text in texts) / 1e6, theirs / ours
    verdict = f"   target {target}{'' if ratio >= target else '   MISSED'}" if target else ""
    print(
        f"{len(texts):,} {name}, {size:.0f} MB: processes {size / theirs:.1f} MB/s, "
        f"rowfeed {size / ours:.1f} MB/s: {ratio:.1f} times{verdict}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on a little text")
    quick = parser.parse_args().quick
    if not os.environ.get("ROWFEED_CORPUS"):
        sys.exit("Set ROWFEED_CORPUS to the folder that holds books/, and run tests/helpers/fetch_tokenizers.py first.")
    books = pq.read_table(Path(os.environ["ROWFEED_CORPUS"], "books"))["book_text"].to_pylist()
    books = [book[:100_000] for book in books[:4]] if quick else books
    passages = [book[start : start + PASSAGE] for book in books for start in range(0, len(book), PASSAGE)]
    with multiprocessing.get_context("spawn").Pool(share_of_cores(), start_worker) as pool:
        pool.map(with_ids, [{"book_text": b"warm"}] * 100, chunksize=1)
        compare("books", books, pool, TARGET)
        compare("passages", passages, pool)


if __name__ == "__main__":
    main()
