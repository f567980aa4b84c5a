"""Copies batches to a device ahead of the step that uses them."""

import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from rowfeed._errors import DataError
from rowfeed._loader.outputs import framework
from rowfeed._loader.shardings import ShapeCheck, row_sharding
from rowfeed._runtime.pages import Bytes
from rowfeed._tables.memory.frames import is_instance

_PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
# For each sparse layout, the methods that return its dense tensors. Those of COO also work before coalescing.
_TENSOR_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(["torch.sparse_csr", "torch.sparse_bsr"], ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(["torch.sparse_csc", "torch.sparse_bsc"], ("ccol_indices", "row_indices", "values")),
}


class Device:
    """Leaves batches where they are. Like its subclasses, it is made on the consumer's thread."""

    allocate: Callable[[int], Bytes] | None = None

    def __init__(self) -> None:
        cuda = sys.modules.get("torch.cuda")
        # The current CUDA device belongs to a thread, and a new thread's is GPU 0.
        self._gpu: int | None = cuda.current_device() if cuda and cuda.is_initialized() else None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's code on a worker thread, with the consumer's CUDA device as the current one."""
        if self._gpu is None:
            return function(*arguments)
        with sys.modules["torch.cuda"].device(self._gpu):
            return function(*arguments)

    def prepare(self, step: Any) -> Any:
        """Make a step ready to be copied, without taking the device's memory. This runs on a worker thread."""
        return step

    def move(self, step: Any) -> Any:
        """Start to copy a prepared step's arrays to the device. This runs on any thread."""
        return step

    def fence(self) -> Callable[[], None]:
        """Return a function that waits until the copies so far no longer read their sources."""
        return lambda: None

    def claim(self, step: Any) -> Any:
        """Return what is handed over for a moved step. This runs on the consumer's thread."""
        return step


def check_device(device: Any, output: str) -> None:
    """Raise if there is no such device. This does not start CUDA: a launcher may have yet to fork, or to pick a GPU."""
    if device is not None:
        find = _jax_device if is_for_jax(device, output) else _torch_device
        find(device)


def open_device(device: Any, output: str, transforms: bool = False) -> Device:
    """Open the device on the consumer's thread, whose current CUDA device "cuda" stands for."""
    if device is None:
        return Device()
    if is_for_jax(device, output):
        return JaxDevice(_jax_device(device), transforms)
    device = _torch_device(device)
    return {"cuda": CudaDevice, "mps": MpsDevice}.get(device.type, TorchDevice)(device)


def is_for_jax(device: Any, output: str | None) -> bool:
    jax = sys.modules.get("jax")
    return output == "jax" or bool(jax and isinstance(device, jax.Device | jax.sharding.Sharding))


def _torch_device(asked: Any) -> Any:
    torch = framework("torch", f"device={asked!r}")
    try:
        device = torch.device("cuda", asked) if type(asked) is int else torch.device(asked)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a torch device such as 'cuda:0', or a JAX device, not {asked!r}.") from None
    if backend := getattr(torch, device.type, None):
        found = backend.device_count() if hasattr(backend, "device_count") else None
        if device.type != "cpu" and found is not None and (device.index or 0) >= found:
            raise ValueError(
                f"device={str(device)!r} was asked for, but torch finds {found} {device.type.upper()} device(s)."
            )
    return device


def _jax_device(asked: Any) -> Any:
    jax = framework("jax", "device=")
    if isinstance(asked, jax.Device | jax.sharding.Sharding):
        return asked
    if not isinstance(asked, str):
        raise TypeError(f"With JAX, device must be a JAX device, a sharding or a name such as 'gpu:0', not {asked!r}.")
    platform, _, number = asked.partition(":")
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise ValueError(f"JAX has no device {asked!r}: {error}") from None
    if number and not (number.isdecimal() and int(number) < len(devices)):
        raise ValueError(f"JAX has no device {asked!r}: it finds {len(devices)} {platform} device(s).")
    return devices[int(number or 0)]


class TorchDevice(Device):
    """Copies with `Tensor.to`."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._torch, self._device = framework("torch", "device="), device

    def prepare(self, step: Any) -> Any:
        return map_leaves(step, self._prepare_leaf)

    def move(self, step: Any) -> Any:
        return map_leaves(step, self._move_leaf)

    def _prepare_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            return self._torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        return leaf

    def _move_leaf(self, leaf: Any) -> Any:
        return leaf.to(self._device) if _moves_itself(leaf) else leaf


class MpsDevice(TorchDevice):
    """Copies on the consumer's thread, since torch's backend for Apple's GPUs is not safe from several threads."""

    def move(self, step: Any) -> Any:
        return step

    def claim(self, step: Any) -> Any:
        return super().move(step)

    def _move_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, self._torch.Tensor) and leaf.dtype in (self._torch.float64, self._torch.complex128):
            raise DataError(
                f"MPS has no float64, but a batch has a tensor of {leaf.dtype} and shape {tuple(leaf.shape)}. "
                "Give dtype='float32' to its Column, Stack, Padded or Ragged, or cast it in the transform."
            )
        return super()._move_leaf(leaf)


class CudaDevice(TorchDevice):
    """Gathers into pinned memory and copies on a side stream, so that copies overlap the step.

    The host waits for a transform's kernels and for each copy. So a pinned buffer is never reused early,
    and whichever stream the step runs on can read the batch without waiting for an event.
    """

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._cuda = cuda = self._torch.cuda
        if device.index is None:
            self._device = self._torch.device("cuda", cuda.current_device())
        self._gpu, self._stream = self._device.index, _copy_stream(self._device.index)
        self.allocate = self._pinned

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return super().run(function, *arguments)
        finally:
            # The transform may have queued copies from its pinned batch, and kernels that make its result.
            self._event_on(self._cuda.current_stream(self._device)).synchronize()

    def prepare(self, step: Any) -> Any:
        # A new thread's device is GPU 0, where any call would make a context for this rank.
        with self._cuda.device(self._device):
            return super().prepare(step)

    def move(self, step: Any) -> Any:
        with self._cuda.device(self._device):
            return super().move(step)

    def fence(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._event_on(self._stream).synchronize
        return wait

    def claim(self, step: Any) -> Any:
        # Without this, torch would give a dropped batch's memory to the next copy while the step's kernels read it.
        stream = self._cuda.current_stream(self._device)
        for array in _arrays_in(step, {}):
            if getattr(array, "is_cuda", False):
                array.record_stream(stream)
        return step

    def _prepare_leaf(self, leaf: Any) -> Any:
        leaf, torch = super()._prepare_leaf(leaf), self._torch
        is_plain = isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided
        if is_plain and not (leaf.is_nested or leaf.is_pinned()):
            # Unlike pin_memory(), this takes expanded tensors.
            return torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        return leaf

    def _move_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, self._torch.Tensor):
            with self._cuda.stream(self._stream):
                return leaf.to(self._device, non_blocking=True)
        if not _moves_itself(leaf):
            return leaf
        # `claim` may not find all of an object's tensors, so they stay off the side stream. The fence covers them.
        moved = leaf.to(self._device)
        self._stream.wait_stream(self._cuda.current_stream(self._device))
        return moved

    def _event_on(self, stream: Any) -> Any:
        with self._cuda.device(self._device):
            # A blocking event sleeps where the default one would spin on a core.
            event = self._cuda.Event(blocking=True)
            event.record(stream)
        return event

    def _pinned(self, size: int) -> Bytes:
        with self._cuda.device(self._device):
            block: Bytes = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True).numpy()
        return block


@functools.cache
def _copy_stream(index: int) -> Any:
    """torch keeps freed memory for the stream that took it, so a new stream for each pass would strand some."""
    return sys.modules["torch.cuda"].Stream(index)


def bytes_by_place(step: Any) -> tuple[int, int]:
    """Return the bytes of a step's arrays that are on the host, and of those that are on a device."""
    on_host = on_device = 0
    for array in _arrays_in(step, {}):
        if isinstance(array, np.ndarray) or getattr(array, "is_cpu", False):
            on_host += array.nbytes
        else:
            on_device += array.nbytes
    return on_host, on_device


def _arrays_in(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield the dense arrays in containers, and in the attributes of objects that are moved with them."""
    if type(value) in _PLAIN_TYPES or id(value) in seen:
        return
    seen[id(value)] = value  # kept, since another object could get its id
    if is_instance(value, "torch.Tensor"):
        yield from dense_tensors(value)
    elif isinstance(value, np.ndarray) or is_instance(value, "jax.Array"):
        yield value
    else:
        members = _members(value)
        if not _PLAIN_TYPES.issuperset(map(type, members)):
            for member in members:
                yield from _arrays_in(member, seen)


def _members(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values() if _moves_itself(value) or type(value) is SimpleNamespace else ()


def dense_tensors(tensor: Any) -> list[Any]:
    """Return the dense tensors that hold a tensor's memory. `record_stream` and `nbytes` take no sparse ones."""
    parts = _TENSOR_PARTS.get(str(tensor.layout))
    return [getattr(tensor, part)() for part in parts] if parts else [tensor]


class JaxDevice(Device):
    """Puts arrays on a JAX device or sharding. With several processes, their batches form global arrays."""

    def __init__(self, device: Any, transforms: bool) -> None:
        super().__init__()
        self._jax, self._device = framework("jax", "device="), device
        self._rows = row_sharding(device)
        self._check = ShapeCheck() if transforms and self._rows and self._rows.world_size > 1 else None

    def move(self, step: Any) -> Any:
        shapes: list[tuple[int, ...]] = []

        def put(leaf: Any) -> Any:
            if isinstance(moved := self._put(leaf), self._jax.Array):
                shapes.append(moved.shape)
            return moved

        # JAX's own walk knows its users' registered classes, but would sort a dict's keys.
        step = map_leaves(step, lambda leaf: self._jax.tree.map(put, leaf))
        if self._check:
            self._check(shapes)
        return step

    def _put(self, leaf: Any) -> Any:
        jax, torch = self._jax, sys.modules.get("torch")
        if torch and isinstance(leaf, torch.Tensor):
            leaf = leaf.numpy(force=True)
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMm":  # JAX has no objects, text or times
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
            narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
            if narrow != leaf.dtype and not np.array_equal(leaf.astype(narrow), leaf):
                raise DataError(f"JAX would change these {leaf.dtype} values to fit {narrow}. Set jax_enable_x64.")
        device, rows = self._device, self._rows
        if rows and rows.world_size > 1 and not leaf.ndim:
            # It describes this process's rows, so it is no replica of the other processes' scalars.
            return jax.device_put(leaf)
        if isinstance(device, jax.sharding.NamedSharding) and len(device.spec) > leaf.ndim:
            # One sharding serves all keys, so a vector or a scalar takes only as much of it as it has axes for.
            spec = jax.sharding.PartitionSpec(*device.spec[: leaf.ndim])
            device = jax.sharding.NamedSharding(device.mesh, spec, memory_kind=device.memory_kind)
        try:
            if not rows:
                return jax.device_put(leaf, device)
            # A process has whole rows, also where the sharding divides another axis among processes.
            shape = (len(leaf) * rows.world_size, *leaf.shape[1:]) if leaf.ndim else ()
            return jax.make_array_from_process_local_data(device, np.asarray(leaf), shape)
        except ValueError as error:
            error.add_note(
                f"rowfeed: the sharding in device= must divide every array of a batch, and one has shape {leaf.shape}. "
                "For a short last batch, use tail='pad' or 'drop'; for Ragged, use Padded."
            )
            raise


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested containers with `function` applied to all that is in them. Only those that change are copied."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Mapping):
        changes = _changes(value, function)
        if not changes:
            return value
        result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        result.update(changes)
        return result
    if isinstance(value, np.ndarray) or _moves_itself(value):
        return function(value)
    if isinstance(value, list | tuple):
        # A column of strings is thousands of items, which this passes over without running Python for each.
        if _PLAIN_TYPES.issuperset(map(type, value)):
            return value
        items = [map_leaves(item, function) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, SimpleNamespace):
        return _with_attributes(value, _changes(vars(value), function))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return _with_attributes(value, _changes(fields, function))
    return function(value)


def _moves_itself(value: Any) -> bool:
    """True for tensors, and such classes as PackedSequence, which knows that part of it must stay on the CPU."""
    return callable(getattr(type(value), "to", None))


def _changes(items: Mapping[Any, Any], function: Callable[[Any], Any]) -> dict[Any, Any]:
    return {key: new for key, old in items.items() if (new := map_leaves(old, function)) is not old}


def _with_attributes(value: Any, changes: Mapping[str, Any]) -> Any:
    result = copy.copy(value) if changes else value
    for name, item in changes.items():
        object.__setattr__(result, name, item)
    return result
