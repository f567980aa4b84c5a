"""A simple loader of DataFrames, and whole datasets as tensors on the CPU or a GPU."""

from rowfeed._loader.outputs import framework as _framework

_framework("torch", "rowfeed.torch")

from rowfeed.torch._batches import BatchDataLoader, TensorBatchDataset  # noqa: E402
from rowfeed.torch._file_loader import FileDataLoader  # noqa: E402
from rowfeed.torch._tensors import (  # noqa: E402
    batch_dataset_from_parquet,
    load_tensors_from_parquet,
    load_tensors_from_parquet_via_cudf,
    parquet_to_tensor,
)

__all__ = [
    "BatchDataLoader",
    "FileDataLoader",
    "TensorBatchDataset",
    "batch_dataset_from_parquet",
    "load_tensors_from_parquet",
    "load_tensors_from_parquet_via_cudf",
    "parquet_to_tensor",
]
