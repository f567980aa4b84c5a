"""`tokenize_chat` with SmolLM2, beside `datasets.map` with transformers' `apply_chat_template` on all cores.

The conversations are made of passages from the corpus's books. Both sides read one Parquet file, load the tokenizer,
and write ids and the assistant's mask to disk; their libraries are imported before the clock starts. `datasets` gets
batches, and the faster of a process for each core and the threads of `tokenizers`. It needs a template with
{% generation %}, while rowfeed gets the model's own, which has none.
"""

import argparse
import hashlib
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import apart, report

from rowfeed._runtime.cores import share_of_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(path, count):
    """One to four exchanges each, of about 2 kB in all."""
    books = pq.read_table(Path(os.environ["ROWFEED_CORPUS"], "books"))["book_text"].to_pylist()
    rng = np.random.default_rng(0)

    def message(role, most):
        book = books[rng.integers(len(books))]
        start = rng.integers(len(book))
        return {"role": role, "content": book[start : start + rng.integers(20, most)].strip()}

    chats = [
        [each for _ in range(rng.integers(1, 5)) for each in (message("user", 300), message("assistant", 900))]
        for _ in range(count)
    ]
    pq.write_table(pa.table({"messages": chats}), path, row_group_size=1000)


def digest(ids, mask):
    return hashlib.sha256(np.asarray(ids, np.int32).tobytes() + np.asarray(mask, bool).tobytes()).hexdigest()


def run_rowfeed(paths):
    from transformers import AutoTokenizer

    import rowfeed._jobs.tokenize.parquet  # noqa: F401  (the call itself would import it)
    from rowfeed import tokenize_chat

    AutoTokenizer.from_pretrained(MODEL)  # its first call imports torch
    peak, ended = [0], threading.Event()

    def watch():
        while not ended.wait(0.2):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sizes = [each.as_dict(["memory_info"])["memory_info"] for each in family if each.is_running()]
            peak[0] = max(peak[0], sum(size.rss for size in sizes if size))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        tokenize_chat(paths, output, MODEL, progress=False)
        seconds = time.perf_counter() - started
        ended.set()
        if len(paths) > 1:
            return seconds, None, peak[0]
        table = pa.concat_tables(map(pq.read_table, sorted(Path(output).glob("*.parquet"))))
    ids, labels = (table[name].combine_chunks().flatten().to_numpy() for name in ("input_ids", "labels"))
    return seconds, digest(ids, labels != -100), peak[0]


def run_datasets(path, processes):
    import datasets
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
        body = "{{ message['content'] + '<|im_end|>' }}"
        tokenizer.chat_template = tokenizer.chat_template.replace(
            turn,
            "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}{% generation %}"
            + body
            + "{% endgeneration %}{% else %}"
            + body
            + "{% endif %}{{ '\n' }}",
        )

        def encode(rows):
            found = tokenizer.apply_chat_template(rows["messages"], return_assistant_tokens_mask=True)
            return {name: found[name] for name in ("input_ids", "assistant_masks")}

        chats = datasets.Dataset.from_parquet(path, cache_dir=cache)
        table = chats.map(encode, batched=True, num_proc=processes, remove_columns=["messages"]).data
        seconds = time.perf_counter() - started
        return seconds, digest(*(table[name].combine_chunks().flatten() for name in ("input_ids", "assistant_masks")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on a few conversations")
    count = 3000 if parser.parse_args().quick else 30_000
    if not os.environ.get("ROWFEED_CORPUS"):
        sys.exit("Set ROWFEED_CORPUS to the folder that holds books/, and run tests/helpers/fetch_tokenizers.py first.")
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(path := Path(scratch, "chats.parquet"), count)
        ours, found, peak = apart(run_rowfeed, [path])
        theirs, expected = min(apart(run_datasets, path, processes) for processes in (None, share_of_cores()))
        assert found == expected, "rowfeed's ids or labels are not those of transformers"
        _, _, later_peak = apart(run_rowfeed, [path] * 3)
    report(f"datasets.map, {count:,} conversations", count / theirs, "rows/s")
    report("tokenize_chat", count / ours, "rows/s")
    report("tokenize_chat over datasets.map", theirs / ours, "times", least=3)
    report("peak memory of all its processes", peak / 2**20, "MiB")
    report("that peak on three times the input, over it", later_peak / peak, "times", most=1.2)


if __name__ == "__main__":
    main()
