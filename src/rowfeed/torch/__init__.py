"""A simple loader of DataFrames, and whole datasets as tensors on the CPU or a GPU."""

from rowfeed._loader.outputs import framework as _framework

_framework("torch", "rowfeed.torch")

from rowfeed.torch._batches import BatchDataLoader, TensorBatchDataset  # noqa: E402
from rowfeed.torch._file_loader import FileDataLoader  # noqa: E402
from rowfeed.torch._tensors import batch_dataset_from_parquet, parquet_to_tensor  # noqa: E402

__all__ = [
    "BatchDataLoader",
    "FileDataLoader",
    "TensorBatchDataset",
    "batch_dataset_from_parquet",
    "parquet_to_tensor",
]
