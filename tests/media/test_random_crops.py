import random

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from media_support import encoded, files_table, photo
from resuming import assert_resumes_from_every_step
from support import loader, one_batch, write

import rowfeed as rf

FILE, ROWS = encoded(photo(60, 45)), 48
COLUMNS = {"image": rf.Image("file", 8, crop="random", flip=True, box=True), "id": "id"}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.parquet", files_table([FILE] * ROWS), row_group_size=5)


def by_row(*passes):
    return {
        (batch["source"][at] if "source" in batch else 0, row): (
            *batch["image_box"][at].tolist(),
            batch["image_flipped"][at],
            batch["image"][at].tobytes(),
        )
        for batches in passes
        for batch in batches
        for at, row in enumerate(batch["id"].tolist())
        if "valid" not in batch or batch["valid"][at]
    }


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"threads": 1}, {"threads": 5, "shuffle": True}, {"shuffle": "full"}, {"lanes": 3, "tail": "pad"}],
    ids=str,
)
def test_a_rows_choices_do_not_depend_on_how_it_is_loaded(path, options):
    expected = by_row(loader(path, ROWS, columns=COLUMNS))
    assert len(set(expected.values())) == ROWS
    assert by_row(loader(path, 9, columns=COLUMNS, **options)) == expected
    ranks = (loader(path, 5, columns=COLUMNS, rank=rank, world_size=3, **options) for rank in range(3))
    assert by_row(*ranks) == expected


def test_nor_on_a_resize_or_a_filter(path):
    expected = by_row(loader(path, ROWS, columns=COLUMNS))
    with loader(path, 7, columns=COLUMNS, shuffle=True) as first:
        begun, state = list(first.steps(2)), first.state_dict()
    ranks = [loader(path, 3, columns=COLUMNS, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    for each in ranks:
        each.load_state_dict(state)
    assert by_row(begun, *ranks) == expected
    later = by_row(loader(rf.ParquetDataset(path, where=pc.field("id") > 16), 4, columns=COLUMNS))
    assert later == {row: choices for row, choices in expected.items() if row[1] > 16}


def test_nor_on_the_group_that_a_row_is_in(path):
    table = files_table([FILE] * ROWS, episode=np.arange(ROWS) // 5)
    episodes = loader(rf.Groups(table, "episode"), 3, columns=COLUMNS, shuffle=True)
    assert by_row(episodes) == by_row(loader(path, ROWS, columns=COLUMNS))


def test_they_differ_with_the_seed_the_epoch_and_the_source(path):
    twice = loader(path, 16, columns=COLUMNS)
    mixed = loader(
        rf.Mix({"a": (path, 1), "b": (path, 1)}, rows=2 * ROWS),
        16,
        columns=COLUMNS | {"source": rf.SourceIndex()},
        seed=2,
    )
    passes = [twice, twice, loader(path, 16, columns=COLUMNS, seed=1), mixed]
    choices = [each for batches in passes for each in by_row(batches).values()]
    assert len(choices) == 5 * ROWS
    assert len(set(choices)) > 0.98 * len(choices)


def test_a_resume_is_exact(path):
    assert_resumes_from_every_step(lambda: loader(path, 20, columns=COLUMNS, shuffle=True))


def test_two_views_of_a_column_differ_and_two_columns_agree():
    def spec(name):
        return rf.Image(name, 8, crop="random", box=True)

    table = files_table([FILE] * 20, depth=[FILE] * 20)
    batch = one_batch(table, {"one": spec("file"), "two": spec("file"), "depth": spec("depth")})
    assert (batch["one_box"] != batch["two_box"]).any(axis=1).all()
    assert np.array_equal(batch["one_box"], batch["depth_box"])


def test_boxes_have_the_areas_shapes_and_places_of_random_resized_crop():
    table = files_table([encoded(photo(100, 100).convert("L"), quality=5)] * 2000)
    spec = rf.Image("file", 1, crop="random", scale=(0.1, 0.4), ratio=(0.5, 2), flip=True, box=True)
    batch = one_batch(table, [spec])
    left, top, right, bottom = batch["file_box"].T
    wide, high, quantiles = right - left, bottom - top, np.linspace(0, 1, 5)
    uniform = [
        (wide * high / 100**2 - 0.1) / 0.3,
        (np.log2(wide / high) + 1) / 2,
        left / (100 - wide),
        top / (100 - high),
    ]
    for each in uniform:
        assert np.allclose(np.quantile(each, quantiles), quantiles, atol=0.05)
    assert abs(np.corrcoef([*uniform, batch["file_flipped"]]) - np.eye(5)).max() < 0.08
    assert 0.46 < batch["file_flipped"].mean() < 0.54


def test_an_image_that_no_random_box_fits_gets_the_central_one_of_the_nearest_shape():
    batch = one_batch(files_table([encoded(photo(900, 3))]), [rf.Image("file", 8, crop="random", box=True)])
    assert batch["file_box"].tolist() == [[448, 0, 452, 3]]


def test_a_map_dataset_has_no_epochs_so_it_draws_anew_for_each_read(path):
    rows = rf.MapDataset(path, columns=COLUMNS)

    def two_epochs():
        random.seed(0)
        return [torch.cat([batch["image_box"] for batch in torch.utils.data.DataLoader(rows, 16)]) for _ in range(2)]

    (first, second), again = two_epochs(), two_epochs()
    assert (first != second).any(dim=1).all()
    assert torch.equal(torch.stack(again), torch.stack([first, second]))
