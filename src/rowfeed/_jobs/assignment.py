"""Shares work among workers that do not talk to each other."""

from rowfeed._runtime.arguments import whole_number


def get_worker_assignment(total_size: int, worker_id: int, num_workers: int) -> tuple[int, int]:
    """Return a worker's share of `total_size` items, as `(start, end)` with `end` excluded.

    The first `total_size % num_workers` workers get one item more than the others.
    """
    total_size = whole_number("total_size", total_size, minimum=0)
    worker_id, num_workers = checked_worker(worker_id, num_workers)
    share, extra = divmod(total_size, num_workers)
    start = worker_id * share + min(worker_id, extra)
    size = share + 1 if worker_id < extra else share
    return start, start + size


def checked_worker(worker_id: int, num_workers: int) -> tuple[int, int]:
    num_workers = whole_number("num_workers", num_workers, minimum=1)
    worker_id = whole_number("worker_id", worker_id)
    if not 0 <= worker_id < num_workers:
        raise ValueError(
            f"worker_id must be from 0 to {num_workers - 1} when num_workers is {num_workers}, not {worker_id}."
        )
    return worker_id, num_workers
