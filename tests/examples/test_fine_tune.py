import re
import runpy
import sys

import pytest
from support import ROOT
from tokenizer_support import SMOLLM, cached_folder


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_held_out_loss_falls_and_a_second_run_resumes(tmp_path, capsys, monkeypatch):
    pytest.importorskip("trl")
    cached_folder(SMOLLM)
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "--output", str(tmp_path)])
    main = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))["main"]
    runs = []
    for _ in range(2):
        main()
        runs.append(capsys.readouterr().out)
    (before, after), again = (re.search(r"held-out loss: (\S+) before, (\S+) after", run).groups() for run in runs)
    assert float(after) < float(before) / 2
    assert (tmp_path / "model" / "model.safetensors").exists()
    assert again == (before, after)
    assert runs[1].count("'eval_loss'") < runs[0].count("'eval_loss'"), "The second run trained again."
