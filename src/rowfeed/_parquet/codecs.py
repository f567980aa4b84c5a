"""Hands the core its codecs and its checksum.

Snappy is the core's own. Where a library exports C functions, the core calls those and never takes the GIL. The others
are reached through Python.
"""

import functools
import sys
import zlib

import cramjam

from rowfeed import _core

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNCOMPRESSED, SNAPPY, GZIP, LZO, BROTLI, HADOOP_LZ4, ZSTD, LZ4 = range(8)
NAMES = ("no", "snappy", "gzip", "LZO", "brotli", "Hadoop's lz4", "zstd", "lz4")
DIRECT = (UNCOMPRESSED, SNAPPY, GZIP, ZSTD, LZ4)


@functools.cache
def for_core() -> _core.Codecs:
    extension = getattr(sys.modules[zstd.ZstdDecompressor.__module__], "_zstd", None) or sys.modules.get("_zstd")
    functions = {GZIP: cramjam.gzip.decompress_into, ZSTD: cramjam.zstd.decompress_into, LZ4: _lz4_block_into}
    # A module without a file is a part of the interpreter.
    zstd_library, zlib_library = (getattr(module, "__file__", "") for module in (extension, zlib))
    return _core.Codecs(functions, zlib.crc32, zstd_library, zlib_library)


def _lz4_block_into(source: memoryview, target: memoryview) -> int:
    return int(cramjam.lz4.decompress_block_into(source, target, output_len=len(target)))
