"""Any exception but a DataError fails these. The core's own fuzzer, in tests/core, also watches its memory."""

from collections import Counter

import pytest
from fuzzing import fuzz_footers, fuzz_pages


@pytest.mark.parametrize(("fuzz", "files", "cases"), [(fuzz_pages, 90, 40), (fuzz_footers, 20, 50)])
def test_mutated_files_give_values_or_a_data_error(tmp_path, fuzz, files, cases):
    outcomes = sum((fuzz(tmp_path, seed, cases) for seed in range(files)), Counter())
    assert min(outcomes["values"], outcomes["DataError"]) > files * cases / 20
