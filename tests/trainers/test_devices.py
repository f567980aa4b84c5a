"""`device=` with torch. The "meta" device stands in where a test needs only some device that is not the CPU."""

import threading
import time
import weakref
from collections import OrderedDict, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
from support import run_python, write

import rowfeed as rf
from rowfeed._loader import devices
from rowfeed._loader.copies import Copies

torch = pytest.importorskip("torch")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["meta", pytest.param("cuda", marks=needs_cuda)]
ROWS = 4000

Pair = namedtuple("Pair", ["left", "right"])


@dataclass(frozen=True)
class Example:
    values: object
    name: str


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    ids = np.arange(ROWS)
    columns = {"id": ids, "list": [[row] * (row % 3) for row in range(ROWS)], "text": ids.astype(str)}
    return write(tmp_path_factory.mktemp("devices") / "rows.parquet", columns, row_group_size=500)


@pytest.mark.parametrize("device", DEVICES)
def test_arrays_move_and_text_stays(data, device):
    batch = next(iter(rf.Loader(data, 4, tail="pad", device=device)))
    assert batch.pop("text") == ["0", "1", "2", "3"]
    assert {key: value.device.type for key, value in batch.items()} == dict.fromkeys(
        ["id", "list", "list_offsets", "valid"], device
    )


@pytest.mark.parametrize("device", DEVICES)
def test_arrays_move_inside_containers(data, device):
    def nest(batch):
        ids = batch["id"]
        return [
            Pair(ids, (ids[::-1], 3)),
            OrderedDict(a=Example(ids, "name")),
            MappingProxyType({"a": SimpleNamespace(b=torch.ones(1).expand(3))}),
            torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
            np.array(["text"]),
        ]

    pair, ordered, proxy, packed, text = next(iter(rf.Loader(data, 4, output="numpy", transform=nest, device=device)))
    moved = [pair.left, pair.right[0], ordered["a"].values, proxy["a"].b, packed.data]
    assert [tensor.device.type for tensor in moved] == [device] * 5
    assert (type(ordered), ordered["a"].name, pair.right[1], text.tolist()) == (OrderedDict, "name", 3, ["text"])
    assert packed.batch_sizes.tolist() == [2, 1]


def test_the_transforms_own_objects_are_left_unchanged(data):
    constant = {"weights": torch.ones(2)}
    steps = list(rf.Loader(data, ROWS, transform=lambda batch: constant, device="meta"))
    assert (steps[0]["weights"].device.type, constant["weights"].device.type) == ("meta", "cpu")


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("threads", [0, 2])
def test_batches_that_are_kept_hold_their_values(data, device, threads):
    settings = {"shuffle": True, "window_rows": 500, "memory": "8MiB"}
    batches = list(rf.Loader(data, 50, device=device, threads=threads, **settings))
    for moved, expected in zip(batches, rf.Loader(data, 50, **settings), strict=True):
        assert moved.pop("text") == expected.pop("text")
        torch.testing.assert_close(moved, expected, check_device=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "such as 'cuda:0'"),
        ({"device": True}, "such as 'cuda:0'"),
        ({"device": "cuda:99"}, r"finds \d+ CUDA"),
        ({"device": "xpu:99"}, r"finds \d+ XPU"),
        ({"device": "cpu", "output": "numpy"}, "needs output='torch' or 'jax'"),
    ],
)
def test_wrong_devices_are_refused_at_once(data, options, message):
    with pytest.raises(ValueError, match=message):
        rf.Loader(data, 4, **options)


def sparse_forms(dense):
    uncoalesced = torch.sparse_coo_tensor(dense.nonzero().T, dense[dense != 0], dense.shape, check_invariants=True)
    by_block = [dense.to_sparse_bsr((1, 1)), dense.to_sparse_bsc((1, 1))]
    return [uncoalesced, dense.to_sparse_csr(), dense.to_sparse_csc(), *by_block]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_sparse_tensors_are_handed_over(data, device):
    loader = rf.Loader(data, 4, transform=lambda batch: sparse_forms(batch["id"].reshape(2, 2)), device=device)
    step = next(iter(loader))
    assert [(each.device.type, each.to_dense().tolist()) for each in step] == [(device, [[0, 1], [2, 3]])] * 5
    # These are what the consumer's stream is recorded on.
    parts = [list(devices.dense_tensors(each)) for each in step]
    assert [[part.layout for part in its] for its in parts] == [[torch.strided] * count for count in (2, 3, 3, 3, 3)]
    assert all(its[-1].flatten().sort().values.tolist() == [1, 2, 3] for its in parts)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_transform_gets_the_consumers_current_gpu(data, monkeypatch, device):
    """A thread's variable stands in for CUDA's current device, so that this runs without two GPUs."""
    current = threading.local()

    @contextmanager
    def switch(index):
        current.index = index
        yield
        del current.index

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "device", switch)
    loader = rf.Loader(data, 500, transform=lambda _: torch.cuda.current_device(), threads=2, device=device)
    with switch(3):
        assert set(loader) == {3}


class Graph:
    """Moves itself, as PyTorch Geometric's graphs do, and notes each copy."""

    def __init__(self, number, copied, error=None):
        self.number, self.copied, self.error, self.nodes = number, copied, error, torch.empty(1 << 18)

    def to(self, device):
        if self.error:
            raise self.error
        self.copied.add(self.number)
        return self


@pytest.mark.parametrize("device", DEVICES)
def test_few_large_steps_are_ahead_on_the_device_but_all_threads_transform(data, device):
    made, copied = set(), set()

    def graph(batch):
        made.add(number := int(batch["id"][0]) // 100)
        time.sleep(0.005)  # so that a run is one step
        return Graph(number, copied)

    # A quarter of `memory` has room for two steps.
    loader = rf.Loader(data, 100, columns=["id"], transform=graph, threads=8, memory="8MiB", device=device)
    most_made = 0
    for number, step in enumerate(loader):
        assert step.number == number in copied
        time.sleep(0.02)
        assert len(copied) - (number + 1) <= 3
        most_made = max(most_made, len(made) - (number + 1))
    assert len(copied) == 40
    assert most_made > 3


def test_a_step_beyond_the_room_is_copied_a_step_ahead_and_fails_at_its_own_place():
    copies, copied = Copies(devices.open_device("meta", "torch"), room=1), set()
    steps = [copies.add(n, Graph(n, copied, OSError("full") if n == 2 else None), size=2) for n in range(3)]
    assert not copied
    assert (copies.hand_over(steps[0]).number, copied) == (0, {0, 1})
    assert copies.hand_over(steps[1]).number == 1
    with pytest.raises(OSError, match="full"):
        copies.hand_over(steps[2])


def test_few_steps_are_made_ahead_if_the_transform_puts_them_on_the_device(data):
    made = []

    def on_device(batch):
        made.append(None)
        return torch.empty(1 << 20, device="meta")

    loader = rf.Loader(data, 200, columns=["id"], transform=on_device, threads=8, memory="8MiB", device="meta")
    for number, _ in enumerate(loader):
        time.sleep(0.005)
        assert len(made) <= number + 2


def test_an_array_that_a_transform_drops_is_kept_until_the_device_is_done(data):
    def drop(batch):
        watcher = weakref.ref(batch.pop("id").base)
        return watcher() is not None

    assert set(rf.Loader(data, 500, columns=["id"], output="numpy", transform=drop, device="meta")) == {True}


@pytest.fixture
def mps_copies(monkeypatch):
    """The threads that copy to MPS. Where there is none, the copies go to "meta"."""
    threads, to = [], torch.Tensor.to

    def noting_the_thread(tensor, device):
        threads.append(threading.current_thread())
        return to(tensor, device if torch.backends.mps.is_available() else "meta")

    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "to", noting_the_thread)
    return threads


def test_mps_copies_on_the_consumers_thread(data, mps_copies):
    assert [batch["id"].is_cpu for batch in rf.Loader(data, 500, columns=["id"], threads=2, device="mps")] == [
        False
    ] * 8
    assert set(mps_copies) == {threading.current_thread()}


def test_mps_refuses_float64(data, mps_copies):
    with pytest.raises(rf.DataError, match="MPS has no float64.*dtype='float32'"):
        list(rf.Loader(data, 500, columns={"x": rf.Column("id", dtype="float64")}, device="mps"))
    assert len(list(rf.Loader(data, 500, columns={"x": rf.Column("id", dtype="float32")}, device="mps"))) == 8


@needs_cuda
@pytest.mark.parametrize("device", [None, "cuda"])
def test_cuda_transform_runs_on_the_consumers_gpu(data, device):
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        steps = rf.Loader(data, 500, transform=lambda _: torch.cuda.current_device(), threads=2, device=device)
        assert set(steps) == {last}


@needs_cuda
def test_cuda_graph_is_captured_while_the_loader_reads_ahead(data):
    batches = iter(rf.Loader(data, 10, columns=["id"], threads=2, device="cuda"))
    static, graph = next(batches)["id"].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = static * 2
    seen = []
    for batch in batches:
        static.copy_(batch["id"])
        graph.replay()
        seen += doubled.tolist()
    assert seen == list(range(20, 2 * ROWS, 2))


@needs_cuda
def test_cuda_gathers_into_pinned_memory(data):
    pinned = rf.Loader(data, 50, columns=["id"], transform=lambda batch: batch["id"].is_pinned(), device="cuda")
    assert set(pinned) == {True}


@needs_cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_cuda_batch_outlives_the_kernels_that_read_it(data, own_stream):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in rf.Loader(data, 10, columns=["id"], device="cuda"):
            # The GPU falls behind, so each batch is dropped long before it is read.
            torch.cuda._sleep(1_000_000)
            copies.append(batch["id"].clone())
        assert torch.cat(copies).tolist() == list(range(ROWS))


@needs_cuda
def test_cuda_transform_may_work_on_the_gpu(data):
    def slow_double(batch):
        ids = batch["id"].cuda()
        torch.cuda._sleep(1_000_000)
        return ids * 2

    with torch.cuda.stream(torch.cuda.Stream()):
        doubled = [step.tolist() for step in rf.Loader(data, 500, transform=slow_double, device="cuda")]
    assert np.ravel(doubled).tolist() == list(range(0, 2 * ROWS, 2))


@needs_cuda
@pytest.mark.parametrize(
    "wrap", [lambda ids: ids, lambda ids: torch.nn.utils.rnn.PackedSequence(ids, torch.ones(1).long())]
)
def test_cuda_pinned_batch_outlives_the_transforms_copy(data, wrap):
    def late_copy(batch):
        torch.cuda._sleep(5_000_000)
        batch["id"] = batch["id"].cuda(non_blocking=True)
        return wrap(batch["id"])

    steps = rf.Loader(data, 50, columns=["id"], transform=late_copy, threads=4, device="cuda")
    assert torch.cat([step.data for step in steps]).tolist() == list(range(ROWS))


@needs_cuda
def test_cuda_passes_share_their_memory(data):
    loader, reserved = rf.Loader(data, ROWS, transform=lambda _: torch.ones(1 << 24), device="cuda"), []
    for _ in range(8):
        assert len(list(loader)) == 1
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@needs_cuda
def test_cuda_starts_at_first_use_on_the_current_device(data):
    script = """
        import sys, torch, rowfeed as rf
        loader = rf.Loader(sys.argv[1], 4, device="cuda")
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(last := torch.cuda.device_count() - 1)
        assert next(iter(loader))["id"].device.index == last
    """
    ran = run_python(script, data)
    assert ran.returncode == 0, ran.stderr
