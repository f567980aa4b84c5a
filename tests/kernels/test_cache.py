"""How kernels are compiled and cached, on tiny ones. A function that is decorated anew knows only what is on disk."""

import fcntl
import os
import subprocess
import sys
import textwrap

import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.registry import cpu_target

from rowfeed._kernels import cache, compiler, pipeline
from rowfeed._kernels.compiler import helper, kernel, routine


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "fallback_reasons", [])
    pipeline._report_slow_compiling.cache_clear()
    cache._folders.cache_clear()
    yield cache.writable_folder()
    cache._folders.cache_clear()


@helper
def halve(value):
    if value < 0:
        raise OverflowError("negative")
    return value / 2


def half(value):
    return halve(value)


def as_new_process(*values):
    """The results of `half`, and how many of its signatures had to be compiled."""
    compiled = kernel(half)
    with event.install_recorder("numba:compile") as recorder:
        results = [compiled(value) for value in values]
    return results, sum(each.is_start and each.data["dispatcher"] is compiled for _, each in recorder.buffer)


def test_kernels_are_compiled_once_with_the_shortcuts(folder, capsys):
    assert as_new_process(3, 1.0) == ([1.5, 0.5], 2)
    assert as_new_process(1.0, 3) == ([0.5, 1.5], 0)
    with pytest.raises(OverflowError, match="negative"):
        as_new_process(-1)
    assert [path.suffix for path in folder.iterdir()] == [".nbc"] * 2
    assert "Numba" not in capsys.readouterr().err


def test_variants_of_a_closure_stay_apart(folder):
    def adder(step):
        return routine(lambda a, b, c, d: a + step)

    for hits in (0, 1):
        first, second = adder(1), adder(2)
        assert (first.ctypes(5, 0, 0, 0), second.ctypes(5, 0, 0, 0)) == (6, 7)
        assert (first.cache_hits, second.cache_hits) == (hits, hits)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:2000] + bytes([own[2000] ^ 1]) + own[2001:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "one bit", "another signature's"],
)
def test_a_damaged_file_is_compiled_again(folder, damage):
    as_new_process(3, 1.0)
    own, other = folder.iterdir()
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert as_new_process(3, 1.0) == ([1.5, 0.5], 1)
    assert as_new_process(3, 1.0) == ([1.5, 0.5], 0)


def test_a_failure_to_save_is_an_error_only_ahead_of_time(folder):
    folder.rmdir()
    assert as_new_process(3) == ([1.5], 1)
    with cache.ahead_of_time(), pytest.raises(FileNotFoundError):
        as_new_process(3)


def test_a_read_only_cache_is_read(tmp_path, monkeypatch, folder):
    as_new_process(3)
    temporary_file = cache.tempfile.TemporaryFile
    # Permissions do not stop root.
    monkeypatch.setattr(
        cache.tempfile, "TemporaryFile", lambda dir: temporary_file(dir=dir / "no" if dir == folder else dir)
    )
    monkeypatch.setattr(cache, "_roots", lambda: [tmp_path, tmp_path / "home"])
    cache._folders.cache_clear()
    assert as_new_process(3, 1.0) == ([1.5, 0.5], 1)
    assert [len(list(each.iterdir())) for each in (folder, tmp_path / "home" / folder.name)] == [1, 1]


@pytest.mark.parametrize("features", cache.portable_features())
def test_portable_code_serves_only_cpus_that_have_its_features(monkeypatch, features):
    def compilations_on(name, features):
        monkeypatch.setattr(cpu_target.target_context.codegen(), "magic_tuple", lambda: ("x86_64", name, features))
        return as_new_process(3)[1]

    assert compilations_on("generic", features) == 1
    assert compilations_on("new", f"+avx512f,{cache.portable_features()[0]}") == 0
    assert compilations_on("old", "-avx2,+sse3") == bool(features)
    with cache.ahead_of_time():
        assert compilations_on("new", cache.portable_features()[0]) == 1


def test_a_lock_that_is_never_released_is_given_up(monkeypatch):
    def held(file, flags):
        raise BlockingIOError

    monkeypatch.setattr(fcntl, "lockf", held)
    monkeypatch.setattr(cache, "_PATIENCE_SECONDS", 0.1)
    assert as_new_process(3) == ([1.5], 1)


def test_processes_that_start_together_compile_each_signature_once(tmp_path):
    script = """
        import os, numpy as np
        from rowfeed._kernels.compiler import kernel

        @kernel
        def last(rows):
            return rows[0]["value"]

        # These differ only in their fields, which Numba leaves out of a symbol's name.
        tables = [np.array([(1, 2)], [(name, "i8") for name in names]) for names in (["value", "b"], ["a", "value"])]
        kernel(lambda: 0)()
        for order in [0, 1], [1, 0], [0, 1], [1, 0]:
            if not os.fork():
                right = all(last(tables[number]) == number + 1 for number in order)
                os.write(1, f"{right} {sum(last.stats.cache_misses.values())}\\n".encode())
                os._exit(0)
    """
    (path := tmp_path / "ranks.py").write_text(textwrap.dedent(script))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    ran = subprocess.run([sys.executable, path], capture_output=True, text=True, env=environment, timeout=100)
    right, compiled = zip(*map(str.split, ran.stdout.splitlines()), strict=True)
    assert (right, sum(map(int, compiled))) == (("True",) * 4, 2), ran.stderr


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ("numba.core.cpu.CPUTargetOptions", "in every run"),
        ("rowfeed._kernels.cache.KernelCache", "in every run"),
        ("numba.core.compiler.CompileResult._rebuild", ""),
        ("numba.core.compiler.CompileResult._reduce", ""),
        ("rowfeed._kernels.pipeline.NopythonRewrites", "shortcuts"),
    ],
)
def test_kernels_run_when_numba_has_changed(monkeypatch, capsys, changed, message):
    as_new_process(3)
    monkeypatch.delattr(changed)
    doubled = helper(lambda value: 2 * value)
    assert kernel(lambda values: doubled(values[1]))(np.arange(3)) == 2
    assert routine(lambda a, b, c, d: doubled(d)).ctypes(1, 2, 3, 4) == 8
    assert as_new_process(3)[0] == [1.5]
    assert message in capsys.readouterr().err


def test_a_fault_in_a_kernel_is_raised_and_leaves_nothing_behind(folder, capsys):
    resolve = pipeline.BaseFunction.get_call_type
    with pytest.raises(numba.TypingError, match="missing"):
        kernel(lambda value: value.missing)(1)
    assert (list(folder.iterdir()), pipeline.BaseFunction.get_call_type) == ([], resolve)
    assert "Numba" not in capsys.readouterr().err
