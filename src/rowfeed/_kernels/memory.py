"""Unaligned loads, stores and copies for kernels, which Numba does not offer.

Each takes a `base` and a byte offset. A base is a uint8 array, or an address. With
NUMBA_BOUNDSCHECK=1, every access through an array is checked; untrusted bytes only go that way.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Buffers end with this many spare bytes, so that kernels can move whole words at the edge.
SLACK = 64


def instruction(define: Callable[..., Any], prefer_literal: bool = False) -> Callable[..., Any]:
    """Numba's `intrinsic`: `define` maps argument types to a signature and a code generator."""
    defined: Callable[..., Any] = intrinsic(prefer_literal=prefer_literal)(define)
    return defined


def pointer(context: Any, builder: Any, base_type: Any, base: Any, at: Any, size: Any) -> Any:
    """Emit the address of `size` bytes at offset `at`."""
    if not isinstance(base_type, types.Array):
        return builder.inttoptr(builder.add(base, at), BYTE.as_pointer())
    array = context.make_array(base_type)(context, builder, base)
    config: Any = numba.config
    if config.BOUNDSCHECK:
        starts_outside = builder.icmp_unsigned(">", at, array.nitems)
        ends_outside = builder.icmp_unsigned(">", size, builder.sub(array.nitems, at))
        with cgutils.if_unlikely(builder, builder.or_(starts_outside, ends_outside)):
            context.call_conv.return_user_exc(builder, IndexError, ("access is out of bounds",))
    return builder.gep(array.data, [at])


def _typed_pointer(context: Any, builder: Any, base_type: Any, base: Any, at: Any, kind: Any) -> Any:
    start = pointer(context, builder, base_type, base, at, INT64(kind.bitwidth // 8))
    return builder.bitcast(start, context.get_data_type(kind).as_pointer())


def _widest(kind: Any) -> Any:
    return types.float64 if isinstance(kind, types.Float) else types.int64


@instruction
def byte_width(typing: Any, kind: Any) -> Any:
    """The size of NumPy type `kind`, as a constant."""
    return types.int64(kind), lambda *_: INT64(kind.instance_type.bitwidth // 8)


@instruction
def load(typing: Any, base: Any, at: Any, kind: Any) -> Any:
    """The number of NumPy type `kind` at `at`, as int64 or float64."""
    stored = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_typed_pointer(context, builder, base, args[0], args[1], stored), align=1)
        return context.cast(builder, value, stored, _widest(stored))

    return _widest(stored)(base, types.int64, kind), emit


@instruction
def store(typing: Any, base: Any, at: Any, kind: Any, value: Any) -> Any:
    stored = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrowed = context.cast(builder, args[3], _widest(stored), stored)
        builder.store(narrowed, _typed_pointer(context, builder, base, args[0], args[1], stored), align=1)

    return types.void(base, types.int64, kind, _widest(stored)), emit


@instruction
def move(typing: Any, target: Any, out: Any, source: Any, at: Any, size: Any) -> Any:
    """memmove. With a constant size it becomes plain loads and stores."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = pointer(context, builder, target, args[0], args[1], args[4])
        start = pointer(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memmove(builder, to, start, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), emit


@instruction
def set_bytes(typing: Any, target: Any, out: Any, size: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = pointer(context, builder, target, args[0], args[1], args[2])
        cgutils.memset(builder, to, args[2], builder.trunc(args[3], BYTE))

    return types.void(target, types.int64, types.int64, types.int64), emit


@instruction
def address(typing: Any, base: Any, at: Any, size: Any) -> Any:
    """The address of `size` bytes, to hand to a C function."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(pointer(context, builder, base, *args), INT64)

    return types.int64(base, types.int64, types.int64), emit


@instruction
def view(typing: Any, start: Any, size: Any) -> Any:
    """The uint8 array at an address."""
    result = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(result)(context, builder)
        data = builder.inttoptr(args[0], BYTE.as_pointer())
        populate_array(array, data, shape=[args[1]], strides=[INT64(1)], itemsize=INT64(1), meminfo=None)
        return array._getvalue()

    return result(types.int64, types.int64), emit


@instruction
def call(typing: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Call the C function at an address. Passing addresses as data keeps kernels cacheable."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = builder.inttoptr(args[0], ir.FunctionType(INT64, [INT64] * 4).as_pointer())
        return builder.call(callee, args[1:])

    return types.int64(*[types.int64] * 5), emit


@instruction
def call_with_float(typing: Any, function: Any, value: Any) -> Any:
    """Call a C function that takes one double."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = builder.inttoptr(args[0], ir.FunctionType(INT64, [ir.DoubleType()]).as_pointer())
        return builder.call(callee, args[1:])

    return types.int64(types.int64, types.float64), emit


@instruction
def fetch_and_add(typing: Any, counter: Any, amount: Any) -> Any:
    """Add to the int64 at an address atomically, and return its value from before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], INT64.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@instruction
def prefetch(typing: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT32, INT32, INT32])
        hint = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for_reading, keep_near, is_data = INT32(0), INT32(3), INT32(1)
        builder.call(hint, [builder.inttoptr(args[0], BYTE.as_pointer()), for_reading, keep_near, is_data])

    return types.void(types.int64), emit


@instruction
def choose(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional that stays a conditional move, for a condition that cannot be predicted."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit
