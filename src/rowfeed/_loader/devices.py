"""Copies batches to a device ahead of the step that uses them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from rowfeed._errors import DataError
from rowfeed._loader.outputs import framework
from rowfeed._runtime.buffers import Bytes, reserve


class Device:
    """Leaves batches where they are."""

    allocate: Callable[[int], Bytes] = staticmethod(reserve)
    # Called on the consumer's thread as a step is handed over, if set.
    hand_over: Callable[[Any], None] | None = None

    def move(self, step: Any) -> Any:
        """On a worker."""
        return step


def is_jax_device(device: Any) -> bool:
    return type(device).__module__.partition(".")[0] in ("jax", "jaxlib")


def open_device(device: Any, output: str) -> Device:
    """Call it on the consumer's thread, whose current CUDA device "cuda" stands for."""
    if device is None:
        return Device()
    if is_jax_device(device) or output == "jax":
        return JaxDevice(device)
    torch = framework("torch", f"device={device!r}")
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a torch device such as 'cuda:0', or a JAX device, not {device!r}.") from None
    if device.type != "cuda":
        return TorchDevice(device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={str(device)!r} was asked for, but torch finds {torch.cuda.device_count()} CUDA device(s)."
        )
    return CudaDevice(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))


class TorchDevice(Device):
    def __init__(self, device: Any) -> None:
        self._torch, self._device = framework("torch", "device="), device

    def move(self, step: Any) -> Any:
        return map_leaves(step, lambda leaf: self._with_tensor(leaf, lambda tensor: tensor.to(self._device)))

    def _with_tensor(self, leaf: Any, function: Callable[[Any], Any]) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = self._torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        return function(leaf) if isinstance(leaf, self._torch.Tensor) else leaf


class CudaDevice(TorchDevice):
    """Gathers into pinned memory and copies on a side stream, so that copies overlap the step."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._stream = self._torch.cuda.Stream(device)
        self.allocate, self.hand_over = self._pinned, self._claim

    def move(self, step: Any) -> Any:
        cuda = self._torch.cuda
        with cuda.device(self._device), cuda.stream(self._stream):
            moved = map_leaves(step, lambda leaf: self._with_tensor(leaf, self._copy))
            copied = cuda.Event(blocking=True)
            copied.record()
        # `step` keeps its pinned buffers from reuse until the copy has ended. After that, any
        # stream may read the result.
        copied.synchronize()
        return moved

    def _copy(self, tensor: Any) -> Any:
        if tensor.device.type == "cpu" and not tensor.is_pinned():
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _pinned(self, size: int) -> Bytes:
        with self._torch.cuda.device(self._device):
            block: Bytes = self._torch.empty(size, dtype=self._torch.uint8, pin_memory=True).numpy()
        return block

    def _claim(self, step: Any) -> None:
        # Without this, torch would reuse the memory for the side stream while the step still reads it.
        stream = self._torch.cuda.current_stream(self._device)

        def record(leaf: Any) -> Any:
            if isinstance(leaf, self._torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(stream)
            return leaf

        map_leaves(step, record)


class JaxDevice(Device):
    def __init__(self, device: Any) -> None:
        self._jax = jax = framework("jax", "device=")
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            try:
                device = jax.local_devices(backend=platform)[int(number or 0)]
            except (RuntimeError, IndexError, ValueError) as error:
                raise ValueError(f"JAX has no device {device!r}: {error}") from None
        if not isinstance(device, jax.Device | jax.sharding.Sharding):
            raise TypeError(
                f"With JAX, device must be a JAX device, a sharding or a name such as 'gpu:0', not {device!r}."
            )
        self._device = device

    def move(self, step: Any) -> Any:
        return map_leaves(step, self._put)

    def _put(self, leaf: Any) -> Any:
        jax = self._jax
        if not isinstance(leaf, np.ndarray | jax.Array) or leaf.dtype.kind in "OSU":
            return leaf
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if narrow != leaf.dtype and narrow.kind in "iu" and not np.array_equal(leaf.astype(narrow), leaf):
            raise DataError(f"JAX would change these {leaf.dtype} values to fit {narrow}. Set jax_enable_x64.")
        try:
            if getattr(self._device, "is_fully_addressable", True):
                return jax.device_put(leaf, self._device)
            return jax.make_array_from_process_local_data(self._device, np.asarray(leaf))
        except ValueError as error:
            error.add_note(
                "rowfeed: a sharding must divide every batch. For a short last one, use tail='pad' or 'drop'."
            )
            raise


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `function` applied to all that is in them."""
    if isinstance(value, Mapping):
        mapped = {key: map_leaves(item, function) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return mapped
        result = copy.copy(value)
        result.update(mapped)
        return result
    if isinstance(value, list | tuple):
        items = [item if type(item) in (str, bytes) else map_leaves(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_leaves(getattr(value, field.name), function))
        return instance
    return function(value)
