"""`reshard(group_by=, unique=)` against plain Python, with little memory."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job_support import column, contents, reshard, snapshots
from support import write

from rowfeed._cli.main import main
from rowfeed._jobs.reshard import shuffle


def runs(folder, names):
    """Each run of one key, with its ids."""
    rows = pq.read_table(folder).to_pylist()
    by_key = itertools.groupby(rows, lambda row: tuple(row[name] for name in names))
    return [(key, [row["id"] for row in group]) for key, group in by_key]


def ids_by_key(rows, names):
    groups = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in names), []).append(row["id"])
    return groups


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    rng = np.random.default_rng(0)
    users = np.minimum(rng.zipf(1.3, 3000), 400)
    table = pa.table(
        {
            "id": range(3000),
            "user": pa.array(users, mask=users == 3),
            "key": pa.array([["", None, "é"][n] if n < 3 else f"doc {n}" for n in rng.integers(0, 900, 3000)]),
            "kind": pa.array(rng.choice(["a", "b"], 3000)).dictionary_encode(),
        }
    )
    return write(tmp_path_factory.mktemp("in") / "a.parquet", table, row_group_size=700), table.to_pylist()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("group_by", "unique"),
    [(["user"], None), (["kind", "key"], None), (None, ["key"]), (None, ["user", "kind"]), (["user"], ["key"])],
)
def test_groups_and_first_rows(tmp_path, skewed, group_by, unique, shuffled):
    source, rows = skewed
    options = {"group_by": group_by, "unique": unique, "shuffle": shuffled}
    summary = reshard(source, tmp_path / "small", memory="200kB", file_rows=1000, **options)
    reshard(source, tmp_path / "large", **options)
    order = column(tmp_path / "small")
    kept = [rows[ids[0]] for ids in ids_by_key(rows, unique).values()] if unique else rows
    assert pq.read_table(tmp_path / "small").sort_by("id").to_pylist() == kept
    assert summary.totals == {"rows": len(kept)}
    assert order == column(tmp_path / "large")
    if group_by:
        found = runs(tmp_path / "small", group_by)
        assert dict(found) == ids_by_key(kept, group_by)
        assert len(found) == len(dict(found))
    else:
        assert (order == sorted(order)) != shuffled


def test_the_seed_orders_the_groups(tmp_path):
    source = write(tmp_path / "in.parquet", {"id": range(16), "text": list("abcdefgh") * 2})
    for seed in (0, 1):
        reshard(source, tmp_path / str(seed), group_by="text", shuffle=True, seed=seed, columns=["id"])
    assert pq.read_table(tmp_path / "0").column_names == ["id"]
    # Begun jobs depend on this order.
    assert column(tmp_path / "0")[:12:2] == [7, 6, 1, 0, 5, 2] != column(tmp_path / "1")[:12:2]


def test_one_huge_key_is_never_held_whole(tmp_path, monkeypatch):
    keys = np.where(np.arange(20_000) % 50, -1, np.arange(20_000))
    source = write(tmp_path / "in.parquet", {"id": range(20_000), "k": keys, "text": [f"{n:100}" for n in keys]})
    sizes, sorting = [], shuffle._sorting

    def measured(words, order):
        sizes.append(len(words[0]))
        return sorting(words, order)

    monkeypatch.setattr(shuffle, "_sorting", measured)
    reshard(source, tmp_path / "out", group_by="k", memory=800_000)
    assert dict(runs(tmp_path / "out", ["k"]))[(-1,)] == np.flatnonzero(keys == -1).tolist()
    assert max(sizes) < 2000
    assert all(pq.read_metadata(file).num_rows for file in (tmp_path / "out").glob("*.parquet"))


def test_keys_compare_as_in_a_split(tmp_path):
    keys = ["3007", "3007.0", "0.0", "-0.0", "NaN", "null", "0.5"]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {n}, "m": {{"k": {key}}}}}\n' for n, key in enumerate(keys)))
    assert main(["reshard", str(tmp_path / "a.jsonl"), str(tmp_path / "out"), "--unique", "m.k"]) == 0
    assert column(tmp_path / "out") == [0, 2, 4, 6]


def test_a_kill_at_any_moment_is_survived(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(json.dumps({"id": n, "a": n % 9, "b": n % 2}) for n in range(12)))
    out, options = tmp_path / "out", {"unique": "a", "group_by": "b", "memory": 4000, "file_rows": 6}
    with snapshots(out, tmp_path / "killed") as copies:
        reshard(source, out, processes=0, **options)
    assert sorted(runs(out, ["b"])) == [((0,), [0, 2, 4, 6, 8]), ((1,), [1, 3, 5, 7])]
    assert not (out / "_rowfeed_scratch").exists()
    for copy in copies:
        for worker in (1, 0):
            reshard(source, copy, worker_id=worker, num_workers=2, **options)
        assert contents(copy) == contents(out)


@pytest.mark.parametrize(("name", "message"), [("idd", "Did you mean 'id'"), ("tags", "a key is a number")])
def test_a_bad_key_is_named_before_anything_is_written(tmp_path, name, message):
    source = write(tmp_path / "in.parquet", {"id": [1], "tags": [[1]]})
    with pytest.raises(ValueError, match=message):
        reshard(source, tmp_path / "out", group_by=name)
    assert not (tmp_path / "out").exists()
