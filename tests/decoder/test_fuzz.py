"""Any other exception fails these, and with bounds checks on, so does any access outside a buffer."""

from collections import Counter

import numba
import numpy as np
import pytest
from fuzzing import fuzz_footers, fuzz_pages

from rowfeed._kernels.rows import copy_lists


@pytest.mark.parametrize(("fuzz", "files", "cases"), [(fuzz_pages, 80, 50), (fuzz_footers, 20, 50)])
def test_mutated_files_give_values_or_a_data_error(tmp_path, fuzz, files, cases):
    outcomes = sum((fuzz(tmp_path, seed, cases) for seed in range(files)), Counter())
    assert min(outcomes["values"], outcomes["DataError"]) > files * cases / 20


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="NUMBA_BOUNDSCHECK is not set")
def test_bounds_checks_cover_raw_memory_access():
    target, source = np.zeros(100, np.uint8), np.zeros(10, np.uint8)
    with pytest.raises(IndexError):
        copy_lists(target, 0, 24, -1, source, np.array([[0, 11, -1]]), 1)
