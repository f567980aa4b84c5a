"""Global JAX arrays over four processes with two CPU devices each, which stand in for hosts."""

import importlib.util
import os

import numpy as np
import pyarrow.compute as pc
import pytest
from rank_support import free_port, on_ranks
from support import ids, loader, write

import rowfeed as rf

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")

ROWS, HOSTS = 48, 4
# The devices of a mesh with the axes "rows" and "model", the spec, and each host's rank. Host i has 2i and 2i + 1.
SHARDINGS = {
    "by rows": (np.arange(8).reshape(8, 1), ["rows"], [0, 1, 2, 3]),
    "hosts in reverse": (np.arange(8)[::-1].reshape(8, 1), ["rows"], [3, 2, 1, 0]),
    "neighbours are replicas": (np.arange(8).reshape(2, 4), ["rows"], [0, 0, 1, 1]),
    "every other is a replica": (np.arange(8).reshape(2, 4).T, ["rows"], [0, 1, 0, 1]),
    "columns across hosts": (np.arange(8).reshape(2, 4), ["rows", "model"], [0, 0, 1, 1]),
    "all are replicas": (np.arange(8).reshape(8, 1), [], [0, 0, 0, 0]),
}


def sharding_of(numbers, spec):
    import jax

    return jax.NamedSharding(
        jax.sharding.Mesh(np.array(jax.devices())[numbers], ["rows", "model"]), jax.sharding.PartitionSpec(*spec)
    )


def outcome(data, batch_size=4, steps=1, **options):
    """The global shapes of the last of `steps` batches, or the error."""
    try:
        *_, batch = loader(data, batch_size, **{"output": "jax", "columns": ["id"]} | options).steps(steps)
    except ValueError as error:
        return str(error)
    return {key: value.shape for key, value in batch.items()}


def pad_by_hand(batch):
    return {"list": np.resize(batch["list"], (4, 3)), "total": batch["list"].sum()}


def on_a_host(data, port):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)
    host, address = int(os.environ.pop("RANK")), f"127.0.0.1:{port}"
    del os.environ["WORLD_SIZE"]
    # Without JAX's output, a loader must not start JAX, which could then no longer be initialized.
    assert len(loader(data, 4)) == ROWS // 4
    # Cluster detection would ask cloud metadata services.
    jax.distributed.initialize(
        address, HOSTS, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    seen = {"no sharding": ids(loader(data, 4))}
    for name, (numbers, spec, _) in SHARDINGS.items():
        batches = loader(data, 4, columns=["vector"], output="jax", device=sharding_of(numbers, spec))
        seen[name] = [
            (
                batch["vector"].shape,
                [(shard.index, np.array(shard.data)) for shard in batch["vector"].addressable_shards],
            )
            for batch in batches
        ]

    by_rows, halves = (sharding_of(*SHARDINGS[name][:2]) for name in ("by rows", "neighbours are replicas"))
    ragged, replicated = {"list": rf.Ragged("list")}, sharding_of(np.arange(8).reshape(8, 1), [])
    fewer = rf.ParquetDataset(data, where=pc.field("id") < 45)
    seen |= {
        "short tail": outcome(fewer, device=by_rows),
        "short tail, padded": outcome(fewer, steps=3, device=by_rows, tail="pad"),
        "short tail, dropped": outcome(fewer, steps=3, device=by_rows, tail="drop"),
        "short tail, the same on all": outcome(data, 10, steps=2, device=by_rows),
        "short tail, replicated": outcome(fewer, steps=12, device=replicated),
        "ragged": outcome(data, columns=ragged, device=by_rows),
        "longest": outcome(data, columns={"list": rf.Padded("list")}, device=by_rows),
        "length": outcome(data, columns={"list": rf.Padded("list", length=3, mask=False)}, device=by_rows),
        "transform pads": outcome(data, steps=3, columns=ragged, transform=pad_by_hand, device=by_rows),
        "transform varies": outcome(data, steps=6, columns=ragged, transform=dict, device=halves),
        "own rank": outcome(data, device=by_rows, rank=HOSTS - 1 - host, world_size=HOSTS),
        "own rank, with replicas": outcome(data, device=halves, rank=host, world_size=HOSTS),
        "overlap": outcome(data, device=sharding_of(np.roll(np.arange(8), 1).reshape(4, 2), ["rows"])),
    }
    # So it is on a TPU pod, whose runtime knows the hosts by itself.
    jax.distributed.is_initialized = lambda: False
    seen["pod"] = ids(loader(data, 4))
    jax.distributed.shutdown()
    return seen


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    rows = np.arange(ROWS)
    columns = {
        "id": rows,
        "vector": list(rows[:, None] * 4.0 + np.arange(4)),
        "list": [[1] * (row % 5) for row in rows],
    }
    return on_ranks(HOSTS, on_a_host, write(tmp_path_factory.mktemp("hosts") / "rows.parquet", columns), free_port())


@pytest.mark.parametrize("name", ["no sharding", "pod"])
def test_each_host_is_a_rank(hosts, name):
    assert [seen[name] for seen in hosts] == np.arange(ROWS).reshape(HOSTS, -1).tolist()


@pytest.mark.parametrize("name", SHARDINGS)
def test_global_arrays_hold_each_row_once_and_replicas_agree(hosts, name):
    world_size, rows = max(SHARDINGS[name][2]) + 1, []
    for step in zip(*(seen[name] for seen in hosts), strict=True):
        assert {shape for shape, _ in step} == {(4 * world_size, 4)}
        shards, whole = [shard for _, its in step for shard in its], np.full((4 * world_size, 4), -1)
        for index, values in shards:
            whole[index] = values
        assert all(np.array_equal(whole[index], values) for index, values in shards)
        rows += whole.tolist()
    assert sorted(rows) == np.arange(ROWS * 4).reshape(ROWS, 4).tolist()
    first_rows = [min(values.min() for _, values in seen[name][0][1]) // 4 for seen in hosts]
    assert first_rows == [rank * ROWS // world_size for rank in SHARDINGS[name][2]]


@pytest.mark.parametrize(
    ("name", "repair"),
    [
        ("short tail", "tail='pad'"),
        ("ragged", "Padded(..., length=)"),
        ("longest", "Padded(..., length=)"),
        ("transform varies", "Pad them to one shape"),
        ("own rank, with replicas", "Leave out rank="),
        ("overlap", "Order the mesh"),
    ],
)
def test_every_host_refuses_what_could_differ_between_them(hosts, name, repair):
    assert [repair in seen[name] for seen in hosts] == [True] * HOSTS, [seen[name] for seen in hosts]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("short tail, padded", {"id": (16,), "valid": (16,)}),
        ("short tail, dropped", {"id": (16,)}),
        ("short tail, the same on all", {"id": (8,)}),
        ("short tail, replicated", {"id": (1,)}),
        ("length", {"list": (16, 3)}),
        ("transform pads", {"list": (16, 3), "total": ()}),
        ("own rank", {"id": (16,)}),
    ],
)
def test_batches_of_one_shape_are_accepted(hosts, name, shapes):
    assert [seen[name] for seen in hosts] == [shapes] * HOSTS
