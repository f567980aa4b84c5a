"""`rowfeed preprocess`, and the options file that it reads."""

import subprocess
import sys

import pytest
from job_support import column, take_log

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs.preprocess import registry
from rowfeed._jobs.preprocess.options_file import read_options_file

MODULE = """
import pathlib
import rowfeed
from job_support import Squares

@rowfeed.register_dataset
class Shapes(Squares):
    def __init__(self, size, data_root="."):
        super().__init__(size, pathlib.Path(data_root))

@rowfeed.register_dataset("Named")
def named(name):
    return [name]

class OnDevice(list):
    def __init__(self):
        self += "ab"

    def setup(self, device):
        self[:] = [device] * 2

def broken():
    raise KeyError("no such split")
"""
OPTIONS = """
imports: [my_datasets]
datasets:
  train_dataset: {name: Faust, type: Shapes, size: 10}
  test_dataset: {type: "job_support:Squares", size: 3, output: out/test}
  named: {type: Named, name: Scape, output: out/named}
  batch_size: 1
networks: {encoder: !CustomTag {}}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command on this text, as a file in a folder that is not the current one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(registry, "_registered", {})
    (tmp_path / "config").mkdir()
    (tmp_path / "config/my_datasets.py").write_text(MODULE)

    def run(text, *flags):
        (tmp_path / "config/options.yaml").write_text(text)
        status = main(["preprocess", "--opt", "config/options.yaml", "--processes=0", "--quiet", *flags])
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("my_datasets", None)


def test_workers_share_every_dataset_and_only_the_first_prints_settings(tmp_path, command):
    status, out, _ = command(OPTIONS, "--worker_id", "0", "--num_workers", "3")
    assert (status, take_log(tmp_path)) == (0, [0, 1, 2, 3])
    assert "train_dataset: 10 items\n  name: Faust\n  type: Shapes\n  size: 10\n" in out
    for worker, items in [("2", [7, 8, 9]), ("1", [4, 5, 6])]:
        status, out, _ = command(OPTIONS, "--worker-id", worker, "--num-workers", "3")
        assert (status, take_log(tmp_path)) == (0, items)
        assert "Faust" not in out
    assert column(tmp_path / "out/test") == [0, 1, 2]
    assert column(tmp_path / "out/named", "item") == ["Scape"]


def test_a_failure_shows_its_traceback_and_a_checkpoint_resumes(tmp_path, command):
    (tmp_path / "fail-6").touch()
    status, _, err = command(OPTIONS, "--checkpoint", "receipts")
    assert (status, take_log(tmp_path)) == (1, [0, 1, 2, 3, 4, 5])
    assert "line 4: datasets.train_dataset: Item 6 failed" in err.splitlines()[0]
    assert 'raise ValueError(f"no square of {index}")' in err
    status, out, _ = command(OPTIONS, "--checkpoint", "receipts", "--on-error", "skip")
    assert (status, take_log(tmp_path)) == (0, [7, 8, 9])
    assert "item 6 was skipped: ValueError: no square of 6" in out


def test_a_dataset_gets_its_workers_device(tmp_path, command):
    options = "datasets: {a: {type: my_datasets.OnDevice, output: out}}"
    assert command(options, "--devices", "cuda:1")[0] == 0
    assert column(tmp_path / "out", "item") == ["cuda:1"] * 2
    assert "nothing was run" in command(options, "--devices", "cuda:0")[1]
    assert "each of its 2 entries" in command(options, "--devices", "cuda:0,cuda:1")[2]


def test_an_error_in_a_constructor_shows_its_traceback(command):
    status, _, err = command("datasets: {a: {type: my_datasets.broken}}")
    assert status == 1
    assert "datasets.a: KeyError: 'no such split'" in err.splitlines()[0]
    assert "in broken" in err


def test_worker_processes_find_modules_beside_the_file(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/letters.py").write_text("class Letters(list):\n def __init__(self): self += 'abc'")
    (tmp_path / "config/options.yaml").write_text("datasets: {a: {type: 'letters:Letters', output: out}}")
    arguments = [sys.executable, "-m", "rowfeed", "preprocess", "--opt", "config/options.yaml"]
    subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True, timeout=240)
    assert column(tmp_path / "out", "item") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (OPTIONS, ["--worker_id=3", "--num_workers=3"], "worker_id must be from 0 to 2"),
        (OPTIONS, ["--num_workers=3"], "needs --worker-id"),
        (OPTIONS, ["--opt=absent.yaml"], "no options file absent.yaml"),
        (
            OPTIONS.replace("Named,", "Nmaed,"),
            [],
            "line 6: datasets.named: unknown type 'Nmaed'. Did you mean 'Named'?",
        ),
        (OPTIONS.replace(":Squares", ":Square"), [], "line 5: datasets.test_dataset: unknown type"),
        (OPTIONS.replace("[my_datasets]", "[mine]"), [], "line 2: imports: there is no module 'mine'"),
        (OPTIONS.replace("size: 3", "sise: 3"), [], "unexpected keyword argument 'sise'. It takes size"),
        (OPTIONS.replace("out/named", "out/test"), [], "test_dataset writes to out/test too"),
        (OPTIONS.replace("type: Named, ", ""), [], "line 6: datasets.named needs a type"),
        (OPTIONS.replace("named:", "test_dataset:"), [], "line 6, column 3: bad YAML: 'test_dataset' is given twice"),
        (OPTIONS.replace("size: 3", "size: 3, size: 4"), [], "'size' is given twice"),
        (OPTIONS.replace("  named", "\tnamed"), [], "line 6, column 1: bad YAML"),
        (OPTIONS.replace("10}", "10"), [], "line 5, column 15: bad YAML"),
        (OPTIONS.replace("10}", "!!python/object/apply:os.mkdir [made]}"), [], "line 4, column 52: bad YAML"),
        (OPTIONS.replace("10}", "2024-13-45}"), [], "line 4: bad YAML"),
        (OPTIONS.replace("Faust", "\x1b[2J"), [], "line 4: bad YAML: it holds the control character 0x1b"),
        (OPTIONS.replace("datasets:", "dataset:"), [], "no section 'datasets', only 'imports', 'dataset'"),
        ("datasets: {batch_size: 1}", [], "lists no dataset"),
        ("", [], "no section 'datasets'"),
    ],
    ids=lambda value: "" if value == OPTIONS or not isinstance(value, str) or "\n" in value else value[:30],
)
def test_a_mistake_gives_one_line_before_any_work(tmp_path, command, text, flags, message):
    status, out, err = command(text, *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


PLAIN = "datasets:\n  a:\n    type: T\n    rate: 0.001\n    steps: 10\n    name: é\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("0.001", "1e-3").encode(),
        PLAIN.replace("0.001", "+.1E-2").encode(),
        PLAIN.replace("10", "010").encode(),
        f"---\n{PLAIN}...\n".encode(),
        "base: &base {type: T, rate: 5, name: é}\ndatasets: {a: {<<: *base, rate: 1.0e-3, steps: 10}}".encode(),
        "x: &x {steps: 1}\ny: &y {<<: *x, steps: 10, type: T, rate: .001, name: é}\ndatasets: {a: *y}".encode(),
    ],
)
def test_a_file_reads_the_same_however_it_is_spelt(tmp_path, content):
    (tmp_path / "options.yaml").write_bytes(content)
    (entry,) = read_options_file(str(tmp_path / "options.yaml")).datasets
    assert entry.settings == {"type": "T", "rate": 0.001, "steps": 10, "name": "é"}
    assert type(entry.settings["steps"]) is int


def test_an_entry_may_be_the_anchor_of_others(tmp_path):
    text = "datasets:\n  a: &a {<<: {type: T, n: 0}, n: 1}\n  b: *a\n  c: {<<: *a, n: 2}\n"
    (tmp_path / "options.yaml").write_text(text)
    assert [entry.settings["n"] for entry in read_options_file(str(tmp_path / "options.yaml")).datasets] == [1, 1, 2]


def test_two_types_cannot_share_a_name(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    assert rf.register_dataset()(list) is rf.register_dataset(list) is list
    with pytest.raises(ValueError, match=r"already builtins\.list"):
        rf.register_dataset(name="list")(tuple)
