"""SIMD steps, written in LLVM's portable vector types. Numba's vectorizer does poorly on the short
rows and the transposes that make up most of a tabular batch."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import INT32, INT64, instruction, move

LANES = 8
LINE = 64


def typed(builder: Any, place: Any, vector: Any) -> Any:
    return builder.inttoptr(place, vector.as_pointer())


def constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [element(value)] * lanes)


def _store_non_temporal(builder: Any, values: Any, place: Any, alignment: int) -> None:
    # Such stores are weakly ordered, but other threads look only after a lock, which orders them.
    stored = builder.store(values, typed(builder, place, values.type), align=alignment)
    stored.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))


@instruction
def stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy to an aligned cache line without reading it first, which beyond the caches is up to three
    times as fast, and leaves the caches to the trainer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = builder.load(typed(builder, args[1], ir.VectorType(INT64, LINE // 8)), align=1)
        _store_non_temporal(builder, values, args[0], LINE)

    return types.void(types.int64, types.int64), emit


@instruction
def stream_word(typing: Any, target: Any, word: Any) -> Any:
    """Like `stream_line`, with eight copies of an int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = constant(INT64, LINE // 8, 0)
        for lane in range(LINE // 8):
            values = builder.insert_element(values, args[1], INT32(lane))
        _store_non_temporal(builder, values, args[0], LINE)

    return types.void(types.int64, types.int64), emit


@helper
def stream(target: int, source: int, size: int) -> None:
    """Copy between addresses with non-temporal stores."""
    head = min(-target % LINE, size)
    body = size - (size - head) % LINE
    move(target, 0, source, 0, head)
    for at in range(head, body, LINE):
        stream_line(target + at, source + at)
    move(target, body, source, body, size - body)


@instruction
def transpose_tile(typing: Any, target: Any, target_stride: Any, source: Any, source_stride: Any, kind: Any) -> Any:
    """Transpose 8 by 8 values of integer type `kind`, between two addresses."""
    vector = ir.VectorType(ir.IntType(kind.instance_type.bitwidth), LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(start: Any, stride: Any, index: int) -> Any:
            return typed(builder, builder.add(start, builder.mul(stride, INT64(index))), vector)

        lines = [builder.load(line(args[2], args[3], index), align=1) for index in range(LANES)]
        # Swap the off-diagonal squares of side 1, then 2, then 4.
        for side in (1, 2, 4):
            upper = [lane + LANES - side if lane & side else lane for lane in range(LANES)]
            lower = [lane + LANES if lane & side else lane + side for lane in range(LANES)]
            for index in (index for index in range(LANES) if not index & side):
                pair = lines[index], lines[index + side]
                lines[index], lines[index + side] = (
                    builder.shuffle_vector(*pair, ir.Constant(ir.VectorType(INT32, LANES), picks))
                    for picks in (upper, lower)
                )
        for index, values in enumerate(lines):
            builder.store(values, line(args[0], args[1], index), align=1)

    return types.void(*[types.int64] * 4, kind), emit


def _converter(lanes: int, streaming: bool = False) -> Any:
    def define(typing: Any, target: Any, source: Any, source_kind: Any, target_kind: Any) -> Any:
        old, new = source_kind.literal_value, target_kind.literal_value

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = builder.load(typed(builder, args[1], ir.VectorType(_element(old), lanes)), align=1)
            values, changed = _convert(builder, values, old, new)
            if streaming:
                _store_non_temporal(builder, values, args[0], min(lanes * int(new[1]), LINE))
            else:
                builder.store(values, typed(builder, args[0], values.type), align=1)
            if changed is None:
                return INT64(0)
            return builder.zext(builder.bitcast(changed, ir.IntType(lanes)), INT64)

        return types.int64(types.int64, types.int64, source_kind, target_kind), emit

    return instruction(define, prefer_literal=True)


def _element(code: str) -> Any:
    return {"f4": ir.FloatType(), "f8": ir.DoubleType()}.get(code) or ir.IntType(8 * int(code[1]))


def _widen_halves(builder: Any, halves: Any) -> Any:
    """float16 bits to float32, by arithmetic: not every processor has an instruction for it."""
    lanes = halves.type.count
    words, floats = ir.VectorType(INT32, lanes), ir.VectorType(ir.FloatType(), lanes)
    bits = builder.zext(halves, words)
    magnitude = builder.shl(builder.and_(bits, constant(INT32, lanes, 0x7FFF)), constant(INT32, lanes, 13))
    normal = builder.add(magnitude, constant(INT32, lanes, 112 << 23))
    special = builder.or_(magnitude, constant(INT32, lanes, 0x7F80_0000))
    fraction = builder.sitofp(builder.and_(bits, constant(INT32, lanes, 0x3FF)), floats)
    tiny = builder.bitcast(builder.fmul(fraction, constant(ir.FloatType(), lanes, 2.0**-24)), words)
    result = builder.select(
        builder.icmp_unsigned(">=", magnitude, constant(INT32, lanes, 0x7C00 << 13)), special, normal
    )
    result = builder.select(builder.icmp_unsigned("<", magnitude, constant(INT32, lanes, 0x400 << 13)), tiny, result)
    sign = builder.shl(builder.and_(bits, constant(INT32, lanes, 0x8000)), constant(INT32, lanes, 16))
    return builder.bitcast(builder.or_(result, sign), floats)


def _resize(builder: Any, values: Any, wanted: Any, signed: bool) -> Any:
    if values.type == wanted:
        return values
    if values.type.element.width > wanted.element.width:
        return builder.trunc(values, wanted)
    return builder.sext(values, wanted) if signed else builder.zext(values, wanted)


def _limits(code: str) -> tuple[int, int]:
    bits = 1 if code[0] == "b" else 8 * int(code[1])
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if code[0] == "i" else (0, (1 << bits) - 1)


def _convert(builder: Any, values: Any, old: str, new: str) -> tuple[Any, Any]:
    """Returns the values as type `new`, and which of them that changes, if it can change any."""
    lanes = values.type.count
    if old == new:
        return values, None
    if old == "f2":
        return _convert(builder, _widen_halves(builder, values), "f4", new)
    wanted, element = ir.VectorType(_element(new), lanes), values.type.element
    if new[0] == "f":
        floating = builder.fpext if old < new else builder.fptrunc
        step = {"f": floating, "i": builder.sitofp}.get(old[0], builder.uitofp)
        return step(values, wanted), None
    low, high = _limits(new)
    if old[0] == "f":
        shape = ir.FunctionType(values.type, [values.type])
        truncate = cgutils.get_or_insert_function(builder.module, shape, f"llvm.trunc.v{lanes}f{8 * int(old[1])}")
        fits = builder.and_(
            builder.fcmp_ordered(">=", values, constant(element, lanes, float(low))),
            builder.fcmp_ordered("<", values, constant(element, lanes, float(high + 1))),
        )
        fits = builder.and_(fits, builder.fcmp_ordered("==", values, builder.call(truncate, [values])))
        safe = builder.select(fits, values, constant(element, lanes, 0.0))
        return (builder.fptosi if new[0] == "i" else builder.fptoui)(safe, wanted), builder.not_(fits)
    signed = old[0] == "i"
    compare = builder.icmp_signed if signed else builder.icmp_unsigned
    least, most = _limits(old)
    below = compare("<", values, constant(element, lanes, max(low, least)))
    above = compare(">", values, constant(element, lanes, min(high, most)))
    return _resize(builder, values, wanted, signed), builder.or_(below, above)


# All take (target address, source address, source type, target type), the types as constants such
# as "i4", and return a bit for each value that the conversion changed.
convert_one, convert_four, convert_eight = _converter(1), _converter(4), _converter(LANES)
# The target must be aligned to sixteen values or to a cache line.
stream_sixteen = _converter(16, streaming=True)
