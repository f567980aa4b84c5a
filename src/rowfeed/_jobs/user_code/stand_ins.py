"""Says what stands for an object of an installed package whose pickle would not do as its fingerprint.

Such a pickle holds caches, addresses or a layout in memory, which differ although the value is the same.
Types are matched by name, so that none of these packages has to be imported.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from rowfeed._jobs.user_code.ownership import is_own_class, kind_of, package_of


class Opaque(Exception):
    """A value belongs to this run of the program, and holds nothing that a rerun could compare."""


# Their objects are connections to the running system. Some can be pickled, but never twice alike.
_LIVE_PACKAGES = {"threading", "multiprocessing", "queue", "concurrent", "asyncio", "tempfile", "botocore", "ray"}


def stand_in_for(kind: type) -> tuple[str, Callable[[Any], Any]] | None:
    """Return the name of a known type and a function that makes its values plainer, or None for other types."""
    # The user's own package may be called `datasets` too.
    for base in itertools.filterfalse(is_own_class, kind.__mro__):
        name = kind_of(base)
        if base is kind and package_of(base) in _LIVE_PACKAGES:
            return name, _refuse
        if name in _STAND_INS:
            return name, _STAND_INS[name]
    return None


def _refuse(value: Any) -> None:
    raise Opaque


def _nothing(value: Any) -> None:
    return None


def _tensor(tensor: Any) -> Any:
    dense = tensor.detach().cpu()
    if dense.is_sparse:
        return dense.shape, dense.coalesce().indices(), dense.coalesce().values()
    return str(dense.dtype), (dense.float() if str(dense.dtype) == "torch.bfloat16" else dense).numpy(force=True)


def _arrow_columns(table: Any) -> Any:
    return table.column_names, table.columns


def _bit_generator(generator: Any) -> Any:
    # With no seed, it draws 128 bits from the system.
    if isinstance(entropy := getattr(generator.seed_seq, "entropy", None), int) and entropy >> 96:
        raise Opaque
    return generator.state


def _tokenizer(tokenizer: Any) -> Any:
    # transformers sets these two for each call.
    return json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}


def _transformers_tokenizer(tokenizer: Any) -> Any:
    names = ("chat_template", "special_tokens_map", "model_max_length", "padding_side", "truncation_side")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = sorted(tokenizer.get_vocab().items()) if backend is None else _tokenizer(backend)
    return vocabulary, [getattr(tokenizer, name, None) for name in names]


_STAND_INS: dict[str, Callable[[Any], Any]] = {
    # These report or remember, and change no result.
    **dict.fromkeys(("logging.Logger", "logging.LoggerAdapter", "loguru.Logger", "tqdm.tqdm"), _nothing),
    **dict.fromkeys(("weakref.WeakKeyDictionary", "weakref.WeakValueDictionary", "_weakrefset.WeakSet"), _nothing),
    "builtins.property": lambda found: (found.fget, found.fset),
    "builtins.mappingproxy": dict,
    "builtins.memoryview": bytes,
    **dict.fromkeys(("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"), list),
    "cached_property": lambda found: found.func,
    "functools.partialmethod": lambda found: (found.func, found.args, found.keywords),
    "functools.singledispatchmethod": lambda found: found.dispatcher,
    "_struct.Struct": lambda found: found.format,
    "pathlib.PurePath": str,
    "re.Pattern": lambda pattern: (pattern.pattern, pattern.flags),
    "numpy.BitGenerator": _bit_generator,
    "numpy.MaskedArray": lambda array: (array.filled(), array.mask),
    "numpy.dtype": str,
    "numpy.vectorize": lambda found: (found.pyfunc, found.otypes, found.signature, found.excluded),
    "pyarrow.Table": _arrow_columns,
    "pyarrow.RecordBatch": _arrow_columns,
    "pyarrow.Array": lambda array: pa.chunked_array([array]),
    "pyarrow.DataType": str,
    "pandas.DataFrame": lambda frame: (frame.index, [column for _, column in frame.items()]),
    "pandas.Series": lambda series: (series.name, str(series.dtype), series.index, series.to_numpy()),
    "pandas.RangeIndex": lambda index: (index.name, range(index.start, index.stop, index.step)),
    "pandas.Index": lambda index: (list(index.names), index.to_numpy()),
    "polars.DataFrame": lambda frame: frame.to_arrow(),
    "polars.Series": lambda series: series.to_arrow(),
    "torch.Tensor": _tensor,
    "datasets.Dataset": lambda dataset: (dataset._fingerprint, dataset.format),
    "tokenizers.Tokenizer": lambda tokenizer: tokenizer.to_str(),
    "transformers.PreTrainedTokenizerBase": _transformers_tokenizer,
    "rowfeed.Selection": lambda selection: selection.identity,
    "rowfeed.StoredFile": lambda file: (file.path.rpartition("/")[2], file.size),
}
