"""Runs functions and the examples on several CPU ranks, which talk over gloo on the loopback address.

As a script, for torchrun: `rank_support.py LOG KILL_AT EXAMPLE [ARGUMENTS]` does what `watch` does.
"""

import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import cloudpickle

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}

_PATIENCE_SECONDS = 40


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(count, function, *arguments, killed=False):
    """Each rank's result, in processes with torchrun's variables. With `killed`, they must die of SIGKILL."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rank_preload"])
    # Older Pythons do not give the server this process's sys.path.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    # The ranks cannot import a test module.
    if (module := sys.modules[function.__module__]).__name__ != __name__:
        cloudpickle.register_pickle_by_value(module)
    job, port = cloudpickle.dumps((function, arguments)), free_port()
    results = context.SimpleQueue()
    shared = ON_LOOPBACK | {"MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    processes = [
        context.Process(target=_rank_main, args=(job, shared | {"RANK": rank, "LOCAL_RANK": rank}, results))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    by_rank, running = {}, list(processes)
    try:
        # As torchrun does, end all when one fails.
        while running and not any(process.exitcode for process in processes):
            waited_for = [results._reader, *(process.sentinel for process in running)]
            assert multiprocessing.connection.wait(waited_for, 1.2 * _PATIENCE_SECONDS), "The ranks hang."
            running = [process for process in running if process.exitcode is None]
            while not results.empty():
                by_rank.update([results.get()])
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
        results.close()
    assert -signal.SIGKILL in codes if killed else codes == [0] * count, f"The ranks ended with {codes}."
    return [cloudpickle.loads(by_rank[rank]) for rank in sorted(by_rank)]


def _rank_main(job, variables, results):
    import torch

    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    _pause_before_destroying_groups()
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    function, arguments = cloudpickle.loads(job)
    results.put((variables["RANK"], cloudpickle.dumps(function(*arguments))))


def _pause_before_destroying_groups():
    """Make `destroy_process_group` sleep first on old torch, where it can otherwise hang.

    torch 2.6 holds the GIL while it joins gloo's threads, which need it to free the last collective's tensors.
    """
    import torch

    destroy = torch.distributed.destroy_process_group

    def after_a_pause(*arguments):
        time.sleep(0.2)
        destroy(*arguments)

    if torch.__version__ < "2.8":
        torch.distributed.destroy_process_group = after_a_pause


def watch(log, kill_at, example, *arguments):
    """Run an example, and note the rows that its shuffled loader hands over. Die at batch `kill_at`, if not 0."""
    import rowfeed as rf

    class Watched(rf.Loader):
        handed_over = 0

        def __init__(self, source, batch_size, *, columns, shuffle=False, **options):
            super().__init__(source, batch_size, columns=columns | {"row": "id"}, shuffle=shuffle, **options)
            self.trains = shuffle

        def __iter__(self):
            return map(self.note, super().__iter__())

        def steps(self, n=None):
            return map(self.note, super().steps(n))

        def note(self, batch):
            rows = batch.pop("row")
            if self.trains:
                self.handed_over += 1
                if self.handed_over == int(kill_at):
                    os.kill(os.getpid(), signal.SIGKILL)
                with Path(log, f"rank-{os.environ['RANK']}.jsonl").open("a") as file:
                    print(json.dumps((rows[batch["valid"]] if "valid" in batch else rows).tolist()), file=file)
            return batch

    Path(log).mkdir(exist_ok=True)
    rf.Loader, sys.argv = Watched, [str(EXAMPLES / example), *map(str, arguments)]
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(sys.argv[0], run_name="__main__")


def steps_in(log):
    """The rows of each step that `watch` saw on every rank."""
    ranks = [map(json.loads, path.read_text().splitlines()) for path in sorted(log.glob("rank-*.jsonl"))]
    return [[row for batch in step for row in batch] for step in zip(*ranks, strict=False)]


if __name__ == "__main__":
    _pause_before_destroying_groups()
    watch(*sys.argv[1:])
