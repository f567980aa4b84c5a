"""A shuffled epoch of `vectors` from an S3 server on loopback, with and without 50 ms added to each request.

The server is SeaweedFS, whose `weed` must be on the PATH. The tests' server copies a whole object for each
range, and is too slow to show a delay. The proxy that adds the delay has a process of its own.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import workloads
from measuring import paired, report, seconds
from obstore.store import S3Store

import rowfeed as rf

HELPERS = str(Path(__file__).parent.parent / "tests" / "helpers")
sys.path.insert(0, HELPERS)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from s3_support import KEY, SECRET  # noqa: E402

PROXY = """
import sys, s3_support
with s3_support.Proxy(int(sys.argv[1]), float(sys.argv[2])) as proxy:
    print(proxy.endpoint, flush=True)
    sys.stdin.read()
"""
PORT = 8333
OPTIONS = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
SERVER = (
    "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024 "
    f"-volume.max=50 -s3 -s3.port={PORT} -s3.port.iceberg=0"
)


@contextmanager
def server() -> Iterator[None]:
    socket.create_server(("127.0.0.1", PORT)).close()  # fails if another program has the port
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        variables = os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen(SERVER.split(), cwd=folder, env=variables, **quiet))
        stack.callback(process.kill)
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", PORT)):
                break
            time.sleep(0.2)
        yield


@contextmanager
def proxy(delay: float) -> Iterator[str]:
    command = [sys.executable, "-c", PROXY, str(PORT), str(delay)]
    with subprocess.Popen(command, cwd=HELPERS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def main() -> None:
    if not shutil.which("weed"):
        sys.exit("This benchmark needs SeaweedFS, which conda-forge has as `seaweedfs`.")
    workload, direct = workloads.WORKLOADS["vectors"], f"http://127.0.0.1:{PORT}"
    with server(), proxy(0) as near, proxy(0.05) as far:
        client = S3Store("vectors", endpoint=direct, client_options={"allow_http": True}, **OPTIONS)
        for file in workloads.folder("vectors").glob("*.parquet"):
            client.put(file.name, file)

        def epoch(endpoint: str) -> None:
            dataset = rf.ParquetDataset("s3://vectors/", storage_options=OPTIONS | {"endpoint_url": endpoint})
            with rf.Loader(dataset, workload.batch_size, shuffle=True, output="numpy") as loader:
                assert sum(int(batch["id"].sum()) for batch in loader) == sum(range(workload.rows))

        epoch(near)
        for what, endpoint in ("straight from the server", direct), ("through the proxy", near):
            fastest = min(seconds(lambda endpoint=endpoint: epoch(endpoint)) for _ in range(3))
            report(f"vectors, {what}", workload.rows / fastest / 1000, "k rows/s")
        share = paired(lambda: epoch(near), lambda: epoch(far))
        report("Share of that with 50 ms added to each request", 100 * share, "%", least=70)


if __name__ == "__main__":
    main()
