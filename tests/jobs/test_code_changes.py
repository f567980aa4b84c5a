"""A job notices every change in the code and values that it can reach, and nothing else."""

import array
import collections
import datetime
import decimal
import enum
import functools
import importlib
import json
import os
import random
import re
import runpy
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from job_support import Squares, column, preprocess
from support import run_python, write

import rowfeed as rf
from rowfeed._jobs.user_code import values
from rowfeed._jobs.user_code.record import UserCode
from rowfeed._jobs.user_code.walk import CodeWalk

FROZEN = Path(__file__).parent / "frozen"
PROJECT = {
    "edited_helper.py": """
import contextlib, functools

LIMIT = 10
UNUSED = "unused"

def clean(text):
    '''Cleans it.'''
    return _strip(text).lower()  # a comment

def _strip(text, chars=" "):
    return text.strip(chars)

@functools.lru_cache
def cached(x):
    return x + 11

@contextlib.contextmanager
def managed():
    yield 12

@functools.singledispatch
def dispatched(x): ...

@dispatched.register(int)
def _(x):
    return 13

def never_called():
    return "never"
""",
    "edited_package/late.py": "from . import later\nVALUE = 14",
    "edited_package/later.py": "VALUE = 15",
    "edited_job.py": """
import argparse, dataclasses, enum, logging, os, pathlib
from random import random
import numpy as np
import edited_helper
from edited_helper import clean

_SUFFIX, __version__ = "16", "24"
WORDS = {"a", "b", ("c", 17), frozenset("xyz")}
DATA = pathlib.Path(__file__).parent / "data"
args = argparse.Namespace(scale=18, worker_id=os.getpid())
log, unseeded, noise = logging.getLogger(str(os.getpid())), np.random.default_rng(), np.random.rand

class Mode(enum.Enum):
    FAST = 19

@dataclasses.dataclass(slots=True)
class Settings:
    rate: float = 0.25
    tags: list = dataclasses.field(default_factory=lambda: [20])

class Base:
    WIDTH = 21

    def _helper(self, index):
        return [clean(word) + _SUFFIX for word in WORDS if word in {"x", "y", "z"}]

    @property
    def area(self):
        return self.WIDTH * 22

    @staticmethod
    def tool():
        return edited_helper.cached(edited_helper.LIMIT), edited_helper.managed, edited_helper.dispatched

class Items(Base):
    def __init__(self, size):
        self._size, self.me, self.marker = size, self, object()

    def __getitem__(self, index):
        from edited_package import late
        log.info("%s", (random(), noise(), unseeded.random(), DATA, __file__, __version__))
        return self._helper(index), Settings(), Mode(index), args.scale, late.VALUE

root = Items(23)
""",
}


def write_project(folder, old="", new=""):
    assert any(old in text for text in PROJECT.values())
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))


def load_project(folder, old="", new=""):
    write_project(folder, old, new)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        try:
            return UserCode({"dataset": importlib.import_module("edited_job").root})
        finally:
            for name in [name for name in sys.modules if name.startswith("edited_")]:
                del sys.modules[name]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return load_project(tmp_path_factory.mktemp("project")).fingerprints


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("lower", "upper", "edited_helper.clean"),
        ('chars=" "', 'chars="-"', "edited_helper._strip"),
        ("10", "0", "edited_helper.LIMIT"),
        ("11", "0", "edited_helper.cached"),
        ("12", "0", "edited_helper.managed"),
        ("13", "0", "edited_helper._"),
        ("14", "0", "the module edited_package.late"),
        ("15", "0", "the module edited_package.later"),
        ("16", "0", "edited_job._SUFFIX"),
        ("17", "0", "edited_job.WORDS"),
        ("18", "0", "edited_job.args.scale"),
        ("19", "0", "edited_job.Mode.FAST"),
        ("0.25", "0.5", "edited_job.Settings.rate"),
        ("20", "0", "edited_job.Settings.<lambda>"),
        ("21", "0", "edited_job.Base.WIDTH"),
        ("22", "0", "edited_job.Base.area"),
        ("23", "0", "dataset._size"),
        ("24", "0", "edited_job.__version__"),
        ('"y", ', "", "edited_job.Base._helper"),
        ('"data"', '"other"', "edited_job.DATA"),
    ],
)
def test_an_edit_is_named(tmp_path, recorded, old, new, name):
    assert load_project(tmp_path, old, new).changes(recorded) == [name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("    '''Cleans it.'''\n", ""),
        ("  # a comment", "\n\n"),
        ("text.strip(chars)", "text.strip(\n    chars,\n)"),
        ('"unused"', "1"),
        ('"never"', "1"),
    ],
)
def test_an_edit_that_cannot_change_the_result_is_none(tmp_path, recorded, old, new):
    assert load_project(tmp_path, old, new).changes(recorded) == []


def test_a_job_is_the_same_in_another_process_and_folder_with_another_hash_seed(tmp_path, recorded):
    write_project(tmp_path)
    script = """
        import json
        from rowfeed._jobs.user_code.record import UserCode
        from edited_job import root
        print(json.dumps(UserCode({"dataset": root}).fingerprints))
    """
    done = run_python(script, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": "7"})
    theirs = json.loads(done.stdout)
    assert {name for name in recorded | theirs if recorded[name] != theirs[name]} == {"DATA"}
    assert recorded["DATA"].split("/")[0] == theirs["DATA"].split("/")[0]


def test_a_path_that_stayed_when_the_script_moved_is_no_change(tmp_path):
    edit = "pathlib.Path(__file__).parent", f"pathlib.Path({str(tmp_path / 'a')!r})"
    assert load_project(tmp_path / "b", *edit).changes(load_project(tmp_path / "a", *edit).fingerprints) == []


@pytest.mark.parametrize("look_up", ["globals()[name]", "getattr(sys.modules[__name__], name)", "eval('LIMIT')"])
def test_a_global_that_is_looked_up_by_name_is_followed(look_up):
    old, new = {}, {}
    for space, limit in ((old, 1), (new, 2)):
        exec(f"import sys\nLIMIT = {limit}\ndef fn(name): return {look_up}", space)
    assert UserCode({"fn": new["fn"]}).changes(UserCode({"fn": old["fn"]}).fingerprints) == ["LIMIT"]


def test_code_that_was_edited_after_it_was_loaded_counts_as_it_runs(tmp_path):
    (path := tmp_path / "a.py").write_text("def fn(x): return x + 1")
    old = runpy.run_path(path)["fn"]
    before = UserCode({"fn": old}).fingerprints
    path.write_text("def fn(x): return x + 22")
    after = UserCode({"fn": runpy.run_path(path)["fn"]}).fingerprints
    assert (UserCode({"fn": old}).changes(before), UserCode({"fn": old}).changes(after)) == ([], ["<run_path>.fn"])


class Plain:
    def __init__(self, value):
        self._value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def kinds_of_value(n):
    """Values that differ for each n, and are built anew for each call."""
    torch = pytest.importorskip("torch")
    circle = [n]
    circle.append(circle)
    torch.manual_seed(n)
    return [
        *(n, float(n), str(n), bytes(n), [n], (n,), {n}, {n: 0}, {0: n}, [[n], 0], circle, range(n), slice(n)),
        *(datetime.date(2024, 1, n), datetime.timedelta(n), decimal.Decimal(n), Path(str(n)), bytearray(n)),
        *(re.compile(str(n)), re.compile("a", 8 * n), re.compile(str(n)).sub, {0: n}.get, array.array("i", [n])),
        *(Plain(n), Slotted(n), Plain({Plain(n)}), types.SimpleNamespace(a=n), types.MappingProxyType({0: n})),
        *(collections.deque([n]), collections.Counter({0: n}), collections.defaultdict(lambda: n)),
        *(collections.namedtuple("Pair", "a")(n), enum.Enum("Mode", {"A": n}).A, random.Random(n)),
        *(np.float32(n), np.zeros((n, 0)), np.eye(3)[:, n], np.ma.masked_equal([1, 2], n), np.dtype(f"i{n}")),
        *(np.array([Plain(n)]), np.random.default_rng(n), np.vectorize(lambda x: n), [np.sin, np.cos][n - 1]),
        *(pa.table({"a": [n]}), pa.array([None, str(n)]), pa.schema({str(n): pa.int8()}), pa.scalar(n)),
        *(pd.DataFrame({"a": [n]}), pd.DataFrame({n: ["a"]}), pd.Series([0], [n]), pd.Timestamp(n)),
        *(torch.full((2,), n, dtype=torch.bfloat16), torch.nn.Linear(2, 2), torch.nn.Dropout(n / 4)),
        *(lambda: n, lambda x=n: x, functools.partial(max, n), functools.partial(max, key=n), Squares(n).__len__),
        *(torch.no_grad()(lambda: n), functools.cache(lambda: n)),
        functools.update_wrapper(functools.partial(max, n), max),
        [*range(50_000), n, *range(50_000)],
        np.concatenate([np.zeros(1_500_001), [n], np.zeros(1_500_000)]),
    ]


def test_values_are_told_apart_by_what_they_hold():
    first, again, other = ([CodeWalk({"fn": value}) for value in kinds_of_value(n)] for n in (1, 1, 2))
    assert [walk.problems for walk in first if walk.problems] == []
    assert [place for place, walk in enumerate(first) if walk.digests != again[place].digests] == []
    assert [place for place, walk in enumerate(first) if walk.digests == other[place].digests] == []


def tagged(batch, value):
    return {"tag": [str(value)] * len(batch["id"])}


def test_the_error_names_the_change_and_both_repairs_work(tmp_path):
    source, out = write(tmp_path / "in.parquet", {"id": range(2)}), tmp_path / "out"
    old, new = (functools.partial(tagged, value=datetime.date(year, 1, 1)) for year in (2024, 2025))
    preprocess(source, out, fn=old)
    with pytest.raises(rf.JobError, match=r"fn\.value changed.*overwrite=True.*allow_changes=True"):
        preprocess(source, out, fn=new)
    for repair, expected in (("allow_changes", "2024-01-01"), ("overwrite", "2025-01-01")):
        preprocess(source, out, fn=new, **{repair: True})
        assert column(out, "tag") == [expected] * 2


def holding(value):
    dataset = Squares(2)
    dataset.extra = value
    return dataset


@pytest.mark.parametrize("value", [threading.Lock(), threading.Event(), sys.__stderr__, lambda: eval("1")])
def test_what_holds_no_data_does_not_keep_work_from_being_reused(tmp_path, value):
    assert [preprocess(holding(value), tmp_path).tasks_run for _ in range(2)] == [2, 0]


def test_what_cannot_be_compared_is_refused_when_work_is_reused_and_the_repairs_work(tmp_path):
    source, out = write(tmp_path / "a.parquet", {"id": [1]}), tmp_path / "out"
    dataset = holding(each for each in ())
    preprocess(dataset, out, num_workers=2)
    with pytest.raises(rf.JobError, match=r"dataset\.extra holds a generator.*depends_on=.*allow_changes=True"):
        preprocess(dataset, out)
    assert preprocess(dataset, out, depends_on=source).tasks_run == 1
    assert preprocess(dataset, out, allow_changes=True).complete


@pytest.mark.parametrize("make", [list, np.array, pa.array])
def test_a_large_value_is_compared_in_full_unless_its_record_has_only_a_sample(monkeypatch, make):
    monkeypatch.setattr(values, "_BUDGET", 1)
    old, new = ({"fn": make([0] * 1_000_001 + [value] + [0] * 1_000_000)} for value in (0, 1))
    assert UserCode(new).changes(UserCode(old).fingerprints) == ["fn"]
    assert UserCode(old).changes({"<version>": "2", **CodeWalk(old, is_thorough=False).digests}) == []


def test_a_run_that_did_nothing_says_so(tmp_path, capsys):
    assert "2 tasks run" in str(preprocess(Squares(2), tmp_path))
    assert "nothing was run" in str(preprocess(Squares(2), tmp_path, progress=True))
    assert "nothing to do, since the job in" in capsys.readouterr().err


def test_a_summary_says_whether_the_job_is_finished(tmp_path):
    summaries = [str(preprocess(Squares(2), tmp_path, worker_id=worker, num_workers=2)) for worker in (0, 1, 0)]
    assert ["finished" in each for each in summaries] == [False, True, True]
    assert summaries[1].startswith("complete: 2 items, 2 rows; the job is finished")


@pytest.fixture
def scale(monkeypatch):
    monkeypatch.syspath_prepend(FROZEN)
    return importlib.import_module("code_job").Scale


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="these fingerprints are of Python 3.11's bytecode")
def test_a_job_with_the_first_fingerprints_goes_on_with_its_own_tasks(tmp_path, scale):
    out = shutil.copytree(FROZEN / "code-1", tmp_path / "out")
    with pytest.raises(rf.JobError, match="fn changed"):
        preprocess(FROZEN / "ids.parquet", out, fn=scale(4))
    with pytest.warns(rf.RowfeedWarning, match="earlier rowfeed"):
        summary = preprocess(FROZEN / "ids.parquet", out, fn=scale(3))
    assert (summary.tasks_skipped, summary.tasks_run, column(out)) == (2, 2, [2, 5, 8, 11])


def test_the_second_fingerprints_stay_as_they_were_frozen(tmp_path, scale):
    out = shutil.copytree(FROZEN / "code-2", tmp_path / "out")
    record = json.loads((out / "_rowfeed_job.json").read_text())["code"]
    assert preprocess(FROZEN / "ids.parquet", out, fn=scale(3)).tasks_run == 0
    # Another version of Python has other bytecode.
    elsewhere = {name: re.sub(".*/", "other/", digest) for name, digest in record.items()}
    assert elsewhere != record
    assert UserCode({"fn": scale(3), "setup": None}).changes(elsewhere) == []
