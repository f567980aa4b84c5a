"""dtype="bfloat16" gives the bits that torch and JAX would."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import one_batch

import rowfeed as rf

TIES = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-40, 3.4e38, 1e-40, -0.0, np.inf]
VALUES = np.concatenate([TIES, np.random.default_rng(0).normal(size=500) * 1e3])
TABLE = pa.table({"x": VALUES, "n": np.arange(len(VALUES)) * 257, "l": [[each] * 2 for each in VALUES]})


def same(batch):
    return batch


@pytest.mark.parametrize("options", [{}, {"transform": same, "processes": 1}])
def test_torch(options):
    columns = {
        "x": rf.Column("x", dtype="bfloat16"),
        "both": rf.Stack(["x", "n"], dtype=torch.bfloat16),
        "scaled": rf.Stack([rf.Column("n", dtype="bfloat16")], mean=3, std=7),
        "padded": rf.Padded("l", length=3, value=0.1, dtype="bfloat16"),
        "ragged": rf.Ragged("l", dtype="bfloat16"),
    }
    x, n = torch.tensor(VALUES), torch.arange(len(VALUES), dtype=torch.float64) * 257
    expected = {
        "x": x,
        "both": torch.stack([x, n], 1),
        "scaled": (n[:, None] - 3) / 7,
        "padded": torch.stack([x, x, torch.full_like(x, 0.1)], 1),
        "ragged": x.repeat_interleave(2),
    }
    with rf.Loader(TABLE, len(TABLE), columns=columns, **options) as loader:
        (batch,) = loader
    assert "x: bfloat16 [rows]" in repr(loader)
    for key, values in expected.items():
        assert batch[key].dtype == torch.bfloat16
        assert batch[key].view(torch.int16).equal(values.bfloat16().view(torch.int16)), key


@pytest.mark.parametrize("moves", [False, True])
def test_jax(moves):
    jax = pytest.importorskip("jax")
    columns = {"x": rf.Column("x", dtype=jax.numpy.bfloat16)}
    got = one_batch(TABLE, columns, output="jax", device=jax.devices()[0] if moves else None)["x"]
    assert isinstance(got, jax.Array)
    assert got.dtype == jax.numpy.bfloat16
    assert got.tobytes() == jax.numpy.asarray(VALUES).astype(jax.numpy.bfloat16).tobytes()


def test_nulls():
    columns = {
        "nan": rf.Column("n", dtype="bfloat16"),
        "filled": rf.Column("n", dtype="bfloat16", fill=0.3),
        "masked": rf.Column("n", dtype="bfloat16", mask=True),
    }
    batch = rf.MapDataset({"n": [None, 2]}, columns=columns)[:]
    assert batch["nan"].isnan().tolist() == [True, False]
    assert batch["filled"].equal(torch.tensor([0.3, 2]).bfloat16())
    assert batch["masked"].tolist() == [0, 2]


@pytest.mark.parametrize("output", ["numpy", "arrow", "pandas"])
def test_other_outputs_refuse_it(output):
    with pytest.raises(ValueError, match="bfloat16.*output='torch' or 'jax'"):
        one_batch(TABLE, {"l": rf.Ragged("l", dtype="bfloat16")}, output=output)
