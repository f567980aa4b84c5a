"""Each example runs unbroken, is killed and resumed, and is resumed on more ranks."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from itertools import chain

import pytest
import rank_support
from rank_support import ON_LOOPBACK, free_port, on_ranks, steps_in, watch

torch = pytest.importorskip("torch")

ROWS = 1003


def forked(ranks, example, output, log, *arguments, kill_at=0):
    on_ranks(ranks, watch, log, kill_at, example, "--output", output, *arguments, killed=bool(kill_at))
    return steps_in(log)


def torchrun(ranks, example, output, log, *arguments, kill_at=0):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    script = [rank_support.__file__, log, kill_at, example, "--output", output, *arguments]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", *map(str, script)]
    ran = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=240)
    assert "SIGKILL" in ran.stderr if kill_at else ran.returncode == 0, ran.stderr
    return steps_in(log)


def epochs_of(steps, rows):
    """Each epoch's rows, in order."""
    seen = list(chain.from_iterable(steps))
    return [seen[start : start + rows] for start in range(0, len(seen), rows)]


def assert_whole_epochs(steps, count, rows):
    epochs = epochs_of(steps, len(rows))
    assert [sorted(epoch) for epoch in epochs] == [rows] * count
    assert len({tuple(epoch) for epoch in epochs}) == count


def assert_same_weights(first, second):
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def training_rows(output):
    import rowfeed as rf

    training, _ = rf.ParquetDataset(output / "data").split(0.2, seed=0)
    return next(iter(rf.Loader(training, ROWS, columns=["id"])))["id"].tolist()


def safetensors(path):
    return pytest.importorskip("safetensors.torch").load_file(path)


def test_ddp(tmp_path):
    unbroken, broken, resized = (tmp_path / name for name in ("unbroken", "broken", "resized"))
    expected = forked(2, "train_ddp.py", unbroken, tmp_path / "1")
    assert_whole_epochs(expected, 3, list(range(ROWS)))

    # An epoch has 16 steps, so the last checkpoint is 5 steps into the second.
    saved = torchrun(2, "train_ddp.py", broken, tmp_path / "2", kill_at=24)[:21]
    shutil.copytree(broken, resized)
    assert saved + forked(2, "train_ddp.py", broken, tmp_path / "3") == expected
    assert_same_weights(*(torch.load(run / "checkpoint.pt")["model"] for run in (unbroken, broken)))
    assert_whole_epochs(saved + forked(3, "train_ddp.py", resized, tmp_path / "4"), 3, list(range(ROWS)))


def dcp_weights(folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder / "step-00000048", folder / "all.pt")
    return torch.load(folder / "all.pt")["model"]


def test_distributed_checkpoint(tmp_path):
    unbroken, broken, resized = (tmp_path / name for name in ("unbroken", "broken", "resized"))
    expected = forked(2, "train_dcp.py", unbroken, tmp_path / "1", "--save-every", 10)
    assert_whole_epochs(expected, 3, list(range(ROWS)))

    saved = forked(2, "train_dcp.py", broken, tmp_path / "2", "--save-every", 10, kill_at=24)[:20]
    shutil.copytree(broken, resized)
    assert saved + forked(2, "train_dcp.py", broken, tmp_path / "3", "--save-every", 10) == expected
    assert_same_weights(dcp_weights(unbroken), dcp_weights(broken))
    # This example ends at a step count, which on three ranks is not the end of an epoch.
    epochs = epochs_of(saved + forked(3, "train_dcp.py", resized, tmp_path / "4", "--save-every", 10), ROWS)
    assert [sorted(epoch) for epoch in epochs[:2]] == [list(range(ROWS))] * 2


@pytest.mark.parametrize(
    ("package", "saved_steps", "weights"),
    [
        ("lightning", 20, lambda run: torch.load(run / "last.ckpt")["state_dict"]),
        ("accelerate", 20, lambda run: safetensors(max(run.glob("step-*")) / "model.safetensors")),
        # An epoch's 13 batches make 7 updates, and the checkpoint is after update 10.
        ("transformers", 19, lambda run: safetensors(run / "model" / "model.safetensors")),
    ],
    ids=["lightning", "accelerate", "transformers"],
)
def test_trainers(tmp_path, package, saved_steps, weights):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    example = f"train_{package}.py"
    unbroken, broken, resized = (tmp_path / name for name in ("unbroken", "broken", "resized"))
    expected = forked(2, example, unbroken, tmp_path / "1")
    rows = training_rows(unbroken)
    assert len(expected) == 3 * 13
    assert_whole_epochs(expected, 3, rows)

    saved = forked(2, example, broken, tmp_path / "2", kill_at=23)[:saved_steps]
    shutil.copytree(broken, resized)
    assert saved + forked(2, example, broken, tmp_path / "3") == expected
    assert_same_weights(weights(unbroken), weights(broken))
    assert_whole_epochs(saved + forked(3, example, resized, tmp_path / "4"), 3, rows)


def on_four_devices(*arguments):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    watch(*arguments)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")
def test_jax(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    on_ranks(1, on_four_devices, tmp_path / "1", 0, "train_jax.py", "--output", unbroken)
    assert_whole_epochs(steps_in(tmp_path / "1"), 3, list(range(ROWS)))

    on_ranks(1, on_four_devices, tmp_path / "2", 15, "train_jax.py", "--output", broken, killed=True)
    on_ranks(1, on_four_devices, tmp_path / "3", 0, "train_jax.py", "--output", broken)
    assert steps_in(tmp_path / "2")[:13] + steps_in(tmp_path / "3") == steps_in(tmp_path / "1")
    first, second = (json.loads((run / "checkpoint.json").read_text())["weights"] for run in (unbroken, broken))
    assert first == second != [0] * 13
