"""Rebuilds the core of an editable install when it is imported after a change.

scikit-build-core's own hook runs CMake at every import, one process at a time, and needs it on the PATH. This one only
compares the times of files. Every interpreter of the environment loads it, so it imports little.
"""

import os
import sys


class Rebuilder:
    """An import hook that finds nothing, and so leaves the import itself to Python."""

    def find_spec(self, name, path=None, target=None):
        if name != "rowfeed._core":
            return
        with open(__file__.removesuffix(".py") + ".txt", "rb") as settings:
            root, build, cmake = map(os.fsdecode, settings.read().splitlines())
        # PYTHONPATH may have chosen another copy of rowfeed.
        if os.path.realpath(path[0]) != os.path.realpath(os.path.join(root, "src", "rowfeed")):
            return
        from importlib.machinery import EXTENSION_SUFFIXES

        module = os.path.join(path[0], "_core" + EXTENSION_SUFFIXES[0])
        if _is_stale(module, root):
            try:
                _rebuild(module, root, build, cmake)
            except OSError as error:
                advice = "Mend the source, or if the build's tools or folder are gone, run `pip install -e .` again."
                raise ImportError(f"rowfeed's core has changed, and cannot be rebuilt: {error}\n{advice}") from None


def _last_change(root):
    sources = [os.path.join(root, "CMakeLists.txt")]
    for folder, _, names in os.walk(os.path.join(root, "src", "core")):
        sources += [os.path.join(folder, name) for name in names if name.endswith((".cpp", ".h")) and name[0] != "."]
    return max(os.stat(source).st_mtime_ns for source in sources)


def _is_stale(module, root):
    return not os.path.exists(module) or os.stat(module).st_mtime_ns < _last_change(root)


def _rebuild(module, root, build, cmake):
    import fcntl
    import subprocess

    with open(os.path.join(build, "rebuild.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_stale(module, root):
            return
        print("rowfeed: rebuilding the core, whose source has changed.", file=sys.stderr)
        changed = _last_change(root)
        result = subprocess.run([cmake, "--build", build], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if result.returncode:
            raise OSError("\n" + result.stdout.decode(errors="replace"))
        # A file that was saved during the build is then still newer.
        os.utime(module, ns=(changed, changed))


sys.meta_path.insert(0, Rebuilder())
