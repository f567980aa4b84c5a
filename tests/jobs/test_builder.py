"""`builder:` in an options file."""

import sys

import pytest
from job_support import column

from rowfeed._cli.main import main

MODULE = """
def build_dataset(options):
    assert options.pop("type") == "Range" and options.pop("name") == "Faust"
    return list(range(options.pop("sizes").pop(), **options))
"""
OPTIONS = """
builder: research.data:build_dataset
datasets:
  train: &train {name: Faust, type: Range, sizes: [3], output: train}
  test: {<<: *train, output: test}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "research").mkdir()
    (tmp_path / "research/data.py").write_text(MODULE)

    def run(text):
        (tmp_path / "options.yaml").write_text(text)
        return main(["preprocess", "--opt", "options.yaml", "--processes=0", "--quiet"])

    yield run
    for name in ("research", "research.data"):
        sys.modules.pop(name, None)


def test_the_builder_gets_its_own_copy_of_each_mapping(tmp_path, command):
    assert command(OPTIONS) == 0
    assert column(tmp_path / "train", "item") == column(tmp_path / "test", "item") == [0, 1, 2]


def test_a_misspelt_builder_is_named(command, capsys):
    assert command(OPTIONS.replace(":build_dataset", ":build_datset")) == 1
    assert "Did you mean 'build_dataset'" in capsys.readouterr().err
