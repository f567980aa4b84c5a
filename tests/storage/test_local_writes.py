import errno
import pickle

import pytest
from support import ids, loader, run_python, write_ids

import rowfeed as rf
from rowfeed._storage.files import read_file
from rowfeed._storage.local import is_unfinished
from rowfeed._storage.locate import locate


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    store, path = locate(tmp_path / "new" / "folder" / "file")
    with store.write(path) as file:
        file.write(b"whole")
        assert store.find(path) is None
        assert [is_unfinished(found.path) for found in store.walk(str(tmp_path))] == [True]
    assert [read_file(found) for found in store.walk(str(tmp_path))] == [b"whole"]
    store.delete(path)
    store.delete(path)
    assert store.find(path) is None


def test_an_error_keeps_the_old_file(tmp_path):
    store, path = locate(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"old")

    def write_half():
        with store.write(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_two_writers_do_not_mix_and_may_close_the_file(tmp_path):
    store, path = locate(tmp_path / "file")
    with store.write(path) as first, store.write(path) as second:
        first.write(b"1111")
        second.write(b"22")
        first.close()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"1111"]


def test_no_room_names_the_file_and_leaves_nothing(tmp_path):
    result = run_python(
        """
        import resource, sys
        from rowfeed._storage.locate import locate
        store, path = locate(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for size in (200, 1 << 20):  # fails when flushed, and when written
            try:
                with store.write(path) as file:
                    file.write(bytes(size))
            except OSError as error:
                print(error)
        """,
        tmp_path / "big",
    )
    message = f"[Errno {errno.EFBIG}] Cannot write {tmp_path}/big: File too large. Make room, and run it again."
    assert result.stdout.splitlines() == [message, message]
    assert not list(tmp_path.iterdir())


def test_a_dataset_pickles(tmp_path):
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(write_ids(tmp_path, [3, 2], [4]))))
    assert ids(loader(dataset, 4)) == list(range(9))
