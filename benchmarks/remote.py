"""A shuffled epoch of `vectors` from an S3 server on loopback, with and without 50 ms added to each request.

The server is moto, in a process of its own, and so is the proxy that adds the delay.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import workloads
from measuring import paired, report, seconds

import rowfeed as rf

HELPERS = str(Path(__file__).parent.parent / "tests" / "helpers")
sys.path.insert(0, HELPERS)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from s3_support import moto_port, new_bucket  # noqa: E402

PROXY = """
import sys, s3_support
with s3_support.Proxy(int(sys.argv[1]), float(sys.argv[2])) as proxy:
    print(proxy.endpoint, flush=True)
    sys.stdin.read()
"""


@contextmanager
def proxy(delay: float) -> Iterator[str]:
    command = [sys.executable, "-c", PROXY, str(moto_port()), str(delay)]
    with subprocess.Popen(command, cwd=HELPERS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def main() -> None:
    workload = workloads.WORKLOADS["vectors"]
    with new_bucket() as bucket, proxy(0) as near, proxy(0.05) as far:
        url = bucket.upload(workloads.folder("vectors"), "vectors")

        def epoch(endpoint: str) -> None:
            dataset = rf.ParquetDataset(url, storage_options=bucket.options | {"endpoint_url": endpoint})
            with rf.Loader(dataset, workload.batch_size, shuffle=True, output="numpy") as loader:
                assert sum(int(batch["id"].sum()) for batch in loader) == sum(range(workload.rows))

        epoch(near)
        report(
            "vectors from the server, with no delay", workload.rows / seconds(lambda: epoch(near)) / 1000, "k rows/s"
        )
        share = paired(lambda: epoch(near), lambda: epoch(far), rounds=3)
        report("Share of that with 50 ms added to each request", 100 * share, "%", least=70)


if __name__ == "__main__":
    main()
