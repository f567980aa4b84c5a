"""By default, no answer is learned in a row that lacks its question."""

import random

import pyarrow as pa
import pytest
from support import loader, write
from token_support import numbered, passages_in, rows_in

import rowfeed as rf

pytestmark = pytest.mark.filterwarnings("ignore:.*longer than seq_len", "ignore:The dataset has no rows")


def chats(tmp_path, rng, count):
    """Returns a file of random chats, some of them padded, and their tokens and masks."""
    documents = numbered([rng.randint(0, 12) for _ in range(count)])
    masks = [[int(rng.random() < share) for _ in each] for each in documents for share in [rng.choice([0.3, 0.9, 1])]]
    pads = [rng.choice([0, 0, 2]) for _ in documents]
    columns = {"input_ids": documents, "loss_mask": masks, "attention_mask": [[1] * len(each) for each in documents]}
    if rng.random() < 0.5:
        pairs = zip(documents, columns.pop("loss_mask"), strict=True)
        columns["labels"] = [[token if keep else -100 for token, keep in zip(*pair, strict=True)] for pair in pairs]
    padded = {
        name: pa.array([[0] * pad + each for pad, each in zip(pads, lists, strict=True)], pa.list_(pa.int32()))
        for name, lists in columns.items()
    }
    return write(tmp_path / "a.parquet", padded, row_group_size=rng.choice([2, 50])), documents, masks


@pytest.mark.parametrize("pack", ["stream", "whole"])
def test_exactly_the_cuts_that_part_an_answer_from_its_question_are_refused(tmp_path, pack):
    refusals = 0
    for seed in range(60):
        path, documents, masks = chats(tmp_path, random.Random(seed), 4)
        spoilt = []
        for number, (tokens, mask) in enumerate(zip(documents, masks, strict=True)):
            last = max((place for place, keep in enumerate(mask) if keep), default=0)
            offset = (tokens[0] - 1) % 8 if tokens and pack == "stream" else 0
            if 0 in mask[1:last] and offset + last >= 8:
                spoilt.append(number)
        if spoilt:
            refusals += 1
            with pytest.raises(rf.DataError, match=f"inside document {spoilt[0]} of .*without its question"):
                rf.TokenDataset(path, 8, pack=pack)
        rf.TokenDataset(path, 8, pack=pack, too_long="split" if spoilt else None)
    assert 10 < refusals < 50


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("too_long", ["truncate", "drop"])
def test_long_documents_leave_no_row_without_a_label(tmp_path, too_long, seed):
    path, documents, masks = chats(tmp_path, random.Random(seed), 300)
    expected = [
        tokens[:5]
        for tokens, mask in zip(documents, masks, strict=True)
        if 0 < len(tokens) <= 5 or (too_long == "truncate" and any(mask[1:5]))
    ]
    for datasets in [whole := rf.TokenDataset(path, 5, pack="whole", too_long=too_long)], whole.split(0.3):
        rows = [row for dataset in datasets for row in rows_in(loader(dataset, 16, shuffle=True))]
        assert sorted(passage for row in rows for passage in passages_in(row)) == expected


def test_a_state_from_when_unlabelled_rows_were_kept_names_the_way_on():
    table = pa.table({"input_ids": [[1, 2, 3], [4, 5, 6]], "labels": [[-100, -100, 3], [-100, 5, 6]]})
    kept, dropped = (rf.TokenDataset(table, 2, pack="whole", too_long=how) for how in ("truncate_all", "truncate"))
    state = loader(kept, 1).state_dict()
    assert state["selection"].endswith("packed whole to seq_len=2, truncated")
    with pytest.raises(rf.StateError, match="truncate_all"):
        loader(dropped, 1).load_state_dict(state)


def test_the_sides_of_a_split_are_checked_too():
    documents = numbered([4, 3, 1] * 30)
    labels = [[-100, -100, *each[2:]] if len(each) == 4 else each for each in documents]
    dataset = rf.TokenDataset(pa.table({"input_ids": documents, "labels": labels}), 8)
    with pytest.raises(rf.DataError, match="Give pack='whole'"):
        dataset.split(0.5)
