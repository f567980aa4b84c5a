"""Starts Ray so that it talks to nothing but this machine's loopback address.

Left alone, Ray asks cloud metadata services about the machine, even with usage statistics off, and
listens on the routable address. Tests and benchmarks start it only through this module.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

# For `pytest.mark.filterwarnings(*RAY_WARNINGS)`. Ray leaves files and processes to the garbage collector.
RAY_WARNINGS = (
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    r"ignore::DeprecationWarning:ray\.",
    r"ignore::FutureWarning:ray\.",
    "ignore:Use 'expr' instead of 'fn'",
)


@contextmanager
def local_ray(cpus=2):
    """One node, with this process connected. A subprocess that calls `ray.init()` joins it."""
    with ray_cluster(nodes=1, cpus=cpus):
        yield


@contextmanager
def ray_cluster(nodes=2, cpus=1):
    """A `ray.cluster_utils.Cluster` with `cpus` on each node, and this process connected to its head.

    To lose a node, call `cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)`.
    Workers can import the helpers in tests/, but not test modules: define what they run inside a
    function, or call `ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])`.
    """
    with _private_home():
        import ray
        from ray.cluster_utils import Cluster

        # In case another module imported Ray before the variables above were set.
        with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
            cluster = Cluster()
            try:
                for _ in range(nodes):
                    # With a count of TPUs given, Ray does not ask Google's metadata service for it.
                    cluster.add_node(num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False)
                os.environ["RAY_ADDRESS"] = cluster.address
                ray.init(logging_level="error", log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()


@contextmanager
def _private_home():
    # Not under pytest's folder: the paths of Ray's sockets must fit in about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Ray takes this file to mean that it knows its cloud already.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
            "RAY_TMPDIR": home,
            "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
            # A loaded machine is no reason to kill a worker.
            "RAY_memory_monitor_refresh_ms": "0",
            # At their default low priority, workers would starve beside other tests.
            "RAY_worker_niceness": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "DO_NOT_TRACK": "1",
        }
        with mock.patch.dict(os.environ, settings):
            os.environ.pop("RAY_ADDRESS", None)
            yield
