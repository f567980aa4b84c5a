"""Jobs on a Ray cluster of two nodes."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from job_support import Squares, column, contents, preprocess, reshard, take_log
from ray_support import RAY_WARNINGS, ray_cluster
from support import write_ids

import rowfeed as rf
from rowfeed._cli.main import main

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings(*RAY_WARNINGS)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(nodes=2, cpus=1) as started:
        yield started


@pytest.mark.usefixtures("cluster")
def test_parquet_jobs_write_the_same_bytes_as_on_one_machine(tmp_path):
    def setup():
        with open(tmp_path / "log", "a") as log:
            print(os.getpid(), file=log)
        return 3

    source = write_ids(tmp_path / "in", [300, 200])
    for engine in ("ray", "local"):
        options = {"fn": lambda batch, factor: {"x": batch["id"] * factor}, "setup": setup, "batch_size": 50}
        preprocess(source, tmp_path / engine / "mapped", engine=engine, **options)
        workers = take_log(tmp_path)
        assert 1 <= len(workers) == len(set(workers)) < 10
        assert (workers == [os.getpid()]) == (engine == "local")
        reshard(source, tmp_path / engine / "shuffled", engine=engine, shuffle=True, memory=40_000, file_rows=200)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


@pytest.mark.usefixtures("cluster")
def test_what_workers_read_is_compared_where_they_run(tmp_path):
    def run(offset):
        options = {"engine": "ray", "ray_options": {"runtime_env": {"env_vars": {"OFFSET": offset}}}}
        return preprocess(source, tmp_path / "out", fn=shifted, **options)

    def shifted(batch):
        return {"id": batch["id"] + int(os.environ["OFFSET"]) + int(step.read_text())}

    source, step = write_ids(tmp_path / "in", [3]), tmp_path / "step.txt"
    step.write_text("1")
    assert [run("1").tasks_run for _ in range(2)] == [1, 0]
    step.write_text("2")
    with pytest.raises(rf.JobError, match=r"step\.txt, the variable OFFSET changed"):
        run("2")


@pytest.mark.usefixtures("cluster")
def test_a_failing_item_is_named_and_a_killed_worker_is_retried(tmp_path):
    (tmp_path / "fail-2").touch()
    with pytest.raises(rf.JobError, match="Item 2 failed with ValueError") as caught:
        preprocess(Squares(4, tmp_path), tmp_path / "out", engine="ray", processes=1)
    assert "in obey_markers" in str(caught.value.__cause__)
    (tmp_path / "fail-2").rename(tmp_path / "kill-2")
    assert preprocess(Squares(4, tmp_path), tmp_path / "out", engine="ray", ray_options={"max_retries": 0}).complete
    assert column(tmp_path / "out") == [0, 1, 2, 3]


@pytest.mark.usefixtures("cluster")
def test_the_command_sends_modules_that_the_nodes_do_not_have(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "only_here.py").write_text("class Letters(list):\n def __init__(self): self += 'abc'")
    (tmp_path / "options.yaml").write_text(f"datasets: {{a: {{type: only_here.Letters, output: {tmp_path}/out}}}}")
    assert main(["preprocess", "--opt", str(tmp_path / "options.yaml"), "--engine", "ray"]) == 0
    assert column(tmp_path / "out", "item") == ["a", "b", "c"]


def test_losing_a_node_in_the_middle_of_a_task_changes_nothing(tmp_path, cluster):
    doomed = cluster.add_node(num_cpus=1, resources={"TPU": 0, "doomed": 1}, include_dashboard=False)
    for node in cluster.worker_nodes - {doomed}:
        cluster.remove_node(node)
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as background:
        server.settimeout(200)
        address, doomed_id, lost = server.getsockname(), doomed.node_id, tmp_path / "lost"

        class Held(Squares):
            """Until the node is lost, each task reports where it runs and waits."""

            def __getitem__(self, index):
                if index % 2 and not lost.exists():
                    with socket.create_connection(address) as connection:
                        connection.sendall(b"%d" % (ray.get_runtime_context().get_node_id() == doomed_id))
                        connection.recv(1)
                return super().__getitem__(index)

        job = background.submit(preprocess, Held(12, tmp_path), tmp_path / "ray", task_size=2, engine="ray")
        held = [server.accept()[0] for _ in range(2)]
        assert sorted(connection.recv(1) for connection in held) == [b"0", b"1"]
        cluster.remove_node(doomed, allow_graceful=False)
        lost.touch()
        for connection in held:
            connection.close()
        assert job.result().complete
    fetched = take_log(tmp_path)
    assert len(fetched) > len(set(fetched)) == 12
    preprocess(Held(12), tmp_path / "local", task_size=2)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
