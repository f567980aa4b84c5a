"""SIMD steps of the page decoder, in LLVM's portable vector types."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from rowfeed._kernels.memory import BYTE, INT32, INT64, instruction, pointer
from rowfeed._kernels.vectors import LANES, constant, typed

MAX_VECTOR_BITS = 28
TAG_BLOCK = 1024
TAG_LANES = 32


def _vector_of(builder: Any, values: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT32(lane))
    return vector


@instruction
def look_up_eight(
    typing: Any, target: Any, source: Any, bit: Any, bits: Any, table: Any, entries: Any, kind: Any
) -> Any:
    """Write `table[index]` for eight packed indices that start at `bit` of address `source`.

    Returns False, and writes nothing, unless all are below `entries`.
    """
    element = ir.IntType(kind.instance_type.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start, first, size, known, limit, _ = args
        # One load holds a pair of indices.
        pairs = [builder.add(first, builder.mul(size, INT64(lane))) for lane in range(0, LANES, 2)]
        places = [typed(builder, builder.add(start, builder.lshr(pair, INT64(3))), INT64) for pair in pairs]
        words = _vector_of(builder, [builder.load(place, align=1) for place in places])
        even = builder.lshr(words, _vector_of(builder, [builder.and_(pair, INT64(7)) for pair in pairs]))
        odd = builder.lshr(even, _vector_of(builder, [size] * len(pairs)))
        lanes = ir.VectorType(INT32, LANES)
        low_halves = ir.Constant(lanes, [lane if lane % 2 == 0 else LANES + lane - 1 for lane in range(LANES)])
        indices = builder.shuffle_vector(builder.bitcast(even, lanes), builder.bitcast(odd, lanes), low_halves)
        mask = builder.trunc(builder.sub(builder.shl(INT64(1), size), INT64(1)), INT32)
        indices = builder.and_(indices, _vector_of(builder, [mask] * LANES))
        beyond = builder.icmp_signed(">=", indices, _vector_of(builder, [builder.trunc(limit, INT32)] * LANES))
        valid = builder.icmp_unsigned("==", builder.bitcast(beyond, ir.IntType(LANES)), ir.IntType(LANES)(0))
        with builder.if_then(valid, likely=True):
            # Plain loads beat the processor's gather instruction.
            for lane in range(LANES):
                index = builder.zext(builder.extract_element(indices, INT32(lane)), INT64)
                at, width = builder.mul(index, INT64(element.width // 8)), INT64(element.width // 8)
                value = builder.load(
                    builder.bitcast(pointer(context, builder, table, known, at, width), element.as_pointer()), align=1
                )
                builder.store(value, builder.gep(typed(builder, to, element), [INT64(lane)]), align=1)
        return valid

    return types.boolean(*[types.int64] * 4, table, types.int64, kind), emit


@instruction
def spread_eight(typing: Any, target: Any, source_end: Any, levels: Any, full: Any, filler: Any, kind: Any) -> Any:
    """Write eight slots: where the level is `full`, the values that end at `source_end`, and elsewhere `filler`.

    Returns where those values start. Eight values are read from there.
    """
    element = ir.IntType(kind.instance_type.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, end, levels_at, wanted, blank, _ = args
        small = ir.VectorType(BYTE, LANES)
        loaded = builder.load(typed(builder, levels_at, small), align=1)
        present = builder.icmp_unsigned("==", loaded, _vector_of(builder, [builder.trunc(wanted, BYTE)] * LANES))
        ones = builder.bitcast(builder.zext(present, small), INT64)
        # Each byte of the product is the sum of the bytes up to it.
        sums = builder.mul(ones, INT64(0x0101_0101_0101_0101))
        start = builder.sub(end, builder.mul(builder.lshr(sums, INT64(56)), INT64(element.width // 8)))
        values = builder.load(typed(builder, start, ir.VectorType(element, LANES)), align=1)
        picks = builder.zext(builder.bitcast(builder.sub(sums, ones), small), values.type)
        picked = [builder.extract_element(values, builder.extract_element(picks, INT32(at))) for at in range(LANES)]
        blanks = _vector_of(builder, [builder.trunc(blank, element)] * LANES)
        result = builder.select(present, _vector_of(builder, picked), blanks)
        builder.store(result, typed(builder, to, values.type), align=1)
        return start

    return types.int64(*[types.int64] * 5, kind), emit


@instruction
def trailing_zeros(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))


@instruction
def tag_block(typing: Any) -> Any:
    """The address of TAG_BLOCK bytes on the caller's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(BYTE, TAG_BLOCK)), INT64)

    return types.int64(), emit


@instruction
def element_sizes(typing: Any, target: Any, source: Any) -> Any:
    """For each of TAG_LANES bytes, the size of a short snappy element that would have it as its tag."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        zero, one, two, three = (constant(BYTE, TAG_LANES, value) for value in range(4))
        tags = builder.load(typed(builder, args[1], zero.type), align=1)
        kinds = builder.and_(tags, three)
        literal, copy = builder.add(builder.lshr(tags, two), two), builder.add(kinds, one)
        sizes = builder.select(builder.icmp_unsigned("==", kinds, zero), literal, copy)
        builder.store(sizes, typed(builder, args[0], zero.type), align=1)

    return types.void(types.int64, types.int64), emit


@instruction
def join_bytes(typing: Any, target: Any, source: Any, stride: Any, kind: Any) -> Any:
    """Write eight values of integer type `kind`, whose bytes lie `stride` apart."""
    element = ir.IntType(kind.instance_type.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = constant(element, LANES, 0)
        for byte in range(element.width // 8):
            place = builder.add(args[1], builder.mul(args[2], INT64(byte)))
            loaded = builder.load(typed(builder, place, ir.VectorType(BYTE, LANES)), align=1)
            shifted = builder.shl(builder.zext(loaded, values.type), constant(element, LANES, 8 * byte))
            values = builder.or_(values, shifted)
        builder.store(values, typed(builder, args[0], values.type), align=1)

    return types.void(*[types.int64] * 3, kind), emit
