"""Reads the sizes in a page header, for pages that PyArrow decodes."""

from rowfeed._kernels.compiler import brief_kernel
from rowfeed._kernels.tables import Array
from rowfeed._kernels.thrift import read_struct

FIELDS = 9
DATA_V1, INDEX, DICTIONARY, DATA_V2 = range(4)


@brief_kernel
def page_sizes(data: Array, found: Array) -> tuple[int, int, int, int, int, int]:
    """Return the header's length, and the page's kind, stored size, raw size, number of values and encoding.

    The length lies beyond `data` if the header is damaged or goes on after it.
    """
    length = read_struct(data, 0, len(data), found)
    kind, raw_size, size = found[1], found[2], found[3]
    read_struct(data, found[5 if kind == DATA_V1 else 7 if kind == DICTIONARY else 8], len(data), found)
    return length, kind, size, raw_size, found[1], found[4 if kind == DATA_V2 else 2]
