import runpy

import pytest
import torch
from support import ROOT


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example, folder = runpy.run_path(ROOT / "examples" / "images.py"), tmp_path_factory.mktemp("media")
    example["generate_images"](folder / "images.parquet", rows=640)
    example["generate_sounds"](folder / "sounds.parquet", rows=128)
    # torch's threads would spin beside the loader's.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield example, folder
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("task", "data", "options"),
    [("classify", "images", {"classes": 3}), ("detect", "images", {}), ("listen", "sounds", {})],
)
def test_each_model_learns(example, task, data, options):
    functions, folder = example
    torch.manual_seed(0)
    losses = functions[task](folder / f"{data}.parquet", epochs=4, **options)
    assert losses[-1] < losses[0] / 2
