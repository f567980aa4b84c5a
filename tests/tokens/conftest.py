import pytest
from token_support import write_lists, write_megatron


@pytest.fixture(params=["megatron", "parquet"])
def store(request, tmp_path):
    """Writes documents in each format in turn."""
    if request.param == "megatron":
        return lambda documents, name="tokens": write_megatron(tmp_path / name, documents)
    return lambda documents, name="tokens": write_lists(tmp_path / f"{name}.parquet", documents, row_group_size=16)
