import runpy

from support import ROOT


def test_the_example_learns_the_same_with_and_without_processes(tmp_path, capsys):
    example = runpy.run_path(ROOT / "examples" / "images.py")
    example["generate"](tmp_path / "shapes.parquet", rows=640)
    losses = []
    for processes in (2, 0):
        example["train"](tmp_path / "shapes.parquet", classes=3, processes=processes, epochs=4)
        losses.append([float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()])
    assert losses[0] == losses[1]
    assert losses[0][-1] < losses[0][0] / 2
