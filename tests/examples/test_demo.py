import re
import runpy
import sys

import pytest
import torch
from support import ROOT


@pytest.fixture
def losses(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *arguments])
        runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\d\.\d+)\n", capsys.readouterr().out)]

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_the_demo_learns_generated_data(losses):
    found = losses()
    assert found == sorted(found, reverse=True)
    assert found[-1] < 0.1


def test_the_demo_learns_taxi_fares(losses, corpus):
    found = losses(f"--data={corpus}/wild/taxi_rapids.parquet", "--target=fare_amount")
    assert found[-1] < min(found[0], 0.25)


def test_the_demo_names_the_columns_that_can_be_targets(losses):
    with pytest.raises(SystemExit, match=r"'price' must be one of .*'x15', 'y'"):
        losses("--target=price")
