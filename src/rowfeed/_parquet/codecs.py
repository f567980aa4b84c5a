"""Decompression and checksums, as C functions that kernels call.

Where a library exports a fitting function, kernels call it directly and never take the GIL. The
others are reached through a Python callback.
"""

import ctypes
import functools
import sys
import threading
import zlib
from collections.abc import Callable
from typing import Any

import cramjam

from rowfeed._kernels import snappy
from rowfeed._kernels.compiler import routine

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNCOMPRESSED, SNAPPY, GZIP, LZO, BROTLI, HADOOP_LZ4, ZSTD, LZ4 = range(8)
NAMES = ("no", "snappy", "gzip", "LZO", "brotli", "Hadoop's lz4", "zstd", "lz4")
DIRECT = (UNCOMPRESSED, SNAPPY, GZIP, ZSTD, LZ4)

_FourIntegers = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)
_failure = threading.local()
# Kernels hold only addresses, so the functions are kept alive here.
_alive: list[Any] = []


def callback(function: Callable[[int, int, int, int], int]) -> int:
    """The address of a C function that calls `function`. It returns -1 if that raises."""

    def guarded(a: int, b: int, c: int, d: int) -> int:
        try:
            return function(a, b, c, d)
        except BaseException as error:
            _failure.error = error
            return -1

    return _address(_FourIntegers(guarded))


def take_callback_error() -> BaseException | None:
    """What a callback raised last on this thread. An exception cannot pass through a kernel."""
    error: BaseException | None = _failure.__dict__.pop("error", None)
    return error


def exported(library: str | None, name: str) -> int | None:
    """The address of a function in a shared library, or with None in this process."""
    try:
        return _address(getattr(ctypes.CDLL(library), name))
    except (OSError, AttributeError, TypeError):
        return None


def bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * (1 << 31)).from_address(address)).cast("B")[:size]


@functools.cache
def crc32() -> int:
    own = exported(getattr(zlib, "__file__", None), "crc32")
    return own or callback(lambda start, address, size, _: zlib.crc32(bytes_at(address, size), start))


@functools.cache
def decompressors(codec: int) -> tuple[int, int]:
    """Functions of (target, its size, source, its size) that return the bytes produced.

    The first takes a whole page. The second takes the front of one, whose size is negated, and gives what it can.
    """
    if codec == SNAPPY:
        _alive.append(compiled := routine(snappy.decompress))
        return compiled.address, compiled.address
    if codec == ZSTD:
        extension = sys.modules[zstd.ZstdDecompressor.__module__]
        library = getattr(getattr(extension, "_zstd", None) or sys.modules.get("_zstd"), "__file__", None)
        whole = exported(library, "ZSTD_decompress") or _into(cramjam.zstd.decompress_into)
        return whole, _streamed(zstd.ZstdDecompressor)
    if codec == GZIP:
        return _into(cramjam.gzip.decompress_into), _streamed(lambda: zlib.decompressobj(wbits=31))
    if codec == LZ4:
        return _into(_lz4_block_into), callback(lambda *_: 0)
    return 0, 0


def _lz4_block_into(source: memoryview, target: memoryview) -> int:
    return int(cramjam.lz4.decompress_block_into(source, target, output_len=len(target)))


def _into(decompress: Callable[[Any, Any], int]) -> int:
    return callback(lambda target, size, source, end: decompress(bytes_at(source, end), bytes_at(target, size)))


def _streamed(new_decompressor: Callable[[], Any]) -> int:
    def front(target: int, size: int, source: int, end: int) -> int:
        produced = new_decompressor().decompress(bytes_at(source, -end), max(size, 1))[:size]
        bytes_at(target, len(produced))[:] = produced
        return len(produced)

    return callback(front)


def _address(function: Any) -> int:
    _alive.append(function)
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
