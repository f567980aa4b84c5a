"""Any other exception fails these, and with bounds checks on, so does any access outside a buffer."""

from collections import Counter

import numba
import pytest
from fuzzing import fuzz_footers, fuzz_pages

from rowfeed._kernels.compiler import routine
from rowfeed._kernels.memory import move, view
from rowfeed._parquet import codecs
from rowfeed._parquet.leaves import DirectLeaves


@pytest.mark.parametrize(("fuzz", "files", "cases"), [(fuzz_pages, 90, 40), (fuzz_footers, 20, 50)])
def test_mutated_files_give_values_or_a_data_error(tmp_path, fuzz, files, cases):
    outcomes = sum((fuzz(tmp_path, seed, cases) for seed in range(files)), Counter())
    assert min(outcomes["values"], outcomes["DataError"]) > files * cases / 20


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="NUMBA_BOUNDSCHECK is not set")
@pytest.mark.parametrize("planted", ["in a kernel", "in a C function"])
def test_a_planted_fault_fails_the_fuzzer(tmp_path, monkeypatch, planted):
    if planted == "in a kernel":
        # A chunk's codec is then looked for beyond the table.
        original = DirectLeaves.codecs
        monkeypatch.setattr(DirectLeaves, "codecs", lambda leaves: original(leaves)[:0])
    else:
        faulty = routine(copies_too_much)
        monkeypatch.setattr(codecs, "decompressors", lambda codec: (faulty.address, faulty.address))
    with pytest.raises(IndexError):
        fuzz_pages(tmp_path, 0, 5, compression="snappy")


def copies_too_much(target, size, source, end):
    move(view(target, size), 0, view(source, end), 0, size + 1)
    return size
