import re
import runpy
import sys

import pytest
import torch
from support import ROOT


@pytest.fixture
def losses(monkeypatch, capsys):
    """The held-out loss of a constant guess, and that after each round."""

    def run(arguments=""):
        monkeypatch.setattr(sys, "argv", ["tabular.py", *arguments.split()])
        monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
        runpy.run_path(str(ROOT / "examples" / "tabular.py"), run_name="__main__")
        printed = capsys.readouterr().out
        in_job, in_request = map(float, re.findall(r"has the score (\S+)", printed))
        assert in_job == pytest.approx(in_request, abs=2e-4)
        return [float(loss) for loss in re.findall(r"held-out loss (\S+)", printed)]

    return run


def test_it_learns_generated_data(losses):
    guess, *_, last = losses()
    assert last < 0.8 * guess


def test_it_learns_real_mortgages(losses, corpus, monkeypatch):
    monkeypatch.chdir(corpus / "wild")
    guess, *_, last = losses(
        "--data mortgage_performance_spark.parquet --target current_loan_delinquency_status --by loan_id "
        "--numbers interest_rate current_actual_upb loan_age --categories servicer mod_flag"
    )
    assert last < guess


def test_it_names_a_missing_column(losses):
    with pytest.raises(SystemExit, match=r"no column 'latte'. Did you mean 'late'"):
        losses("--target latte")
