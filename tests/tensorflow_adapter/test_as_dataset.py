"""rowfeed.tensorflow.as_dataset, by itself and under Keras."""

import numpy as np
import pytest
from support import ids, loader, loader_threads, write
from token_support import packed, rows_in, write_megatron

import rowfeed as rf

tf = pytest.importorskip("tensorflow")
as_dataset = rf.tensorflow.as_dataset

ROWS = 100


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    a, b = np.random.default_rng(0).standard_normal((2, ROWS), np.float32)
    columns = {
        "id": np.arange(ROWS),
        "a": a,
        "b": b,
        "y": 2 * a - b,
        "name": [f"é{row}" for row in range(ROWS)],
        "items": [[row] * (1 + row // 10) for row in range(ROWS)],
        "note": [None] * (ROWS - 1) + ["last"],
        "chat": [[{"role": "user"}]] * ROWS,
    }
    return write(tmp_path_factory.mktemp("tensorflow") / "a.parquet", columns, row_group_size=10)


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_specs_and_values(path, output):
    columns = {"x": rf.Stack(["a", "b"]), "name": "name", "items": rf.Padded("items", mask=False), "id": "id"}
    dataset = as_dataset(loader(path, 30, columns=columns, output=output), label="id")
    assert dataset.cardinality() == 4
    assert dataset.element_spec == (
        {
            "x": tf.TensorSpec([None, 2], tf.float32),
            "name": tf.TensorSpec([None], tf.string),
            "items": tf.TensorSpec([None, None], tf.int64),
        },
        tf.TensorSpec([None], tf.int64),
    )
    for (features, labels), batch in zip(list(dataset), loader(path, 30, columns=columns), strict=True):
        assert [name.decode() for name in features["name"].numpy()] == batch["name"]
        for key, tensor in ("x", features["x"]), ("items", features["items"]), ("id", labels):
            np.testing.assert_array_equal(tensor, batch[key], strict=True)


@pytest.mark.parametrize("batch_size", [30, ROWS])
def test_each_pass_is_the_next_epoch_and_a_peek_costs_nothing(path, batch_size):
    ours, twin = (loader(path, batch_size, columns=["id"], shuffle=True) for _ in range(2))
    dataset = as_dataset(ours)
    assert ours.state_dict() == twin.state_dict()
    if batch_size < ROWS:
        next(iter(dataset))
        assert not loader_threads()
    for _ in range(3):
        assert ids(dataset.as_numpy_iterator()) == ids(twin)


def test_the_state_counts_the_batches_taken_and_passes_stay_whole_after_a_resume(path):
    first, resumed, twin = (loader(path, 10, columns=["id"], shuffle=True) for _ in range(3))
    batches = as_dataset(first).as_numpy_iterator()
    seen = ids(next(batches) for _ in range(3))
    resumed.load_state_dict(first.state_dict())
    first.close()
    dataset = as_dataset(resumed)
    seen += ids(dataset.as_numpy_iterator()) + ids(dataset.as_numpy_iterator())
    assert seen == ids(twin.steps(23))


def test_transforms_and_token_datasets(tmp_path):
    documents = [[1, 2, 3], [4, 5, 6, 7, 8]]
    tokens = rf.TokenDataset(write_megatron(tmp_path / "a", documents), 4, shift=True)
    assert rows_in(as_dataset(loader(tokens, 1))) == packed(documents, 4, shift=True)
    dataset = as_dataset(loader(tokens, 1, transform=lambda batch: (batch["input_ids"], batch["labels"] >= 0)))
    assert dataset.element_spec == (tf.TensorSpec([None, 4], tf.int64), tf.TensorSpec([None, 4], tf.bool))
    assert [mask.tolist() for _, mask in dataset.as_numpy_iterator()][1] == [[True, True, True, False]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Keras's own
def test_keras_fits_on_every_row_of_every_epoch(path):
    keras = pytest.importorskip("keras")
    training = loader(path, 16, columns={"x": rf.Stack(["a", "b"]), "y": "y"}, shuffle=True)
    inputs = {"x": keras.Input([2], name="x")}
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs["x"]))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(as_dataset(training, label="y"), epochs=4, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < losses[0] / 100
    assert (int(model.optimizer.iterations), training.epoch) == (4 * 7, 4)
    assert not loader_threads()


@pytest.mark.parametrize(
    ("options", "label", "error", "message"),
    [
        ({"columns": ["id"]}, "Id", ValueError, "Did you mean 'id'"),
        ({"columns": ["note"]}, None, rf.DataError, "'note' holds one.*fill="),
        ({"columns": ["chat"]}, None, TypeError, "'chat' holds others"),
        ({"columns": ["id"], "output": "arrow"}, None, TypeError, "output='numpy'"),
    ],
)
def test_what_tensorflow_cannot_take(path, options, label, error, message):
    with pytest.raises(error, match=message):
        as_dataset(loader(path, 10, **options), label=label)
