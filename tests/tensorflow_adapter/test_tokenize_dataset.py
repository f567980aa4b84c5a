"""rowfeed.tensorflow.tokenize_dataset, against `tokenizers` and with real seqio."""

import os
import random
import signal
import warnings

import numpy as np
import pytest
from support import run_python
from tokenizer_support import reference, tiny_tokenizer

import rowfeed as rf

tf = pytest.importorskip("tensorflow")
tokenize_dataset = rf.tensorflow.tokenize_dataset

TEXTS = ["the rain in Spain", "", "naïve ☃ 🎉\0", " ", "a" * 300]


def books(texts):
    return tf.data.Dataset.from_tensor_slices({"book_text": tf.constant(texts, tf.string), "id": np.arange(len(texts))})


def ids_in(dataset, key="input_ids"):
    return [element[key].tolist() for element in dataset.as_numpy_iterator()]


def expected_ids(texts, tokenizer=None):
    return [encoding.ids for encoding in (tokenizer or tiny_tokenizer()).encode_batch(texts)]


def counted(count, reads, fail_at=None):
    def generate():
        for number in range(count):
            if number == fail_at:
                raise OSError("the disk is gone")
            reads.append(number)
            yield {"book_text": f"book {number}"}

    return tf.data.Dataset.from_generator(generate, output_signature={"book_text": tf.TensorSpec([], tf.string)})


@pytest.mark.parametrize("count", [0, 1, 64, 65, 200])
def test_ids_order_spec_and_cardinality_on_every_pass(count):
    texts = [f"{TEXTS[number % 5]}{number or ''}" for number in range(count)]
    source = books(texts)
    dataset = tokenize_dataset(source, tiny_tokenizer())
    assert dataset.element_spec == source.element_spec | {"input_ids": tf.TensorSpec([None], tf.int64)}
    assert dataset.cardinality() == count
    assert ids_in(dataset) == ids_in(dataset) == expected_ids(texts)
    assert [element["id"] for element in dataset.as_numpy_iterator()] == list(range(count))


def test_long_and_short_documents_keep_their_features(monkeypatch):
    monkeypatch.setattr(rf.tensorflow, "_CALL_BYTES", 100)
    texts = random.Random(0).choices(TEXTS, k=50)
    dataset = tokenize_dataset(books(texts), tiny_tokenizer(), read_ahead=16, eos=True, output_key="targets")
    elements = list(dataset.as_numpy_iterator())
    assert [element["book_text"].decode() for element in elements] == texts
    assert ids_in(dataset, "targets") == [[*ids, 0] for ids in expected_ids(texts)]


def test_features_of_every_kind_pass_through():
    def more(book):
        sizes = tf.range(book["id"])
        sparse = tf.sparse.from_dense(sizes)
        return book | {"vary": sizes, "ragged": tf.ragged.range(sizes), "deep": {"pair": (sparse, book["id"])}}

    source = books(TEXTS).map(tf.autograph.experimental.do_not_convert(more))
    dataset = tokenize_dataset(source, tiny_tokenizer(), output_key="book_text")
    assert dataset.element_spec == source.element_spec | {"book_text": tf.TensorSpec([None], tf.int64)}
    for before, after, ids in zip(source, dataset, expected_ids(TEXTS), strict=True):
        assert after.pop("book_text").numpy().tolist() == ids
        assert str(sorted(after.items())) == str(sorted(item for item in before.items() if item[0] != "book_text"))


def test_the_source_is_read_once_and_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    monkeypatch.setattr(rf.tensorflow, "share_of_cores", lambda: 2)
    dataset = tokenize_dataset(counted(300, reads := []), tiny_tokenizer(), read_ahead=8)
    assert not reads
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    ahead = [len(reads) - number for number, _ in enumerate(dataset)]
    assert reads == list(range(300))
    assert max(ahead) < 100


def test_a_source_without_end():
    dataset = tokenize_dataset(books(TEXTS).repeat(), tiny_tokenizer())
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert ids_in(dataset.take(100)) == expected_ids(TEXTS) * 20


def test_errors_of_the_source_and_the_tokenizer_arrive():
    elements = iter(tokenize_dataset(counted(100, [], fail_at=20), tiny_tokenizer(), read_ahead=10))
    assert [next(elements)["book_text"] for _ in range(20)][-1] == b"book 19"
    with pytest.raises(tf.errors.OpError, match="the disk is gone"):
        next(elements)
    # As an error, the warning for invalid text stands for any failure in the tokenizer.
    with warnings.catch_warnings(), pytest.raises(tf.errors.OpError, match="not valid UTF-8"):  # noqa: PT012
        warnings.simplefilter("error")
        list(tokenize_dataset(books([b"\xff"]), tiny_tokenizer()))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (list, {}, TypeError, "must be a tf.data.Dataset"),
        (lambda _: tf.data.Dataset.range(3), {}, TypeError, "must be dicts"),
        (lambda source: source, {"text_key": "booktext"}, ValueError, "Did you mean 'book_text'"),
        (lambda source: source, {"text_key": "id"}, ValueError, "must be one string"),
        (lambda source: source.batch(2), {}, ValueError, "unbatch"),
        (lambda source: source, {"output_key": "id"}, ValueError, "feature 'id' already"),
        (lambda source: source, {"read_ahead": 0}, ValueError, "at least 1"),
    ],
)
def test_wrong_arguments(change, options, error, message):
    with pytest.raises(error, match=message):
        tokenize_dataset(change(books(TEXTS)), tiny_tokenizer(), **options)


def test_break_ctrl_c_and_exit_in_mid_pass_are_clean(tiny_folder):
    result = run_python(
        """
        import os, signal, sys, threading
        import tensorflow as tf
        from rowfeed.tensorflow import tokenize_dataset

        signal.signal(signal.SIGINT, signal.default_int_handler)
        source = tf.data.Dataset.from_tensors({"book_text": "the rain in Spain " * 2000}).repeat()
        dataset = tokenize_dataset(source, sys.argv[1])
        for element in dataset:
            break
        print("left")
        unfinished = iter(dataset)
        for number, element in enumerate(unfinished):
            if number == 100:
                threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        """,
        tiny_folder,
    )
    assert (result.stdout, result.returncode) == ("left\n", -signal.SIGINT), result.stderr
    assert result.stderr.rstrip().endswith("KeyboardInterrupt")


@pytest.mark.filterwarnings("ignore")  # seqio and TFDS use much that is deprecated
def test_seqio_on_uneven_files_with_the_features_of_pg19(tmp_path, gpt2):
    seqio, tfds = pytest.importorskip("seqio"), pytest.importorskip("tensorflow_datasets")
    rows = [
        {
            "book_id": np.int32(number),
            "book_text": f"Chapter {number}.\n\n" + "It was a dark and stormy night; " * number,
            "book_title": f"Title {number}",
            "publication_date": "1830",
            "book_link": f"books/{number}",
        }
        for number in range(43)
    ]
    tfds.dataset_builders.store_as_tfds_dataset(
        name="local_books",
        version="1.0.0",
        features=tfds.features.FeaturesDict({name: tfds.features.Text() for name in rows[0]} | {"book_id": np.int32}),
        split_datasets={"train": list(enumerate(rows))},
        data_dir=str(tmp_path),
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=4),
    )
    source = seqio.TfdsDataSource("local_books:1.0.0", tfds_data_dir=str(tmp_path), read_only=True)
    expected = expected_ids([row["book_text"] for row in rows], reference(gpt2))

    # The files are shuffled anew for each reading, so a second one would pair ids with other books.
    dataset = tokenize_dataset(source.get_dataset("train", shuffle=True), gpt2, read_ahead=8)
    for _ in range(2):
        elements = sorted(dataset.as_numpy_iterator(), key=lambda element: element["book_id"])
        assert [element["input_ids"].tolist() for element in elements] == expected
        assert [element["book_title"].decode() for element in elements] == [row["book_title"] for row in rows]

    task = seqio.Task(
        "books",
        source,
        preprocessors=[lambda dataset: tokenize_dataset(dataset, gpt2, output_key="targets")],
        output_features={"targets": seqio.Feature(seqio.PassThroughVocabulary(50_257), add_eos=False, dtype=tf.int64)},
    )
    trimmed = ids_in(task.get_dataset({"targets": 32}, "train", shuffle=False), "targets")
    assert sorted(trimmed) == sorted(ids[:32] for ids in expected)
