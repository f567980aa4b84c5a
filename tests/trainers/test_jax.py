"""`output="jax"` on four CPU devices. JAX fixes their number when it starts, so checks run in their own process."""

import importlib.util

import numpy as np
import pytest
from rank_support import on_ranks
from support import ids, write

import rowfeed as rf

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")

ROWS = 1002


def start_jax():
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    return jax, jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ["rows", "model"])


def devices(data):
    jax, _ = start_jax()
    for asked, number in [(None, 0), (jax.devices()[2], 2), ("cpu", 0), ("cpu:3", 3)]:
        # All batches are kept, so one whose memory was used again would show.
        batches = list(rf.Loader(data, 16, output="jax", device=asked, window_rows=100, shuffle=True))
        assert sorted(ids(batches)) == list(range(ROWS))
        assert list(batches[0]) == ["id", "vector", "text"]
        assert batches[0]["text"] == list(map(str, batches[0]["id"].tolist()))
        assert {batch[key].device for batch in batches for key in ("id", "vector")} == {jax.devices()[number]}
    # The default output is torch.
    assert next(iter(rf.Loader(data, 16, device=jax.devices()[1])))["id"].device == jax.devices()[1]
    for wrong, error in [("cpu:4", ValueError), ("cpu:-1", ValueError), ("abacus", ValueError), (0, TypeError)]:
        with pytest.raises(error, match="JAX"):
            rf.Loader(data, 16, output="jax", device=wrong)


def shardings(data):
    jax, mesh = start_jax()
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows", "model"))
    batches = list(rf.Loader(data, 16, output="jax", tail="pad", device=sharding))
    assert [row for batch in batches for row in np.array(batch["id"])[np.array(batch["valid"])]] == list(range(ROWS))
    assert batches[-1]["vector"].sharding == sharding
    assert [shard.data.shape for shard in batches[-1]["vector"].addressable_shards] == [(8, 2)] * 4
    assert [shard.data.shape for shard in batches[-1]["id"].addressable_shards] == [(8,)] * 4

    def summed(batch):
        return {"total": batch["id"].sum(), "nested": [batch["vector"]]}

    step = next(iter(rf.Loader(data, 16, output="jax", transform=summed, device=sharding)))
    assert (step["total"], step["total"].sharding.spec, step["nested"][0].sharding) == (
        120,
        jax.sharding.PartitionSpec(),
        sharding,
    )

    uneven = iter(
        rf.Loader(data, 16, output="jax", device=jax.NamedSharding(mesh, jax.sharding.PartitionSpec(("rows", "model"))))
    )
    assert ids(next(uneven) for _ in range(ROWS // 16)) == list(range(ROWS // 16 * 16))
    with pytest.raises(ValueError, match=r"(?s)shape \(10,\).*tail='pad'"):
        next(uneven)


def wide_integers(data):
    jax, _ = start_jax()
    large = write(data.with_name("large.parquet"), {"id": [1, 1 << 40]})
    cases = [
        {"output": "jax"},
        {"output": "jax", "device": "cpu:1"},
        {"output": "numpy", "transform": dict, "device": jax.devices()[1]},
    ]
    for options in cases:
        with pytest.raises(rf.DataError, match="x64"):
            list(rf.Loader(large, 2, **options))
    jax.config.update("jax_enable_x64", True)
    for options in cases:
        assert ids(rf.Loader(large, 2, **options)) == [1, 1 << 40]


@pytest.mark.parametrize("check", [devices, shardings, wide_integers])
def test_jax(check, tmp_path):
    rows = np.arange(ROWS)
    columns = {"id": rows, "vector": list(np.outer(rows, np.ones(4, "f"))), "text": rows.astype(str)}
    on_ranks(1, check, write(tmp_path / "rows.parquet", columns, row_group_size=100))
