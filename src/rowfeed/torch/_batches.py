"""Batches from tensors that hold a whole dataset."""

import copy
import operator
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from rowfeed._errors import warn
from rowfeed._loader.devices import map_leaves
from rowfeed._runtime.arguments import flag, whole_number

_RUN_BYTES, _RUN_BATCHES = 1 << 20, 64


class TensorBatchDataset:
    """Tensors with equally many rows, as a sequence of batches. `dataset[i]` is a list of slices.

    Args:
        tensors: A list of tensors, or one tensor.
        batch_size: Rows per batch. The last may have fewer.
        pin_memory: Move CPU tensors to pinned memory, for faster copies to a GPU.
    """

    def __init__(self, tensors: Iterable[Any], batch_size: int = 1, pin_memory: bool = False) -> None:
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        for tensor in self.tensors:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"tensors must hold torch tensors, not a {type(tensor).__name__}.")
        shapes = [tuple(tensor.shape) for tensor in self.tensors]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"tensors must be one or more with the same number of rows, but have the shapes {shapes}.")
        self.num_samples: int = shapes[0][0]
        if _can_pin(pin_memory):
            self.tensors = list(map(_pinned, self.tensors))
        # Once shuffled: the order of the rows, on each device that holds a tensor.
        self._orders: dict[Any, Any] = {}

    def __len__(self) -> int:
        return -(-self.num_samples // self.batch_size)

    def __getitem__(self, index: int) -> list[Any]:
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"There is no batch {index}: the dataset has {count}.")
        start = operator.index(index) % count * self.batch_size
        rows = slice(start, start + self.batch_size)
        if not self._orders:
            return [tensor[rows] for tensor in self.tensors]
        chosen = {device: order[rows] for device, order in self._orders.items()}
        return [tensor.index_select(0, chosen[tensor.device]) for tensor in self.tensors]

    def shuffle(self) -> None:
        """Draw a new order of the rows from torch's generator. The tensors are neither changed nor copied."""
        dtype = torch.int32 if self.num_samples < 1 << 31 else torch.int64
        order = torch.randperm(self.num_samples, dtype=dtype, device=self.tensors[0].device)
        self._orders = {tensor.device: order.to(tensor.device) for tensor in self.tensors}


class BatchDataLoader:
    """Iterates over a dataset whose items are whole batches.

    Args:
        dataset: A `TensorBatchDataset`, or anything with its `len`, indexing and `shuffle`.
        shuffle: Shuffle the rows anew in each pass.
        pin_memory: Give CPU tensors in pinned memory.
        drop_last: Leave out a last batch that is short.
    """

    def __init__(self, dataset: Any, shuffle: bool = False, pin_memory: bool = False, drop_last: bool = False) -> None:
        self.shuffle, self.drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        needed = ["__len__", "__getitem__", *["shuffle"] * self.shuffle]
        needed += ["num_samples", "batch_size"] * self.drop_last
        if missing := [name for name in needed if not hasattr(dataset, name)]:
            raise TypeError(
                f"dataset must be like a TensorBatchDataset, but {type(dataset).__name__} has no {missing[0]}."
            )
        self.dataset, self.pin_memory = dataset, _can_pin(pin_memory)

    def __len__(self) -> int:
        return int(self.dataset.num_samples // self.dataset.batch_size) if self.drop_last else len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        # The copy shares the tensors, and keeps this pass's order from any other pass.
        dataset = copy.copy(self.dataset) if isinstance(self.dataset, TensorBatchDataset) else self.dataset
        if self.shuffle:
            dataset.shuffle()
        if type(dataset) is TensorBatchDataset:
            yield from islice(self._in_runs(dataset), len(self))
        else:
            yield from (self._item(dataset, index) for index in range(len(self)))

    def _in_runs(self, dataset: TensorBatchDataset) -> Iterator[list[Any]]:
        """Small batches are gathered together and then cut apart, since each call to torch has a fixed cost."""
        size, row_bytes = dataset.batch_size, sum(tensor[:1].nbytes for tensor in dataset.tensors)
        dataset.batch_size *= max(1, min(_RUN_BYTES // max(size * row_bytes, 1), _RUN_BATCHES))
        for index in range(len(dataset)):
            # Unlike `split`, this lets a batch be changed in place under autograd.
            yield from map(list, zip(*(run.unsafe_split(size) for run in self._item(dataset, index)), strict=True))

    def _item(self, dataset: Any, index: int) -> Any:
        return map_leaves(dataset[index], _pinned) if self.pin_memory else dataset[index]


def _can_pin(pin_memory: bool) -> bool:
    if flag("pin_memory", pin_memory) and not torch.cuda.is_available():
        warn("pin_memory=True has no effect, since torch finds no CUDA GPU.")
        return False
    return bool(pin_memory)


def _pinned(value: Any) -> Any:
    return value.pin_memory() if isinstance(value, torch.Tensor) and value.device.type == "cpu" else value
