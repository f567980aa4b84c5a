"""Adapters for `tf.data`: a fast tokenizing step, and a loader as a dataset."""

import atexit
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._loader.outputs import framework
from rowfeed._runtime.arguments import flag, suggestion, whole_number
from rowfeed._runtime.cores import share_of_cores
from rowfeed._text.texts import Texts
from rowfeed._text.tokenizer import open_tokenizer

tf: Any = framework("tensorflow", "rowfeed.tensorflow")

__all__ = ["as_dataset", "tokenize_dataset"]

# Text for one call of the tokenizer: enough to hide the call's cost, and little enough to share long books out.
_CALL_BYTES = 1 << 20
_MOST_THREADS = 16
_QUIET_SECONDS = 0.1

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _as_written(function: _Function) -> _Function:
    """AutoGraph has nothing to convert here, and would slowly rewrite all that is called, the tokenizer too."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


@_as_written
def tokenize_dataset(
    dataset: Any,
    tokenizer: Any,
    *,
    text_key: str = "book_text",
    output_key: str = "input_ids",
    eos: bool = False,
    read_ahead: int = 64,
) -> Any:
    """A `tf.data.Dataset` of dicts, with an int64 `[None]` feature of token ids added. The order stays.

    Args:
        dataset: A dataset of dicts. Each pass over the result reads it once.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, or an object of `tokenizers` or `transformers`.
        text_key: The feature with one string for each element.
        output_key: The new feature. It may be `text_key`, to replace the text.
        eos: End each document with the tokenizer's end token.
        read_ahead: How many elements are read at a time. Lower it if they are very large.
    """
    _check_features(dataset, text_key, output_key)
    size, eos = whole_number("read_ahead", read_ahead, minimum=1), flag("eos", eos)
    encoder = open_tokenizer(tokenizer)
    if eos:
        encoder.require_eos()

    # A call into Python, or of any tf.function, costs more than tokenizing a paragraph. So nothing below is
    # called for each element, and only the text leaves TensorFlow: a window is a dict of small datasets.
    def encode(texts: Array) -> tuple[Array, Array]:
        ids, offsets = encoder.encode(Texts.of(texts), eos)
        return ids.astype(np.int64), np.diff(offsets)

    def into_calls(window: Any) -> Any:
        texts = tf.ensure_shape(window[text_key].batch(size).get_single_element(), [None])
        offsets = tf.cumsum(tf.cast(tf.strings.length(texts), tf.int64), exclusive=True)
        counts = tf.unique_with_counts(offsets // _CALL_BYTES, tf.int64).count
        calls = tf.data.Dataset.from_tensor_slices((tf.cumsum(counts, exclusive=True), counts))
        return calls.map(_as_written(lambda start, count: (window, start, texts[start : start + count])))

    def call(window: Any, start: Any, texts: Any) -> Any:
        ids, lengths = _exit_guard().numpy_function(encode, texts, [tf.int64, tf.int64])
        return window, start, tf.ensure_shape(ids, [None]), tf.ensure_shape(lengths, [None])

    def into_elements(window: Any, start: Any, ids: Any, lengths: Any) -> Any:
        # A list dataset has a fixed number of tensors, but gives them out with no function to call.
        count = tf.size(lengths, tf.int64)
        documents = tf.split(ids, tf.pad(lengths, [[0, size - count]]), num=size)
        features = tf.nest.map_structure(lambda feature: feature.skip(start), window)
        return tf.data.Dataset.zip({**features, output_key: tf.data.experimental.from_list(documents).take(count)})

    threads = min(max(2, share_of_cores()), _MOST_THREADS)
    result = (
        dataset.window(size)
        .flat_map(_as_written(into_calls))
        .map(_as_written(call), num_parallel_calls=threads, deterministic=True)
        .flat_map(_as_written(into_elements))
    )
    return _with_cardinality(result, dataset.cardinality())


def as_dataset(loader: Loader, *, label: str | None = None) -> Any:
    """A loader's batches as a `tf.data.Dataset` of known cardinality. Each pass is the loader's next epoch.

    Args:
        loader: Its batches must be NumPy arrays, CPU tensors or lists of strings, in dicts or tuples.
        label: Give `(the other keys, this key)`, as Keras's `fit` takes them.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"as_dataset takes a rowfeed.Loader, not a {type(loader).__name__}.")
    sample = _arrays(Internals(loader).peek())
    if label is not None and not (isinstance(sample, dict) and label in sample):
        keys = list(sample) if isinstance(sample, dict) else []
        raise ValueError(f"The batches have no key {label!r}.{suggestion(str(label), keys)} Their keys are {keys}.")

    def labelled(batch: Any) -> Any:
        return batch if label is None else ({key: batch[key] for key in batch if key != label}, batch[label])

    steps, in_step = len(loader), True

    def one_pass() -> Iterator[Any]:
        nonlocal in_step
        given = 0
        for batch in islice(loader, steps) if in_step else ():
            given += 1
            yield labelled(_arrays(batch))
        # An epoch that was resumed is short, and Keras relies on the cardinality. So from then on a pass
        # runs over into the next epoch, which loses and repeats no row.
        in_step = given == steps
        for batch in loader.steps(steps - given):
            yield labelled(_arrays(batch))

    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=labelled(_signature(loader, sample)))
    # The loader reads ahead by itself. Batches that TensorFlow fetched early would count as trained on.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return _with_cardinality(dataset, steps).with_options(options)


class _ExitGuard:
    """Keeps TensorFlow's threads out of Python while the interpreter exits.

    Python would end such a thread where it stands, and an unfinished iterator would wait for it for ever.
    """

    def __init__(self) -> None:
        # Only its being open or closed matters. Unlike a variable, it is the same under every strategy.
        with tf.init_scope(), tf.device("CPU"):
            self._door = tf.queue.FIFOQueue(1, [tf.bool])
        self._inside, self._changed, self._process = 0, threading.Condition(), os.getpid()
        atexit.register(self._close)

    def numpy_function(self, function: Callable[[Array], Any], argument: Any, dtypes: list[Any]) -> Any:
        def counted(value: Array) -> Any:
            self._count(1)
            try:
                return function(value)
            finally:
                self._count(-1)

        with tf.control_dependencies([tf.Assert(~self._door.is_closed(), ["Python is exiting."])]):
            return tf.numpy_function(counted, [argument], dtypes)

    def _count(self, change: int) -> None:
        with self._changed:
            self._inside += change
            self._changed.notify()

    def _close(self) -> None:
        if self._process != os.getpid():
            return
        self._door.close()
        with self._changed:
            # A call may have passed the door and not yet have come in, so wait for a quiet moment too.
            while self._changed.wait(_QUIET_SECONDS) or self._inside:
                pass


_exit_guard = functools.cache(_ExitGuard)


def _with_cardinality(dataset: Any, cardinality: Any) -> Any:
    known = tf.get_static_value(cardinality)
    if known is None or known == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(known))


def _check_features(dataset: Any, text_key: str, output_key: str) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"dataset must be a tf.data.Dataset, not a {type(dataset).__name__}.")
    features = dataset.element_spec
    if not isinstance(features, Mapping):
        raise TypeError(f"The dataset's elements must be dicts. Wrap them: .map(lambda text: {{{text_key!r}: text}}).")
    if text_key not in features:
        advice = f"{suggestion(str(text_key), features)} Give one of {list(features)} as text_key="
        raise ValueError(f"The dataset has no feature {text_key!r}.{advice}.")
    text = features[text_key]
    if not isinstance(text, tf.TensorSpec) or text.dtype != tf.string or text.shape.rank:
        raise ValueError(f"Feature {text_key!r} must be one string, not {text}. If it is batched, unbatch() first.")
    if output_key in features and output_key != text_key:
        raise ValueError(f"The dataset has a feature {output_key!r} already. Give another output_key=.")


def _arrays(batch: Any, key: str = "the batch") -> Any:
    """The batch as NumPy arrays, in the only containers that `tf.data` knows: dicts and tuples."""
    if isinstance(batch, Mapping):
        return {name: _arrays(value, repr(name)) for name, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_arrays(value, key) for value in batch)
    if isinstance(batch, list) and all(isinstance(value, str | bytes | None) for value in batch):
        if None in batch:
            raise DataError(f"TensorFlow has no null string, and {key} holds one. Give it Column(..., fill='').")
        return np.array(batch, object)
    if hasattr(batch, "columns"):
        raise TypeError("TensorFlow takes arrays, not tables. Give the Loader output='numpy'.")
    array = np.asarray(batch)
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"TensorFlow takes numbers and strings, and {key} holds others. Leave it out of columns=.")
    return array


def _signature(loader: Loader, sample: Any) -> Any:
    """The number of rows is open. So are the other sizes, where a column's own may vary."""
    known = Internals(loader).has_fixed_shape
    varying = {name for name, is_fixed in known.items() if not is_fixed}

    def specs(value: Any, varies: bool) -> Any:
        if isinstance(value, dict):
            # A key that a transform made may come from any column.
            return {name: specs(item, name in varying if name in known else varies) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(specs(item, varies) for item in value)
        shape = [None if varies or axis == 0 else size for axis, size in enumerate(value.shape)]
        return tf.TensorSpec(shape, tf.string if value.dtype.kind in "OSU" else value.dtype)

    return specs(sample, bool(varying))
