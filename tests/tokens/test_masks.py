"""The masks that TRL and tokenizers write beside the ids are never ignored in silence."""

import pyarrow as pa
import pytest
from support import loader, one_batch, write
from token_support import numbered, packed, passages_in, rows_in

import rowfeed as rf


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
@pytest.mark.parametrize("kind", [pa.int8(), pa.int64(), pa.bool_(), pa.float32()])
def test_a_loss_mask_sets_the_labels(tmp_path, name, kind):
    mask = pa.array([[0, 0, 1, 1], [1, 1, 0, 1]]).cast(pa.list_(kind))
    ids = pa.array([[5, 6, 7, 8], [9, 10, 11, 65535]], pa.list_(pa.uint16()))
    path = write(tmp_path / "a.parquet", {"input_ids": ids, name: mask})
    assert one_batch(rf.TokenDataset(path, 8))["labels"].tolist() == [[-100, -100, 7, 8, -100, 10, -100, 65535]]
    assert one_batch(rf.TokenDataset(path, 8, labels=None))["labels"].tolist() == [[-100, 6, 7, 8, -100, 10, 11, 65535]]


def test_both_masks_must_allow_a_label_and_a_column_of_labels_wins(tmp_path):
    columns = {"input_ids": [[5, 6, 7, 8]], "completion_mask": [[0, 0, 1, 1]], "assistant_masks": [[0, 1, 0, 1]]}
    assert one_batch(rf.TokenDataset(pa.table(columns), 4))["labels"].tolist() == [[-100, -100, -100, 8]]
    labelled = pa.table(columns | {"labels": [[1, 2, 3, 4]]})
    assert one_batch(rf.TokenDataset(labelled, 4))["labels"].tolist() == [[-100, 2, 3, 4]]


@pytest.mark.parametrize("options", [{}, {"write_statistics": False}, {"compression": "brotli"}], ids=str)
def test_padded_lists_lose_their_padding(tmp_path, options):
    documents = numbered([number * 5 % 9 for number in range(70)])

    def padded(number, values):
        return values + [0] * (8 - len(values)) if number % 2 else [0] * (8 - len(values)) + values

    columns = {
        "input_ids": [padded(*each) for each in enumerate(documents)],
        "attention_mask": [padded(number, [1] * len(each)) for number, each in enumerate(documents)],
    }
    path = write(tmp_path / "a.parquet", columns, row_group_size=9, **options)
    assert rows_in(loader(rf.TokenDataset(path, 7), 4)) == packed(documents, 7)
    rows = rows_in(loader(rf.TokenDataset(path, 8, pack="whole"), 4))
    assert sorted(passage for row in rows for passage in passages_in(row)) == [each for each in documents if each]


def test_a_mask_of_another_length_is_an_error_that_names_the_row(tmp_path):
    path = write(tmp_path / "a.parquet", {"input_ids": [[1, 2], [3, 4]], "completion_mask": [[0, 1], [1]]})
    with pytest.raises(
        rf.DataError, match=r"row 1, column 'completion_mask': it has 1 values for 2 tokens.*labels=None"
    ):
        one_batch(rf.TokenDataset(path, 4))
    assert one_batch(rf.TokenDataset(path, 4, labels=None))["input_ids"].tolist() == [[1, 2, 3, 4]]


def test_a_mask_that_only_some_files_have_is_an_error(tmp_path):
    write(tmp_path / "a.parquet", {"input_ids": [[1, 2]], "completion_mask": [[0, 1]]})
    write(tmp_path / "b.parquet", {"input_ids": [[3, 4]]})
    with pytest.raises(rf.DataError, match="'completion_mask' must be alike in all files.*Mix"):
        rf.TokenDataset(tmp_path, 2)


@pytest.fixture(params=["file", "no statistics", "memory"])
def source(request, tmp_path):
    """Gives columns as each kind of source in turn."""
    if request.param == "memory":
        return pa.table
    return lambda columns: write(tmp_path / "a.parquet", columns, write_statistics=request.param == "file")


def labels_of(path, **options):
    return one_batch(rf.TokenDataset(path, 4, **options))["labels"].tolist()


@pytest.mark.parametrize("name", ["loss_mask", "learned", "labels"])
@pytest.mark.parametrize("kind", [int, bool, float])
def test_a_mask_that_is_named_as_the_labels_masks_them(source, name, kind):
    path = source({"input_ids": [[5, 6, 7, 8]], name: [list(map(kind, [0, 0, 1, 1]))]})
    assert labels_of(path, labels=name) == [[-100, -100, 7, 8]]


def test_a_loss_mask_applies_to_a_column_of_labels(source):
    path = source({"input_ids": [[5, 6, 7, 8]], "labels": [[1, 2, 3, -100]], "loss_mask": [[0, 0, 1, 1]]})
    assert labels_of(path) == [[-100, -100, 3, -100]]
    assert labels_of(path, ignore="loss_mask") == [[-100, 2, 3, -100]]


def test_weights_are_refused(source):
    path = source({"input_ids": [[5, 6, 7, 8]], "loss_mask": [[0, 0.5, 1, 1]]})
    with pytest.raises(rf.DataError, match=r"weights other than 0 and 1.*ignore=\['loss_mask'\]"):
        labels_of(path)
    assert labels_of(path, ignore=["loss_mask"]) == [[-100, 6, 7, 8]]


@pytest.mark.parametrize(
    ("name", "values"), [("seq_lengths", [2, 2]), ("position_ids", [0, 1, 0, 1]), ("attention_mask", [1, 1, 2, 2])]
)
def test_rows_that_are_packed_already_are_refused(source, name, values):
    path = source({"input_ids": [[5, 6, 7, 8]], name: [values]})
    with pytest.raises(rf.DataError, match=f"{name}' says that the rows are packed already"):
        labels_of(path)
    assert labels_of(path, ignore=[name]) == [[-100, 6, 7, 8]]


def test_columns_that_describe_single_documents_are_no_obstacle(source):
    columns = {"input_ids": [[0, 5, 6], [7, 8, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}
    path = source(columns | {"position_ids": [[1, 0, 1], [0, 1, 0]], "seq_lengths": [[2], [2]]})
    assert labels_of(path) == [[-100, 6, -100, 8]]
