"""Torch datasets and rowfeed's columns as Ray datasets."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from rowfeed._columns.choose import Columns
from rowfeed._errors import DataError
from rowfeed._loader.devices import map_leaves
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._loader.outputs import framework
from rowfeed._mix import AnyDataset, Mix, open_dataset
from rowfeed._order.lanes import Cut
from rowfeed._runtime.arguments import flag

__all__ = ["TorchDatasource", "from_torch", "read_parquet"]

ray = framework("ray", "rowfeed.ray")

from ray.data import Datasource, ReadTask  # noqa: E402
from ray.data.block import BlockAccessor, BlockMetadata  # noqa: E402

_BLOCK_BYTES = 16 << 20
_MOST_BLOCK_ITEMS = 8192
# A task has one core, and many tasks share a machine.
_LOADER_SETTINGS: dict[str, Any] = {"output": "arrow", "threads": 0, "memory": "256MiB"}


class TorchDatasource(Datasource):  # type: ignore[misc]
    """A torch dataset, for `ray.data.read_datasource`.

    A map-style dataset is split over many read tasks. An iterable one streams through one.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or an iterable.
        columns: False puts each item in the column `item`. True makes a column of each key of a
            dict, or of each place in a tuple (`item_0`, `item_1`, ...). A list names a tuple's
            places, or picks a dict's keys.
    """

    def __init__(self, dataset: Any, *, columns: bool | Sequence[str] = False) -> None:
        super().__init__()
        self._dataset, self._columns = dataset, _checked_columns(columns)
        self._length = len(dataset) if _is_map_style(dataset) else None
        self._tapers = False

    def estimate_inmemory_data_size(self) -> None:
        """Unknown: loading an item here could be slow, or need files that only the workers have."""

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        dataset = _shared(self._dataset, data_context)
        if self._length is None:
            return [_task(partial(_read_iterable, dataset, per_task_row_limit, self._columns), None)]
        return [
            _task(partial(_read_items, dataset, rows, self._columns), len(rows))
            for rows in _split(self._length, parallelism, per_task_row_limit, self._tapers)
        ]


def from_torch(
    dataset: Any, local_read: bool = False, *, columns: bool | Sequence[str] = False, **read_options: Any
) -> Any:
    """A Ray dataset of a torch dataset's items, in their order.

    Args:
        dataset: A map-style or iterable dataset.
        local_read: Read only on this node, for a dataset whose files no other node has.
        columns: As for `TorchDatasource`.
        read_options: For `ray.data.read_datasource`, such as `override_num_blocks` and `num_cpus`.
    """
    source, local_read = TorchDatasource(dataset, columns=columns), flag("local_read", local_read)
    if not ray.is_initialized():
        ray.init()
    if read_options.get("override_num_blocks") is None:
        # Ray would make 200 tasks of data whose size it does not know, and each unpickles the dataset.
        # Each also idles a core for a moment, so there are few, and they shrink so that all cores end together.
        tasks = max(6, 3 * int(ray.cluster_resources().get("CPU", 1)))
        source._tapers = (source._length or 0) >= 4 * tasks**2
        read_options["override_num_blocks"] = min(tasks, source._length or 1)
    if local_read:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        read_options["label_selector"] = (read_options.get("label_selector") or {}) | here
        # A cluster's head often offers no CPUs.
        if not any(node["Resources"].get("CPU") for node in ray.nodes() if node["NodeID"] in here.values()):
            read_options.setdefault("num_cpus", 0)
    return _read_in_order(source, read_options)


def read_parquet(
    source: AnyDataset | Mix, *, columns: Columns = None, nulls: str = "error", **read_options: Any
) -> Any:
    """A Ray dataset of Parquet rows, in file order. Dense arrays become Ray's tensor columns.

    Args:
        source: A file, folder, glob or URL, a list of them, or a `ParquetDataset`. Every node must reach it.
        columns: Names or column specs, as for `Loader`.
        nulls: As for `Loader`.
        read_options: For `ray.data.read_datasource`, such as `override_num_blocks` and `num_cpus`.
    """
    return _read_in_order(_ParquetDatasource(source, columns, nulls), read_options)


def _read_in_order(source: Any, read_options: Mapping[str, Any]) -> Any:
    # Ray tells a datasource of a limit only after moving it past some other step. This one fuses with the read.
    dataset = ray.data.read_datasource(source, **read_options).map_batches(
        _unchanged, batch_size=None, batch_format=None, zero_copy_batch=True, udf_modifying_row_count=False
    )
    # The context is this dataset's own copy.
    dataset.context.execution_options.preserve_order = True
    return dataset


def _unchanged(block: Any) -> Any:
    return block


def _split(rows: int, parallelism: int, limit: int | None, tapers: bool = False) -> list[range]:
    """The rows of each task. Unless they taper, they are a loader's lanes. A limit leaves the first rows of all."""
    cut = Cut(min(max(parallelism, 1), rows), 1, "short")
    last = rows if limit is None else min(rows, limit)
    starts = [cut.lane_start(rows, lane) for lane in range(cut.lanes)]
    edges = [min(rows - (rows - start) ** 2 // rows if tapers else start, last) for start in starts]
    return [range(start, stop) for start, stop in itertools.pairwise([*edges, last]) if start < stop]


def _task(read: Callable[[], Iterable[Any]], rows: int | None, size: int | None = None) -> Any:
    # Ray names the function in its warnings, and a partial has no name.
    def read_blocks() -> Iterable[Any]:
        return read()

    return ReadTask(read_blocks, BlockMetadata(num_rows=rows, size_bytes=size, input_files=None, exec_stats=None))


def _shared(value: Any, data_context: Any) -> Any:
    """One copy in the object store for all tasks. Ray gives a context only when it means to run them."""
    return ray.put(value) if data_context is not None and ray.is_initialized() else value


def _fetched(shared: Any) -> Any:
    return ray.get(shared) if isinstance(shared, ray.ObjectRef) else shared


def _checked_columns(columns: Any) -> bool | list[str]:
    if isinstance(columns, bool):
        return columns
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f"columns must be True, False or a list of names, not {columns!r}.")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must have at least one name, and none twice, not {columns!r}.")
    return list(columns)


def _is_map_style(dataset: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    # An IterableDataset inherits __getitem__, and its __len__ may be wrong or may read everything.
    if data and isinstance(dataset, data.IterableDataset):
        return False
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return True
    if isinstance(dataset, Iterable):
        return False
    raise TypeError(f"A dataset needs __len__ and __getitem__, or __iter__, but this is a {type(dataset).__name__}.")


def _read_iterable(shared: Any, limit: int | None, columns: bool | list[str]) -> Iterator[Any]:
    items = itertools.islice(_fetched(shared), limit)
    return _blocks(lambda count: list(itertools.islice(items, count)), columns)


def _read_items(shared: Any, rows: range, columns: bool | list[str]) -> Iterator[Any]:
    dataset, indices = _fetched(shared), iter(rows)
    return _blocks(lambda count: _items(dataset, list(itertools.islice(indices, count))), columns)


def _items(dataset: Any, indices: list[int]) -> list[Any]:
    if not indices:
        return []
    if callable(getattr(dataset, "__getitems__", None)):
        items = list(dataset.__getitems__(indices))
        if len(items) != len(indices):
            raise DataError(f"__getitems__ returned {len(items)} items for {len(indices)} indices from {indices[0]}.")
        return items
    items = []
    try:
        for index in indices:
            items.append(dataset[index])
    except Exception as error:
        error.add_note(f"rowfeed: while loading item {index} of the dataset.")
        raise
    return items


def _blocks(take: Callable[[int], list[Any]], columns: bool | list[str]) -> Iterator[Any]:
    """Blocks that grow from a few items, as their size becomes known."""
    count = 8
    while items := take(count):
        items = map_leaves(items, _compact)
        block = BlockAccessor.batch_to_block({"item": items} if columns is False else _spread(items, columns))
        fitting = _BLOCK_BYTES * len(items) // max(BlockAccessor.for_block(block).size_bytes(), 1)
        count = max(1, min(fitting, 8 * count, _MOST_BLOCK_ITEMS))
        yield block


def _compact(leaf: Any) -> Any:
    """Ray pickles a tuple of tensors, and a pickled view, such as a TensorDataset's item, holds all that it views."""
    torch = sys.modules.get("torch")
    is_dense = torch and isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    return leaf.clone() if is_dense and leaf.untyped_storage().nbytes() > leaf.nbytes else leaf


def _spread(items: list[Any], columns: bool | list[str]) -> dict[str, list[Any]]:
    names = None if isinstance(columns, bool) else columns
    rows = [_fields(item, names) for item in items]
    for row in rows:
        if row.keys() != rows[0].keys():
            raise DataError(f"Items have different fields: {list(rows[0])} and {list(row)}. Name some in columns=.")
    return {name: [_plain(row[name]) for row in rows] for name in rows[0]}


def _fields(item: Any, names: list[str] | None) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        if missing := [name for name in names or () if name not in item]:
            raise DataError(f"columns= names {missing}, but an item has only the keys {list(item)}.")
        return {str(name): item[name] for name in names or item}
    if not isinstance(item, tuple | list):
        item, names = [item], names or ["item"]
    names = names or getattr(item, "_fields", None) or [f"item_{place}" for place in range(len(item))]
    if len(names) != len(item):
        raise DataError(f"columns= has {len(names)} name(s), {names}, but an item has {len(item)} value(s).")
    return dict(zip(names, item, strict=True))


def _plain(value: Any) -> Any:
    """A tensor as a NumPy array, or with no axes as a scalar, which Ray stores as an ordinary column."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)[()]
    return value


class _ParquetDatasource(Datasource):  # type: ignore[misc]
    """Each task reads one rank's share of an unshuffled epoch."""

    def __init__(self, source: AnyDataset | Mix, columns: Columns, nulls: str) -> None:
        super().__init__()
        # This reads the footers once for all tasks, and finds wrong columns before any task starts.
        opened = open_dataset(source)
        self._make_loader = partial(Loader, opened, columns=columns, nulls=nulls, **_LOADER_SETTINGS)
        known = Internals(self._make_loader(batch_size=1, world_size=1))
        self._rows, self._row_bytes = known.rows, known.row_bytes

    def get_name(self) -> str:
        return "RowfeedParquet"

    def estimate_inmemory_data_size(self) -> int:
        return self._rows * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        make_loader, lanes = _shared(self._make_loader, data_context), min(max(parallelism, 1), self._rows)
        return [
            _task(
                partial(_read_lane, make_loader, lane, lanes, len(rows), _BLOCK_BYTES // self._row_bytes),
                len(rows),
                len(rows) * self._row_bytes,
            )
            for lane, rows in enumerate(_split(self._rows, lanes, per_task_row_limit))
        ]


def _read_lane(make_loader: Any, lane: int, lanes: int, rows: int, block_rows: int) -> Iterator[Any]:
    # With batches of one row, lanes of unequal length could not take equal steps.
    with _fetched(make_loader)(max(2, min(rows + 1, block_rows)), rank=lane, world_size=lanes) as loader:
        for table in loader:
            yield pa.table({name: _as_tensors(table[name].chunk(0)[:rows]) for name in table.column_names})
            rows -= len(table)
            if rows <= 0:
                return


def _as_tensors(array: pa.Array) -> Any:
    """Fixed-size lists of numbers as a tensor column, which Ray batches as one array. Others as they are."""
    values, shape = array, [len(array)]
    while pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = values.flatten()
    kind = values.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if len(shape) == 1 or not is_number or values.null_count:
        return array
    return BlockAccessor.batch_to_block({"values": values.to_numpy(zero_copy_only=False).reshape(shape)})["values"]
